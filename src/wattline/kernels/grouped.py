"""Runs a layer of experts on an H100 or H200. Nothing is read back, so a CUDA graph can hold it.

route.cu sorts the tokens by expert. inputs.cu gathers them as it quantizes, and later applies SwiGLU. matmul.cu
multiplies all experts in one launch, and the second one adds up each token's results. It adds in any order, so
combine.cu does that where more than two results must have a sum that repeats to the last bit.
"""

import functools
import math
import struct
from collections.abc import Iterable

import torch
from msgspec.structs import replace
from torch import Tensor

from wattline.kernels import driver, hopper, nvrtc
from wattline.kernels.experts import PackedExperts
from wattline.kernels.inputs import Routing, prepare
from wattline.kernels.records import Activations
from wattline.kernels.search import expert_variants
from wattline.kernels.variants import GemmProblem, Variant

_ROUTE_ARGUMENTS, _COMBINE_ARGUMENTS = struct.Struct("3Q4i"), struct.Struct("3Qi4x")
_DYNAMIC = Activations()


def mix(
    x: Tensor,
    experts: PackedExperts,
    ids: Tensor,
    weights: Tensor,
    ordered: bool,
    variants: tuple[Variant, Variant] | None = None,
) -> Tensor:
    """`x` is 16-bit and on the current device. The two GEMMs' variants have the same tokens a tile."""
    ids, weights = ids.int().contiguous(), weights.float().contiguous()
    first, second = problems_of(len(x), ids.shape[1], experts, ordered)
    variants = variants or expert_variants(first, second, hopper.card(x.device.index)[1])
    driver.bind_context(x.device.index)
    rows, table, m = route(ids, first, variants[0].tokens, any(variant.slots for variant in variants))

    (_, gate_up, down), gathered = experts, prepare(x, replace(first, m=m), _DYNAMIC, routing=Routing(rows))
    hidden = hopper.launch(first, variants[0], gathered, gate_up.blocks, gate_up.channels, None, table)
    routing = Routing(rows, weights, x.new_empty(len(x), second.n) if second.summed else None)
    activated = prepare(hidden, replace(second, m=m, k=first.n // 2), _DYNAMIC, swiglu=True, routing=routing)
    results = hopper.launch(second, variants[1], activated, down.blocks, down.channels, None, table, routing.totals)
    totals = results if second.summed else _combine(results, rows)
    return totals if totals.shape == x.shape else totals[:, : x.shape[1]].clone(memory_format=torch.contiguous_format)


def problems_of(tokens: int, top: int, experts: PackedExperts, ordered: bool) -> tuple[GemmProblem, GemmProblem]:
    size, pairs, stacks = experts.size, tokens * top, (experts.gate_up, experts.down)
    first, second = (GemmProblem(s.operands, pairs, s.n // size, s.k, s.stored_group, experts=size) for s in stacks)
    return first, replace(second, summed=top <= 2 or not ordered)


def compile_ahead(problems: Iterable[tuple[GemmProblem, GemmProblem]], dtype: torch.dtype, device: int) -> None:
    sms = hopper.card(device)[1]
    wanted = [each for pair in problems for each in zip(pair, expert_variants(*pair, sms), strict=True)]
    hopper.load_variants(wanted, dtype, device)


def route(ids: Tensor, problem: GemmProblem, tile_tokens: int, staged: bool) -> tuple[Tensor, Tensor, int]:
    """Each pair's row, the table of tiles, and the most rows that there can be."""
    alignment = hopper.STORED_ROWS if staged else 4  # block scales are copied from 16 bytes on
    rows, table = torch.empty_like(ids), ids.new_empty(1 + problem.most_tiles(tile_tokens), 2)
    threads = min(1024, 1 << (max(32, problem.experts, problem.m) - 1).bit_length())
    sizes = problem.m, problem.experts, tile_tokens, alignment
    _router(threads, ids.device.index).launch(
        1, _ROUTE_ARGUMENTS.pack(*map(driver.address, (ids, rows, table)), *sizes)
    )
    return rows, table, problem.m + (alignment - 1) * min(problem.experts, problem.m)


def _combine(results: Tensor, rows: Tensor) -> Tensor:
    (m, top), vectors = rows.shape, results.shape[1] // 8
    out = results.new_empty(m, 8 * vectors)
    arguments = _COMBINE_ARGUMENTS.pack(*map(driver.address, (results, rows, out)), vectors)
    _combiner(top, out.dtype, out.device.index).launch(m * math.ceil(vectors / 128), arguments)
    return out


@functools.cache
def _router(threads: int, device: int) -> driver.CudaKernel:
    return driver.CudaKernel(route_code(), "wattline_route", threads)


@functools.cache
def _combiner(top: int, dtype: torch.dtype, device: int) -> driver.CudaKernel:
    return driver.CudaKernel(combine_code(top, dtype), "wattline_combine", 128)


def route_code() -> bytes:
    return nvrtc.cubin("route.cu", nvrtc.half_config(True))


def combine_code(top: int, dtype: torch.dtype) -> bytes:
    return nvrtc.cubin("combine.cu", {**nvrtc.half_config(dtype == torch.bfloat16), "TOP": top})
