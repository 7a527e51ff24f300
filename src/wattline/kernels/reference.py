"""What the kernels compute, in plain PyTorch. This is also the CPU path."""

import torch
from torch import Tensor

from wattline.kernels.records import Activations, Norm, QuantizedWeight
from wattline.kernels.rounding import grouped, quantize_activations


def linear(x: Tensor, weight: QuantizedWeight, activations: Activations, bias: Tensor | None = None) -> Tensor:
    """`x[m, k] @ weight.T + bias` in the type of `x`. w4a16 and block FP8 ignore `activations`."""
    if weight.scheme == "w4a16":
        out = x.float() @ weight.dequantize(x.dtype).float().T
    elif weight.group_size:  # block FP8: each group of a token's values has its own scale
        groups = grouped(x, weight.group_size).flatten(0, 1)
        values, scales, _ = quantize_activations(groups, "fp8", Activations())
        out = (values.float() * scales).view(len(x), -1)[:, : x.shape[1]] @ weight.dequantize().T
    else:
        values, scales, zeros = quantize_activations(x, weight.scheme, activations)
        # float64 holds every integer sum exactly, and has a fast matmul on every device, which int32 has not.
        accumulator = torch.float64 if weight.scheme == "w8a8" else torch.float32
        sums = _centred(values, zeros, accumulator) @ _centred(weight.values, weight.zeros, accumulator).T
        out = sums.float() * scales * weight.scales.float().T
    return (out if bias is None else out + bias.to(x.dtype).float()).to(x.dtype)


def rms_norm(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """In float32, and with what was normalized: `x` plus any residual."""
    summed = x.float() if norm.residual is None else x.float() + norm.residual
    return torch.rms_norm(summed, [x.shape[1]], norm.weight.float(), norm.epsilon), summed


def swiglu(x: Tensor) -> Tensor:
    """In float32."""
    gates, values = x.float().chunk(2, dim=1)
    return torch.nn.functional.silu(gates) * values


def _centred(values: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    return values.to(dtype) if zeros is None else values.to(dtype) - zeros
