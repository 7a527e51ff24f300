"""Runs the CUDA GEMM on an H100 or H200."""

import functools
import math
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from msgspec.structs import replace
from torch import Tensor

from wattline.kernels import driver, nvrtc
from wattline.kernels.inputs import EarlyWeights, Rows, aligned, prepare
from wattline.kernels.packing import Packed
from wattline.kernels.records import Activations, Norm
from wattline.kernels.streaming import head_of, pace_of, window_of
from wattline.kernels.table import choose
from wattline.kernels.variants import (
    MOST_STREAMING_TOKENS,
    GemmProblem,
    SharedMemoryLayout,
    Variant,
    layout,
)

_ARGUMENTS = struct.Struct("128s128s128s128s7Q12i24x")  # of cuda/matmul.cu
_MOST_KEPT_BYTES = 32 << 20  # of results that the next kernel may still find in L2
STORED_ROWS = 32  # of a box in which staged results leave


def matmul(
    x: Tensor,
    weight: Packed,
    activations: Activations,
    bias: Tensor | None,
    variant: Variant | None = None,
    chained: bool = False,
) -> Tensor:
    """`x` and `bias` are 16-bit and on the current device. Without `variant`, it is chosen.

    It is `chained` if the kernel before lets it start early. Its weights then stream in with no help.
    """
    problem = problem_of(x.shape[0], weight, activations)
    driver.bind_context(x.device.index)
    variant = variant or choose(problem, *card(x.device.index))
    early = None
    if not chained and problem.m <= MOST_STREAMING_TOKENS:
        early = EarlyWeights(weight.blocks, variant.split, variant.phases(problem), variant.groups * variant.share)
    rows = prepare(x, problem, activations, early=early)
    return launch(problem, variant, rows, weight.blocks, weight.channels, bias)


def fused_matmul(
    x: Tensor, norm: Norm | None, weight: Packed, activations: Activations, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """After an RMSNorm of `x`, or without `norm` its SwiGLU. Also gives the sum of `x` and the norm's residual."""
    problem = problem_of(x.shape[0], weight, activations)
    driver.bind_context(x.device.index)
    rows = prepare(x, problem, activations, norm, swiglu=norm is None)
    return launch(problem, None, rows, weight.blocks, weight.channels, bias), rows.summed


def dense_matmul(x: Tensor, blocks: Tensor, n: int, bias: Tensor | None, variant: Variant | None = None) -> Tensor:
    """With `pack_bytes` of a weight `[n, k]` in the type of `x`. Unlike cuBLAS, it streams the weight in early."""
    driver.bind_context(x.device.index)
    return launch(GemmProblem("w16a16", len(x), n, x.shape[1]), variant, Rows(aligned(x)), blocks, None, bias)


def problem_of(m: int, weight: Packed, activations: Activations) -> GemmProblem:
    zeros = weight.scheme == "w8a8" and not (weight.symmetric and activations.symmetric)
    return GemmProblem(weight.operands, m, weight.n, weight.k, weight.stored_group, zeros)


def compile_ahead(problems: Iterable[GemmProblem], dtype: torch.dtype, device: int) -> None:
    """Compile and load what these GEMMs need, so that no first call waits for it."""
    load_variants([(problem, choose(problem, *card(device))) for problem in problems], dtype, device)


def load_variants(wanted: list[tuple[GemmProblem, Variant]], dtype: torch.dtype, device: int) -> None:
    """Loading a kernel waits for all that the GPU has queued, which in a server is a whole step."""
    compile_variants(wanted, dtype)
    with torch.cuda.device(device):
        driver.bind_context(device)
        for problem, variant in wanted:
            _plan(problem, variant, dtype, device)


def compile_variants(wanted: Iterable[tuple[GemmProblem, Variant]], dtype: torch.dtype) -> None:
    distinct = {(_kind_of(problem), variant) for problem, variant in wanted}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda each: matmul_code(*each, dtype), distinct))


def launch(
    problem: GemmProblem,
    variant: Variant | None,
    rows: Rows,
    blocks: Tensor,
    channels: Tensor | None,
    bias: Tensor | None,
    table: Tensor | None = None,
    totals: Tensor | None = None,
) -> Tensor:
    """Experts have a `table` of tiles, and more rows than the problem's tokens, as each starts on a round one.

    The results of a `summed` problem are added to `totals`.
    """
    x, n = rows.values, problem.n
    (m, columns), pitch = x.shape, n + -n % 8
    variant = variant or choose(problem, *card(x.device.index))
    kernel, grid, sizes = _plan(problem, variant, x.dtype, x.device.index)
    out = x.new_empty(m, pitch) if totals is None else totals
    box = variant.tokens // variant.share
    x_maps = (driver.tensor_map(x.data_ptr(), m, columns, x.stride(0), rows) for rows in (box, m % box or box))
    out_map = driver.tensor_map(out.data_ptr(), len(out), pitch, pitch, STORED_ROWS) if variant.slots else driver.NO_MAP
    scales = rows.tokens if problem.scheme == "fp8_block" else None
    scale_map = driver.NO_MAP if scales is None else driver.row_map(scales.data_ptr(), *scales.shape, variant.tokens)
    pointers = map(driver.address, (blocks, channels, bias, rows.tokens, table, rows.owners, out))
    kernel.launch(grid, _ARGUMENTS.pack(*x_maps, out_map, scale_map, *pointers, m, *sizes))
    return out if pitch == n else out[:, :n].clone(memory_format=torch.contiguous_format)


