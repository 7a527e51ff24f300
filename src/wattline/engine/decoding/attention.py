"""Attention over the paged cache, in Triton: one kernel for rows that decode and for tiles of prompts.

A program takes the queries that share one key head, so each key is read once. Where a small batch would leave SMs
idle, each sequence is split among several programs, and a second kernel weighs their results together.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wattline.engine.decoding.batch import TILE_QUERIES, Batch
from wattline.engine.decoding.launch import admit_next, await_previous, launch
from wattline.serving.kv import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
MOST_SPLITS = 32


class Tiling(NamedTuple):
    keys: int  # that a program takes at a time
    warps: int
    stages: int
    programs: int = 1  # sequences are split until there are about so many


PROMPT = Tiling(64, 8, 3)
FEW_ROWS = 4
# By the bytes of a cached value, and by whether there are more than FEW_ROWS: the fastest of those timed on an H100.
DECODE = {
    (2, False): Tiling(64, 4, 3, 256),
    (2, True): Tiling(64, 4, 3, 512),
    (1, False): Tiling(64, 4, 2, 256),
    (1, True): Tiling(64, 4, 3, 512),
}


@triton.jit
def _low_byte(pairs):
    """FP8 values are read as 16-bit pairs, which shared memory can transpose; single bytes take a load each."""
    return pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)


@triton.jit
def _attend(
    q, keys, values, out, weights, positions, starts, tables, tiles, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """With `weights`, `out` gets each split's own result, and `weights` the base-2 log of its softmax's sum."""
    admit_next(EARLY)
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if tiles is None:
        first, count = tl.program_id(0), 1
    else:
        first, count = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
        if count == 0:
            return
    position, table = tl.load(positions + first), tables + tl.load(starts + first)
    share = tl.cdiv(position + count, splits * KEYS) * KEYS
    end = tl.minimum(split * share + share, position + count)
    line, column = tl.arange(0, QUERIES), tl.arange(0, DIM)[None, :]
    token, live = line // GROUP, line // GROUP < count
    query = ((first + token).to(tl.int64) * KV_HEADS + head) * GROUP + line % GROUP
    await_previous(EARLY)

    queries = tl.load(q + query[:, None] * DIM + column, live[:, None], 0.0)
    narrow: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    if narrow:
        queries = queries.to(tl.float16)  # which FP8 widens to in one instruction
    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    width: tl.constexpr = DIM // 2 if narrow else DIM
    mixed, odd = tl.zeros([QUERIES, width], tl.float32), tl.zeros([QUERIES, width], tl.float32)
    for start in range(split * share, end, KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(table + at // PAGE, at < end, 0).to(tl.int64)
        slot, inside = ((page * KV_HEADS + head) * PAGE + at % PAGE)[:, None], (at < end)[:, None]
        k = tl.load(keys + slot * DIM + column, inside, 0.0)
        v = tl.load(values + slot * width + tl.arange(0, width)[None, :], inside, 0.0)
        scores = tl.dot(queries, k.to(queries.dtype).T) * scale
        scores = tl.where(at[None, :] <= position + token[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, axis=1))
        shares, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        if narrow:
            mixed = tl.dot(shares.to(tl.float16), _low_byte(v), mixed * kept[:, None])
            odd = tl.dot(shares.to(tl.float16), _low_byte(v >> 8), odd * kept[:, None])
        else:
            mixed = tl.dot(shares.to(v.dtype), v, mixed * kept[:, None])
        top, total = higher, total * kept + tl.sum(shares, axis=1)

    if narrow:
        mixed = tl.interleave(mixed, odd)
    total = tl.maximum(total, 1.0)  # it is less only for a split without keys
    part = query * splits + split
    tl.store(out + part[:, None] * DIM + column, mixed / total[:, None], live[:, None])
    if weights is not None:
        tl.store(weights + part, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _combine(parts, weights, out, splits, DIM: tl.constexpr, MOST: tl.constexpr, EARLY: tl.constexpr):
    admit_next(EARLY)
    query, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, DIM)
    await_previous(EARLY)
    logs = tl.load(weights + query * splits + split, split < splits, -float("inf"))
    results = tl.load(parts + (query * splits + split[:, None]) * DIM + column[None, :], (split < splits)[:, None], 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + query * DIM + column, tl.sum(results * shares[:, None], axis=0) / tl.sum(shares))


def attend(q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    (_, heads, dim), kv_heads, rows = q.shape, cache.shape[2], batch.decoding
    group, tiles = heads // kv_heads, len(batch.tiles) // 2
    stored = cache[0], cache[1].view(torch.int16) if cache.element_size() == 1 else cache[1]
    out = torch.zeros_like(q) if tiles else torch.empty_like(q)  # no tile covers the padding

    def run(grid: tuple[int, ...], results: tuple[Tensor, Tensor | None], queries: int, tiling: Tiling) -> None:
        places = batch.positions, batch.starts, batch.tables, batch.tiles if tiling is PROMPT else None
        sizes = math.log2(math.e) / math.sqrt(dim), kv_heads, group, dim, queries, tiling.keys
        launch(_attend, grid, q, *stored, *results, *places, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)

    if tiles:
        run((tiles, kv_heads, 1), (out, None), TILE_QUERIES, PROMPT)
    if rows:
        tiling, queries = DECODE[cache.element_size(), rows > FEW_ROWS], max(16, triton.next_power_of_2(group))
        splits = min(tiling.programs // (rows * kv_heads), MOST_SPLITS)
        if splits > 1:
            parts, weights = (q.new_empty(rows, heads, splits, width, dtype=torch.float32) for width in (dim, 1))
            run((rows, kv_heads, splits), (parts, weights), queries, tiling)
            launch(_combine, (rows * heads,), parts, weights, out, splits, dim, MOST_SPLITS)
        else:
            run((rows, kv_heads, 1), (out, None), queries, tiling)
    return out.flatten(1)
