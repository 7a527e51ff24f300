"""The same GEMMs in Triton, for GPUs other than Hopper: on the same packed weights, and not tuned."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wattline.kernels.packing import BLOCK_N, Packed
from wattline.kernels.records import LIMITS, VALUE_TYPES, Activations
from wattline.kernels.rounding import grouped, qparams
from wattline.kernels.schemes import Scheme

# A multiply and an add must round separately, as they do in the reference.
_UNFUSED: dict[str, Any] = {"enable_fp_fusion": False}


@triton.jit
def _nearest(x):
    """Ties go to even. Right below 2²², and unlike libdevice's it runs in the interpreter."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _quantize_rows(
    x, values, scales, zeros, sums, k, row_stride, column_stride,
    LEAST: tl.constexpr, MOST: tl.constexpr, SYMMETRIC: tl.constexpr, GIVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x, columns = x + row * row_stride, tl.arange(0, BLOCK).to(tl.int64)
    if GIVEN:
        scale, zero = tl.load(scales + row), tl.load(zeros + row).to(tl.float32)
    else:
        lows, highs = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, k, BLOCK):
            part = tl.load(x + (start + columns) * column_stride, start + columns < k, 0.0).to(tl.float32)
            part = tl.where(part == part, part, float("inf"))  # a maximum would lose the NaN
            lows, highs = tl.minimum(lows, part), tl.maximum(highs, part)
        low, high = tl.min(lows), tl.max(highs)
        if SYMMETRIC:
            scale, zero = tl.maximum(tl.maximum(-low, high) * (1 / MOST), 1e-30), 0.0
        else:
            scale = tl.maximum((high - low) * (1 / (MOST - LEAST)), 1e-30)
            zero = tl.minimum(LEAST - _nearest(low * tl.div_rn(1.0, scale)), MOST)
        tl.store(scales + row, scale)
        tl.store(zeros + row, zero)

    inverse, total = tl.div_rn(1.0, scale), tl.zeros([BLOCK], tl.int32)
    for start in range(0, k, BLOCK):
        inside = start + columns < k
        steps = tl.load(x + (start + columns) * column_stride, inside, 0.0).to(tl.float32) * inverse
        if values.dtype.element_ty == tl.int8:
            steps = _nearest(steps) + zero
        steps = tl.minimum(tl.maximum(steps, LEAST), MOST)
        tl.store(values + row * k + start + columns, steps, inside)
        total += tl.where(inside, steps.to(tl.int32), 0)
    tl.store(sums + row, tl.sum(total))


@triton.jit
def _tile_origin(m, TOKENS: tl.constexpr):
    """A program's tokens, and its row of weight blocks. Neighbours share the weights."""
    m_tiles = tl.cdiv(m, TOKENS)
    tile = tl.program_id(0).to(tl.int64)
    return tile % m_tiles * TOKENS + tl.arange(0, TOKENS), tile // m_tiles


@triton.jit
def _store(out, y, bias, token, channel, m, n):
    if bias is not None:
        y += tl.load(bias + channel, channel < n).to(tl.float32)[None, :]
    tl.store(out + token[:, None] * n + channel[None, :], y, (token < m)[:, None] & (channel < n)[None, :])


@triton.jit
def _swizzled():
    """Where each of an 8-bit block's [64, 8, 16] values lies."""
    row = tl.arange(0, 64)[:, None, None]
    return row * 128 + (tl.arange(0, 8)[None, :, None] ^ row % 8) * 16 + tl.arange(0, 16)[None, None, :]


@triton.jit
def _matmul_8bit(x, scales, zeros, sums, blocks, channels, bias, out, m, n, k, TOKENS: tl.constexpr):
    token, block_row = _tile_origin(m, TOKENS)
    row, column, swizzled = tl.arange(0, 64), tl.arange(0, 128), _swizzled()
    blocks += block_row * tl.cdiv(k, 128) * 8192
    integer: tl.constexpr = x.dtype.element_ty == tl.int8
    total = tl.zeros([TOKENS, 64], tl.int32 if integer else tl.float32)
    for start in range(0, k, 128):
        inside = (token < m)[:, None] & (start + column < k)[None, :]
        part = tl.load(x + token[:, None] * k + start + column[None, :], inside, 0.0)
        weights = tl.load(blocks + start * 64 + swizzled).reshape(64, 128)
        total = tl.dot(part, weights.T, total, out_dtype=total.dtype)

    channel = block_row * 64 + row
    of_token, of_channel = tl.minimum(token, m - 1)[:, None], channels + tl.minimum(channel, n - 1)[None, :]
    if integer:
        total -= tl.load(zeros + of_token) * tl.load(of_channel + 2 * n)
        total -= tl.load(of_channel + n) * tl.load(sums + of_token)
    y = total.to(tl.float32) * tl.load(scales + of_token) * tl.load(of_channel).to(tl.float32, bitcast=True)
    _store(out, y, bias, token, channel, m, n)


