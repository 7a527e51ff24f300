"""GEMMs with the RMSNorm or SwiGLU before them, as operators for a compiler's pass to put in. For inference only."""

from typing import Any

import torch
from torch import Tensor

from wattline.kernels import dispatch, reference
from wattline.kernels.packing import Packed
from wattline.kernels.records import Activations, Norm

torch.library.define("wattline::swiglu_matmul", f"(Tensor x, {dispatch.LAYER_SCHEMA}) -> Tensor")
torch.library.define(
    "wattline::norm_matmul",
    f"(Tensor x, Tensor? residual, Tensor weight, float epsilon, {dispatch.LAYER_SCHEMA}) -> (Tensor, Tensor)",
)


@torch.library.impl("wattline::swiglu_matmul", "default")
def _swiglu_matmul(x: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    weight, activations = dispatch.layer_of(*layer)
    if not _fuses(x, weight, activations):
        return dispatch.run(reference.swiglu(x).to(x.dtype), weight, activations, bias)
    return _run(x, None, weight, activations, bias)[0]


@torch.library.impl("wattline::norm_matmul", "default")
def _norm_matmul(
    x: Tensor, residual: Tensor | None, scales: Tensor, epsilon: float, bias: Tensor | None, *layer: Any
) -> tuple[Tensor, Tensor]:
    """And the sum of `x` and the residual, which is empty without one."""
    (weight, activations), norm = dispatch.layer_of(*layer), Norm(scales, epsilon, residual)
    if _fuses(x, weight, activations, scales, *([] if residual is None else [residual])):
        out, summed = _run(x, norm, weight, activations, bias)
    else:
        normalized, summed = (each.to(x.dtype) for each in reference.rms_norm(x, norm))
        out = dispatch.run(normalized, weight, activations, bias)
    return out, x.new_empty(0) if residual is None or summed is None else summed.contiguous()


torch.library.register_fake("wattline::swiglu_matmul", dispatch.result_like)


@torch.library.register_fake("wattline::norm_matmul")  # type: ignore[untyped-decorator]
def _results_like(
    x: Tensor, residual: Tensor | None, scales: Tensor, epsilon: float, *layer: Any
) -> tuple[Tensor, Tensor]:
    return dispatch.result_like(x, *layer), x.new_empty(0 if residual is None else x.shape)


def _fuses(x: Tensor, weight: Packed, activations: Activations, *vectors: Tensor) -> bool:
    """The kernel reads 16 bytes at a time, and sees one row."""
    on_hopper = x.is_cuda and x.dtype in dispatch.HALVES and dispatch.is_hopper(x.device.index, weight.scheme)
    aligned = all(each.dtype == x.dtype and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in vectors)
    return on_hopper and aligned and x.shape[0] > 0 and weight.k % 8 == 0 and not activations.needs_range


def _run(
    x: Tensor, norm: Norm | None, weight: Packed, activations: Activations, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    from wattline.kernels import hopper

    with torch.cuda.device(x.device.index):
        return hopper.fused_matmul(
            x, norm, weight, activations, None if bias is None else bias.to(x.dtype).contiguous()
        )
