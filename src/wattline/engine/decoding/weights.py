"""Builds a network from a checkpoint's tensors, or from random ones."""

import math

import torch
from torch import Tensor

from wattline.core.errors import UserError
from wattline.engine.checkpoint import Checkpoint
from wattline.engine.decoding.architecture import Architecture
from wattline.engine.decoding.network import Block, Linear, Network, Projection
from wattline.engine.decoding.settings import Weights
from wattline.kernels.compressed_tensors import Layer
from wattline.kernels.dense import DenseLinear
from wattline.kernels.linear import QuantLinear
from wattline.kernels.packing import BLOCK_N
from wattline.kernels.records import QuantizedWeight
from wattline.kernels.rounding import quantize_weight


class Stored:
    """A checkpoint's tensors by their names in transformers, on the engine's device and in its type."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint, self._device, self._dtype = checkpoint, device, dtype

    def tensor(self, name: str, *shape: int) -> Tensor:
        found = self._checkpoint.tensors.get(name)
        if found is None or found.shape != shape:
            raise UserError(f"the checkpoint lacks {name} of shape {list(shape)}, which its config.json calls for")
        moved = found.to(self._device, self._dtype)
        if not all(end.isfinite() for end in moved.aminmax()):
            raise UserError(f"{name} holds NaN or infinity; check the checkpoint")
        return moved

    def weight(self, name: str, n: int, k: int) -> Tensor | Layer:
        layer = self._checkpoint.layers.get(name)
        fits = layer is not None and layer.weight.values.shape == (n, k)
        return layer.to(self._device) if layer and fits else self.tensor(f"{name}.weight", n, k)

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors


class Random:
    """Normal values that keep activations at a real model's size, as power depends on the data."""

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self._bias, self._device, self._dtype = architecture.shape.bias, device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def tensor(self, name: str, *shape: int) -> Tensor:
        values = torch.empty(shape, device=self._device, dtype=self._dtype)
        return values.fill_(1) if "norm" in name else values.normal_(0, shape[-1] ** -0.5, generator=self._generator)

    def weight(self, name: str, n: int, k: int) -> Tensor | Layer:
        return self.tensor(name, n, k)

    def has(self, name: str) -> bool:
        return self._bias != "none" and name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))


def build_network(architecture: Architecture, source: Stored | Random, weights: Weights | None) -> Network:
    """With 8 or 4-bit `weights`, layers that are not quantized yet are rounded to the nearest value, one at a time."""
    shape = architecture.shape
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def projection(prefix: str, k: int, **outputs: int) -> Projection:
        parts = []
        for part, n in outputs.items():
            weight, bias = source.weight(f"{prefix}.{part}", n, k), f"{prefix}.{part}.bias"
            parts.append((weight, source.tensor(bias, n) if source.has(bias) else None))
        return _projection(parts, weights)

    def block(prefix: str) -> Block:
        attention, norms = f"{prefix}.self_attn", None
        if shape.qk_norm:
            norms = torch.stack([source.tensor(f"{attention}.{part}_norm.weight", shape.head_dim) for part in "qk"])
        return Block(
            source.tensor(f"{prefix}.input_layernorm.weight", hidden),
            projection(attention, hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            norms,
            projection(attention, queries, o_proj=hidden),
            source.tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
            projection(f"{prefix}.mlp", hidden, gate_proj=shape.ffn, up_proj=shape.ffn),
            projection(f"{prefix}.mlp", shape.ffn, down_proj=hidden),
        )

    embedding = source.tensor("model.embed_tokens.weight", shape.vocab, hidden)
    head = _projection([(embedding if shape.tied else source.weight("lm_head", shape.vocab, hidden), None)], None)
    blocks = [block(f"model.layers.{index}") for index in range(shape.layers)]
    return Network(architecture, embedding, blocks, source.tensor("model.norm.weight", hidden), head)


def _projection(parts: list[tuple[Tensor | Layer, Tensor | None]], weights: Weights | None) -> Projection:
    unlike = len({(_kind(weight), bias is None) for weight, bias in parts}) > 1
    if unlike or any(_ends_in_block(weight) for weight, _ in parts[:-1]):
        return Projection([_projection([part], weights).parts[0] for part in parts])
    biases = [bias for _, bias in parts if bias is not None]
    bias = torch.cat(biases) if biases else None
    if layers := [weight for weight, _ in parts if isinstance(weight, Layer)]:
        return Projection([QuantLinear(_stacked([layer.weight for layer in layers]), bias, layers[0].activations)])
    matrices = [weight for weight, _ in parts if isinstance(weight, Tensor)]
    return Projection([_rounded(torch.cat(matrices) if len(matrices) > 1 else matrices[0], bias, weights)])


def _kind(weight: Tensor | Layer) -> object:
    if isinstance(weight, Tensor):
        return None
    return weight.weight.scheme, weight.weight.group_size, weight.weight.zeros is None, weight.activations


def _ends_in_block(weight: Tensor | Layer) -> bool:
    """A packed block of block FP8 has one scale, so it cannot hold the start of another layer."""
    made = weight.weight if isinstance(weight, Layer) else None
    return bool(made and made.scheme == "fp8" and made.group_size and len(made.values) % BLOCK_N)


def _stacked(parts: list[QuantizedWeight]) -> QuantizedWeight:
    first = parts[0]
    values = torch.cat([part.values.view(torch.int8) for part in parts]).view(first.values.dtype)
    scales = torch.cat([part.scales.expand(len(part.values), -1) for part in parts])
    zeros = [part.zeros.expand(len(part.values), -1) for part in parts if part.zeros is not None]
    return QuantizedWeight(first.scheme, values, scales, torch.cat(zeros) if zeros else None, first.group_size)


def _rounded(weight: Tensor, bias: Tensor | None, weights: Weights | None) -> Linear:
    if weights in (None, "bf16"):
        return DenseLinear(weight, bias)
    return QuantLinear(quantize_weight(weight, str(weights), group_size=max(32, math.gcd(weight.shape[1], 128))), bias)