@triton.jit
def _matmul_block_fp8(x, scales, blocks, weight_scales, bias, out, m, n, groups, TOKENS: tl.constexpr):
    token, block_row = _tile_origin(m, TOKENS)
    channel, swizzled = block_row * 64 + tl.arange(0, 64), _swizzled()
    first = tl.minimum(token, m - 1)[:, None] * groups
    total = tl.zeros([TOKENS, 64], tl.float32)
    for group in range(groups):
        part = tl.load(x + (first + group) * 128 + tl.arange(0, 128)[None, :])
        weights = tl.load(blocks + (block_row * groups + group) * 8192 + swizzled).reshape(64, 128)
        of_channel = tl.load(weight_scales + (block_row * groups + group) * 4)
        total += tl.dot(part, weights.T) * tl.load(scales + first + group) * of_channel
    _store(out, total, bias, token, channel, m, n)


@triton.jit
def _dequantize_block(block, GROUP: tl.constexpr, dtype: tl.constexpr):
    """The weights [64, 128] of one 4-bit block, whose words packing.py describes."""
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :]
    warp, lower, quad = row // 16, row // 8 % 2, row % 8
    word = column // 64 * 512 + warp * 128 + quad * 16 + column // 2 % 4 * 4 + column // 16 % 4
    nibble = tl.load(block + word) >> (column % 2 * 16 + column // 8 % 2 * 8 + lower * 4) & 15
    group = tl.load(block + 1024 + column // GROUP * 64 + warp * 16 + quad * 2 + lower)
    scale = (group & -16).to(tl.float32, bitcast=True).to(dtype).to(tl.float32)
    return ((nibble - (group & 15)).to(tl.float32) * scale).to(dtype)


@triton.jit
def _matmul_4bit(x, blocks, bias, out, m, n, k, GROUP: tl.constexpr, TOKENS: tl.constexpr):
    token, block_row = _tile_origin(m, TOKENS)
    column = tl.arange(0, 128)
    words: tl.constexpr = 1024 + 128 // GROUP * 64
    blocks += block_row * tl.cdiv(k, 128) * words
    total = tl.zeros([TOKENS, 64], tl.float32)
    for start in range(0, k, 128):
        inside = (token < m)[:, None] & (start + column < k)[None, :]
        part = tl.load(x + token[:, None] * k + start + column[None, :], inside, 0.0)
        total = tl.dot(part, _dequantize_block(blocks + start // 128 * words, GROUP, part.dtype).T, total)
    _store(out, total, bias, token, block_row * 64 + tl.arange(0, 64), m, n)


def quantize_rows(x: Tensor, scheme: Scheme, spec: Activations) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Values `[m, k]`, and each token's scale, zero point and sum of values."""
    m, k = x.shape
    values = x.new_empty(m, k, dtype=VALUE_TYPES[scheme])
    scales, zeros, sums = (x.new_empty(m, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32))
    if spec.scale is not None:
        scales.fill_(spec.scale)
        zeros.fill_(spec.zero)
    elif spec.per == "tensor":
        scale, zero = qparams(*x.aminmax(), scheme, spec.symmetric)
        scales[:], zeros[:] = scale, 0 if zero is None else zero
    given, block = spec.static or spec.per == "tensor", min(4096, triton.next_power_of_2(k))
    modes = *LIMITS[scheme], spec.symmetric, given, block
    _quantize_rows[(m,)](x, values, scales, zeros, sums, k, *x.stride(), *modes, num_warps=8, **_UNFUSED)
    return values, scales, zeros, sums


def matmul(x: Tensor, weight: Packed, activations: Activations, bias: Tensor | None) -> Tensor:
    """`x` and `bias` are 16-bit and on the current device."""
    m, n, k = len(x), weight.n, weight.k
    out = x.new_empty(m, n)
    tokens = min(max(triton.next_power_of_2(m), 16), 64 if weight.group_size else 128)
    programs = (triton.cdiv(m, tokens) * triton.cdiv(n, BLOCK_N),)
    if weight.operands == "fp8_block":
        values, scales, _, _ = quantize_rows(grouped(x, weight.group_size).flatten(0, 1), "fp8", Activations())
        stored = weight.blocks.view(VALUE_TYPES["fp8"]), weight.channels.view(torch.float32)
        _matmul_block_fp8[programs](values, scales, *stored, bias, out, m, n, weight.blocks.shape[1], tokens)
    elif weight.group_size:
        words = weight.blocks.view(torch.int32)
        _matmul_4bit[programs](x.contiguous(), words, bias, out, m, n, k, weight.stored_group, tokens, num_stages=1)
    else:
        rows = quantize_rows(x, weight.scheme, activations)
        blocks = weight.blocks.view(VALUE_TYPES[weight.scheme])
        _matmul_8bit[programs](*rows, blocks, weight.channels, bias, out, m, n, k, tokens, **_UNFUSED)
    return out
