"""The layout that the kernels read.

A weight is cut into blocks of 64 channels by 128 inputs, padded with zeros. Each block is contiguous and already
in the order that the tensor cores want, so one bulk copy moves it and a row of blocks is one stream from memory.

8 bits: 64 rows of 128 bytes. A row's 16-byte chunk `c` lies at `c ^ (row % 8)`, which is wgmma's 128-byte swizzle.
4 bits: 1024 words, each one thread's eight weights of a 64 × 16 wgmma operand; then a word a channel for each group,
holding the float32 scale with the zero point in place of its last four bits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wattline.core.errors import UserError
from wattline.kernels.records import VALUE_TYPES, QuantizedWeight
from wattline.kernels.schemes import Operands, Scheme

BLOCK_N, BLOCK_K = 64, 128
NIBBLE_BYTES = BLOCK_N * BLOCK_K // 2

# Channel = 16 warp + 8 lower + quad, and input = 64 half + 16 step + 8 right + 2 lane + odd.
_CHANNEL_AXES = {"rows": -1, "warp": 4, "lower": 2, "quad": 8}
_AXES = _CHANNEL_AXES | {"columns": -1, "half": 2, "step": 4, "right": 2, "lane": 4, "odd": 2}
_STORED = ("rows", "columns", "half", "warp", "quad", "lane", "step", "odd", "right", "lower")
_TO_STORED = [list(_AXES).index(axis) for axis in _STORED]
_FROM_STORED = [_STORED.index(axis) for axis in _AXES]


class Packed(NamedTuple):
    """All integers, so that casting a module to another float type leaves them alone."""

    scheme: Scheme
    n: int
    k: int
    group_size: int  # 0 for the 8-bit schemes, but block FP8
    symmetric: bool
    blocks: Tensor  # uint8 [ceil(n / 64), ceil(k / 128), bytes a block]
    # int32 [3, n]: scale bits, zero points, sums of (value - zero point); [3, 0] for w4a16; for block FP8, the scale
    channels: Tensor  # bits [ceil(n / 64), ceil(k / 128), 4], four times over, as a bulk copy moves 16 bytes

    @property
    def operands(self) -> Operands:
        return "fp8_block" if self.scheme == "fp8" and self.group_size else self.scheme

    @property
    def stored_group(self) -> int:
        """Inputs that share a stored scale: a larger or odd group repeats its own."""
        return math.gcd(self.group_size, BLOCK_K)


def pack(weight: QuantizedWeight) -> Packed:
    n, k = weight.values.shape
    if not (weight.scales.isfinite().all() and weight.values.float().sum().isfinite()):
        raise UserError("the quantized weight holds NaN or infinity; check the checkpoint")
    zeros = torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zeros is None else weight.zeros
    bits = weight.scales.float().contiguous().view(torch.int32)
    if weight.group_size and weight.scheme == "fp8":
        blocks, channels = pack_bytes(weight.values), _pack_block_scales(bits)
    elif weight.group_size:
        blocks = torch.cat([_pack_nibbles(weight.values), _pack_groups(bits, zeros, weight.group_size, k)], dim=2)
        channels = bits.new_empty(3, 0)
    else:
        blocks = pack_bytes(weight.values)
        sums = weight.values.view(torch.int8).sum(1, keepdim=True, dtype=torch.int32) - k * zeros.int()
        channels = torch.stack([part.expand(n, 1)[:, 0] for part in (bits, zeros.int(), sums)])
    return Packed(weight.scheme, n, k, weight.group_size or 0, weight.zeros is None, blocks.contiguous(), channels)


def pack_bytes(values: Tensor) -> Tensor:
    """The blocks of a matrix of 8-bit values, or of 16-bit ones, of which a block's row holds 64."""
    rows = values.contiguous().view(torch.uint8)
    padded = pad(rows, (0, -rows.shape[1] % BLOCK_K, 0, -len(rows) % BLOCK_N))
    return _swizzled(padded.reshape(len(padded) // BLOCK_N, BLOCK_N, -1, BLOCK_K).transpose(1, 2)).flatten(2)


def unpack(packed: Packed) -> QuantizedWeight:
    """The inverse of `pack`. A scale for the whole tensor comes back once a channel."""
    if packed.scheme == "w4a16":
        values = _unpack_nibbles(packed.blocks[:, :, :NIBBLE_BYTES])
        words = _unpack_groups(packed)
        bits, zeros = words & ~15, (words & 15) - 8
    else:
        rows = _swizzled(packed.blocks.view(len(packed.blocks), -1, BLOCK_N, BLOCK_K)).transpose(1, 2)
        values = rows.flatten(2).flatten(0, 1).view(VALUE_TYPES[packed.scheme])
        if packed.group_size:
            bits = zeros = packed.channels[..., 0].repeat_interleave(BLOCK_N, dim=0)[: packed.n]
        else:
            bits, zeros = packed.channels[0, :, None], packed.channels[1:2].T
    return QuantizedWeight(
        packed.scheme,
        values[: packed.n, : packed.k].contiguous(),
        bits.view(torch.float32).clone(),
        None if packed.symmetric else zeros.to(torch.int8),
        packed.group_size or None,
    )


def _pack_block_scales(bits: Tensor) -> Tensor:
    shared = bits[::BLOCK_N]
    if not torch.equal(shared.repeat_interleave(BLOCK_N, dim=0)[: len(bits)], bits):
        raise UserError(f"in block FP8, at least each {BLOCK_N} channels share their scales, and this weight's differ")
    return shared[..., None].repeat(1, 1, 4)


def _swizzled(blocks: Tensor) -> Tensor:
    """Swizzle `[rows, columns, 64, 128]` bytes; doing it twice undoes it."""
    chunk = torch.arange(BLOCK_N * 8, device=blocks.device)
    chunks = blocks.contiguous().view(torch.int64).view(*blocks.shape[:2], BLOCK_N * 8, 2)
    return chunks[:, :, chunk ^ (chunk // 8 % 8)].contiguous().view(torch.uint8).view(blocks.shape)


def _unsigned(values: Tensor) -> Tensor:
    if values.min() < -8 or values.max() > 7:
        raise UserError("w4a16 values and zero points must lie in -8 to 7; subtract 8 from unsigned ones")
    return (values + 8).to(torch.uint8)


def _pack_nibbles(values: Tensor) -> Tensor:
    n, k = values.shape
    padded = pad(_unsigned(values), (0, -k % BLOCK_K, 0, -n % BLOCK_N), value=8)
    sizes = _AXES | {"rows": len(padded) // BLOCK_N}
    nibbles = padded.reshape(*sizes.values()).permute(_TO_STORED)
    return (nibbles[..., 0] | nibbles[..., 1] << 4).flatten(2)


def _unpack_nibbles(pairs: Tensor) -> Tensor:
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*pairs.shape[:2], *(_AXES[a] for a in _STORED[2:]))
    return nibbles.permute(_FROM_STORED).reshape(len(pairs) * BLOCK_N, -1).view(torch.int8) - 8


def _pack_groups(bits: Tensor, zeros: Tensor, group_size: int, k: int) -> Tensor:
    stored = math.gcd(group_size, BLOCK_K)
    starts = torch.arange(0, k + -k % BLOCK_K, stored, device=bits.device).clamp(max=k - 1)
    words = pad((bits & ~15 | _unsigned(zeros))[:, starts // group_size], (0, 0, 0, -len(bits) % BLOCK_N))
    # From rows, warp, lower, quad, columns, group to rows, columns, group, warp, quad, lower.
    words = words.reshape(len(words) // BLOCK_N, 4, 2, 8, -1, BLOCK_K // stored)
    return words.permute(0, 4, 5, 1, 3, 2).flatten(2).contiguous().view(torch.uint8)


def _unpack_groups(packed: Packed) -> Tensor:
    words = packed.blocks[:, :, NIBBLE_BYTES:].contiguous().view(torch.int32)
    words = words.view(*words.shape[:2], -1, 4, 8, 2)
    words = words.permute(0, 3, 5, 4, 1, 2).reshape(len(words) * BLOCK_N, -1)
    return words[: packed.n, :: packed.group_size // packed.stored_group][:, : math.ceil(packed.k / packed.group_size)]
