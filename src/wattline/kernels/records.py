"""Quantized weights and the treatment of activations, in a layout that no kernel has shuffled."""

import math
from typing import Literal, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from wattline.core.errors import UserError
from wattline.kernels.schemes import FP8_BLOCK, Scheme, check_group_size, parse_scheme

LIMITS: dict[Scheme, tuple[int, int]] = {"w8a8": (-128, 127), "fp8": (-448, 448), "w4a16": (-8, 7)}
VALUE_TYPES: dict[Scheme, torch.dtype] = {"w8a8": torch.int8, "fp8": torch.float8_e4m3fn, "w4a16": torch.int8}
SMALLEST_SCALE = 1e-30  # its inverse is still finite in float32


class QuantizedWeight(Struct, frozen=True, eq=False):
    """A weight `[n, k]` that stands for `(values - zeros) * scales`. Integers are signed, as in compressed-tensors."""

    scheme: Scheme
    values: Tensor  # [n, k]: int8 (-8 to 7 for w4a16) or float8_e4m3fn
    scales: Tensor  # floats: [1, 1] a tensor, [n, 1] a channel, or with groups [n, ceil(k / group_size)]
    zeros: Tensor | None = None  # int8 in the shape of `scales`; None where symmetric
    group_size: int | None = None  # of w4a16, or of block FP8; the last group may be short

    def __post_init__(self) -> None:
        kind = VALUE_TYPES[parse_scheme(self.scheme)]
        if self.values.ndim != 2 or self.values.dtype != kind or not self.values.numel():
            raise UserError(f"{self.scheme} values must be a matrix of {kind}, not {_described(self.values)}")
        n, k = self.values.shape
        if self.scheme == "w4a16" or (self.scheme, self.group_size) == ("fp8", FP8_BLOCK):
            shapes = [(n, math.ceil(k / check_group_size(self.group_size)))]
        elif self.group_size is None:
            shapes = [(n, 1), (1, 1)]
        else:
            raise UserError(f"{self.scheme} has a scale a channel or a tensor; only w4a16 and block FP8 have groups")
        if tuple(self.scales.shape) not in shapes or not self.scales.is_floating_point():
            raise UserError(f"the scales must be floats of shape {list(shapes[0])}, not {_described(self.scales)}")
        if self.zeros is not None and self.scheme == "fp8":
            raise UserError("fp8 is symmetric, and takes no zero points")
        if self.zeros is not None and (self.zeros.shape != self.scales.shape or self.zeros.dtype != torch.int8):
            raise UserError(f"the zero points must be int8 in the shape of the scales, not {_described(self.zeros)}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that this stands for. The scales are rounded to `dtype` first."""
        steps, k = self.values.to(dtype), self.values.shape[1]
        if self.zeros is not None:
            steps -= spread(self.zeros, self.group_size, k)
        return steps.mul_(spread(self.scales.to(dtype), self.group_size, k))


class Activations(Struct, frozen=True):
    """How w8a8 and fp8 quantize their input: from its range at each call, or statically by `scale` and `zero`."""

    symmetric: bool = True
    per: Literal["token", "tensor"] = "token"  # what shares a dynamic scale; a static one covers the tensor
    scale: float | None = None
    zero: int = 0

    def __post_init__(self) -> None:
        if self.per not in ("token", "tensor"):
            raise UserError(f"activations are scaled per 'token' or per 'tensor', not {self.per!r}")
        if self.scale is not None and not SMALLEST_SCALE <= self.scale <= 1 / SMALLEST_SCALE:
            raise UserError(f"a static activation scale must be positive and finite, not {self.scale}")
        if self.zero and (self.symmetric or self.scale is None or not -128 <= self.zero <= 127):
            raise UserError("an activation zero point goes with symmetric=False and a scale, and lies in -128 to 127")

    @property
    def static(self) -> bool:
        return self.scale is not None

    @property
    def needs_range(self) -> bool:
        """Of the whole input, before any row of it can be quantized."""
        return self.per == "tensor" and not self.static


class Norm(NamedTuple):
    """An RMSNorm before a GEMM, of its input plus any residual."""

    weight: Tensor
    epsilon: float
    residual: Tensor | None = None


def spread(per_group: Tensor, group_size: int | None, k: int) -> Tensor:
    """Scales or zero points in a shape that broadcasts against `[n, k]`."""
    return per_group if group_size is None else per_group.repeat_interleave(group_size, dim=1)[:, :k]


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
