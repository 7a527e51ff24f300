"""A layer's weights as vLLM hands them to a kernel, on this GPU's shard, in the form that our kernels pack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wattline.kernels.compressed_tensors import unpack_nibbles
from wattline.kernels.records import QuantizedWeight
from wattline.kernels.schemes import FP8_BLOCK, Scheme


def eight_bit(scheme: Scheme, values: Tensor, scales: Tensor, widths: Sequence[int]) -> QuantizedWeight:
    """`values[n, k]` has a scale for each channel, for each of the fused layers of these widths, or for all."""
    scales = scales.float().reshape(-1, 1)
    if len(scales) not in (1, len(values)):
        scales = scales.repeat_interleave(torch.tensor(widths, device=scales.device), dim=0)
    return QuantizedWeight(scheme, values, scales)


def block_fp8(values: Tensor, scales: Tensor) -> QuantizedWeight:
    """Matrices `[count, n, k]`, one above the other. A byte for a scale is its exponent."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    by_channel = scales.repeat_interleave(FP8_BLOCK, dim=1)[:, : values.shape[1]]
    return QuantizedWeight("fp8", values.flatten(0, 1), by_channel.flatten(0, 1), group_size=FP8_BLOCK)


def four_bit(packed: Tensor, scales: Tensor, zeros: Tensor | None, n: int, k: int, group_size: int) -> QuantizedWeight:
    """Values packed along the inputs, and zero points along the channels. A group size of -1 is the whole row."""
    points = None if zeros is None else unpack_nibbles(zeros.T, n).T.contiguous()
    size = k if group_size == -1 else group_size
    return QuantizedWeight("w4a16", unpack_nibbles(packed, k), scales.float(), points, size)


def awq(packed: Tensor, scales: Tensor, zeros: Any, n: int, k: int, group_size: int) -> QuantizedWeight:
    """Both are packed along the channels, a word's even ones first."""
    values, points = (unpack_nibbles(each.T, n).reshape(-1, n // 8, 2, 4).mT.flatten(1).T for each in (packed, zeros))
    return QuantizedWeight("w4a16", values.contiguous(), scales.float(), points.contiguous(), group_size)
