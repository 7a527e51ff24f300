"""Sends a GEMM, or a layer of experts, to the kernel that suits its device and shape."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from wattline.core.errors import UserError
from wattline.core.extras import require
from wattline.kernels import reference
from wattline.kernels.experts import PackedExperts, mix_by_reference
from wattline.kernels.packing import Packed, unpack
from wattline.kernels.records import Activations
from wattline.kernels.schemes import Scheme

HOPPER = (9, 0)
HALVES = (torch.float16, torch.bfloat16)
# A bias, the fields of `Packed`, and those of `Activations`. `custom_op` would infer it, and costs more at each call.
LAYER_SCHEMA = (
    "Tensor? bias, str scheme, int n, int k, int group_size, bool symmetric, Tensor blocks, Tensor channels, "
    "bool x_symmetric, bool x_per_tensor, float? x_scale, int x_zero"
)
torch.library.define("wattline::matmul", f"(Tensor x, {LAYER_SCHEMA}) -> Tensor")


def matmul(x: Tensor, weight: Packed, activations: Activations, bias: Tensor | None, chained: bool = False) -> Tensor:
    """`x[m, k] @ weight.T + bias`. For `chained`, see `hopper.matmul`."""
    differentiated = x.requires_grad and torch.is_grad_enabled()
    if not (differentiated or torch.compiler.is_compiling()):  # an operator's dispatch costs more than a small GEMM
        return run(x, weight, activations, bias, chained)
    spec = activations.symmetric, activations.per == "tensor", activations.scale, activations.zero
    out: Tensor = torch.ops.wattline.matmul(x, bias, *weight, *spec)
    return out


def mix(x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor, ordered: bool = False) -> Tensor:
    """The sum of each token's experts `ids[m, top]`, by `weights`. An id out of range adds nothing.

    Unless it is `ordered`, the last bits of a sum of more than two differ from run to run.
    """
    if x.is_cpu or not len(x):
        return mix_by_reference(x, experts, ids, weights)
    from wattline.kernels import grouped

    with torch.cuda.device(x.device.index):
        return grouped.mix(x, experts, ids, weights, ordered)


def layer_of(*arguments: Any) -> tuple[Packed, Activations]:
    """From an operator's arguments after the bias."""
    *weight, symmetric, per_tensor, scale, zero = arguments
    return Packed._make(weight), Activations(symmetric, "tensor" if per_tensor else "token", scale, zero)


@torch.library.impl("wattline::matmul", "default")
def _operator(x: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    return run(x, *layer_of(*layer), bias)


@torch.library.register_fake("wattline::matmul")  # type: ignore[untyped-decorator]
def result_like(x: Tensor, bias: Tensor | None, scheme: str, n: int, *rest: object) -> Tensor:
    return x.new_empty(x.shape[0], n)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes, ctx.inputs = inputs[2:7], len(inputs)
    ctx.save_for_backward(*inputs[7:9])


def _input_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """That of the dequantized layer: the rounding of activations is passed straight through."""
    weight = unpack(Packed._make([*ctx.sizes, *ctx.saved_tensors])).dequantize().to(gradient.dtype)
    return gradient @ weight, *[None] * (ctx.inputs - 1)


torch.library.register_autograd("wattline::matmul", _input_gradient, setup_context=_keep_weight)


def run(x: Tensor, weight: Packed, activations: Activations, bias: Tensor | None, chained: bool = False) -> Tensor:
    if x.device != weight.blocks.device or (bias is not None and bias.device != x.device):
        raise UserError(f"the input is on {x.device} and the layer on {weight.blocks.device}; move one with .to()")
    if not x.shape[0]:
        return x.new_empty(0, weight.n)
    if x.is_cpu:
        with torch.autocast("cpu", enabled=False):
            return reference.linear(x, unpack(weight), activations, bias)
    if not x.is_cuda or torch.version.hip:
        raise UserError(f"the quantized kernels run on NVIDIA GPUs and on the CPU, not on this {x.device.type} device")
    if x.dtype not in HALVES:
        return run(x.bfloat16(), weight, activations, bias).to(x.dtype)
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    with torch.cuda.device(x.device.index):
        if is_hopper(x.device.index, weight.scheme):
            from wattline.kernels import hopper

            return hopper.matmul(x, weight, activations, bias, chained=chained)
        from wattline.kernels import portable

        return portable.matmul(x, weight, activations, bias)


@functools.cache
def is_hopper(device: int, scheme: Scheme) -> bool:
    card = torch.cuda.get_device_properties(device)
    check_card(card.name, (card.major, card.minor), scheme)
    return (card.major, card.minor) == HOPPER


def check_card(name: str, capability: tuple[int, int], scheme: Scheme) -> None:
    """Refuse a card without the scheme's tensor cores, and warn of one that gets the untuned kernels."""
    if capability < (8, 0):
        raise UserError(f"{name} is older than Ampere, which the quantized kernels need; leave the model in fp16")
    if scheme == "fp8" and capability < (8, 9):
        raise UserError(f"{name} has no FP8 tensor cores, which came with Ada and Hopper; use w8a8 or w4a16")
    require("gpu", "cuda" if capability == HOPPER else "triton")
    if capability != HOPPER:
        warnings.warn(
            f"{name} gets Wattline's portable {scheme} kernel, which saves memory but is not tuned and may be slower "
            "than 16-bit weights; the fast kernels need an H100 or H200",
            stacklevel=2,
        )