@functools.cache
def card(device: int) -> tuple[str, int]:
    """Its name, and its count of SMs."""
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count


@functools.lru_cache(4096)
def _plan(
    problem: GemmProblem, variant: Variant, dtype: torch.dtype, device: int
) -> tuple[driver.CudaKernel, int, list[int]]:
    """The kernel, the blocks to launch, and the integers that end its arguments."""
    memory, cluster = _layout(problem, variant), variant.cluster
    code = matmul_code(_kind_of(problem), variant, dtype)
    kernel = _loaded(code, variant.threads(problem), memory.total_bytes, cluster, device)
    m_tiles = problem.most_tiles(variant.tokens * variant.stack)
    tiles = m_tiles * math.ceil(problem.n / (variant.channels * variant.share))  # a cluster's count as one
    running = min(tiles, max(1, card(device)[1] * variant.resident // cluster))
    stage_bytes = running * cluster * variant.groups * problem.block_bytes  # of all blocks
    window = min(memory.stages, window_of(problem, stage_bytes, running == tiles))
    band, last_wave = max(1, variant.band // variant.stack), tiles % running
    sizes = [problem.n, problem.k_blocks, m_tiles, band, pace_of(stage_bytes), tiles - last_wave]
    sizes += [variant.pieces(problem, last_wave, running), window, head_of(problem, variant, stage_bytes)]
    sizes += [variant.phases(problem), 2 * problem.m * problem.n > _MOST_KEPT_BYTES]
    return kernel, cluster * (running if variant.persistent(problem) else tiles), sizes


@functools.cache
def _loaded(code: bytes, threads: int, shared_bytes: int, cluster: int, device: int) -> driver.CudaKernel:
    return driver.CudaKernel(code, "wattline_matmul", threads, shared_bytes, cluster)


def _layout(problem: GemmProblem, variant: Variant) -> SharedMemoryLayout:
    memory = layout(problem, variant)
    if memory is None:
        raise ValueError(f"{variant} cannot run {problem}")
    return memory


def _kind_of(problem: GemmProblem) -> GemmProblem:
    """The compiled matmul does not depend on the problem's sizes."""
    return replace(problem, m=1, n=1, k=1024, experts=min(problem.experts, 1))


@functools.cache
def matmul_code(problem: GemmProblem, variant: Variant, dtype: torch.dtype) -> bytes:
    memory, width = _layout(problem, variant), variant.channels if variant.upright(problem) else variant.tokens
    half, sums = "bf16" if dtype == torch.bfloat16 else "f16", range(width // 2)
    fp8 = "k32.f32.e4m3.e4m3"
    types = {"w8a8": "k32.s32.s8.s8", "fp8": fp8, "fp8_block": fp8}.get(problem.scheme, f"k16.f32.{half}.{half}")
    config = {
        **nvrtc.half_config(dtype == torch.bfloat16),
        "INT8": problem.scheme == "w8a8",
        "INT4": problem.scheme == "w4a16",
        "BLOCKS": problem.scheme == "fp8_block",
        "DENSE": problem.scheme == "w16a16",
        "GROUPED": bool(problem.experts),
        "SUMMED": problem.summed,
        "ZEROS": problem.zeros,
        "GROUP_SIZE": problem.group_size,
        "BLOCK_BYTES": problem.block_bytes,
        "THREADS": variant.threads(problem),
        "DEFERRED": variant.defers(problem),
        "OVERLAPPED": variant.overlaps(problem),
        "UPRIGHT": variant.upright(problem),
        "WARPGROUPS": variant.warpgroups(problem),
        "PASSES": variant.passes(problem),
        **{name.upper(): getattr(variant, name) for name in ("tokens", "groups", "split", "share", "stack", "slots")},
        **{
            name.upper(): getattr(memory, name)
            for name in ("inbox_at", "tokens_at", "barriers_at", "ring_at", "stages")
        },
        "WGMMA": f'"m64n{width}{types}"',
        "SUMS_TEXT": '"{' + ", ".join(f"%{i}" for i in sums) + '}"',
        "SUMS(s)": ", ".join(f"SUM(s[{i}])" for i in sums),
        **{f"IN{i}": f'"%{len(sums) + i}"' for i in range(5)},
    }
    return nvrtc.cubin("matmul.cu", config)
