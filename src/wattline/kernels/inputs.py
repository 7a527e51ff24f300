"""Launches cuda/inputs.cu, which makes the rows that the Hopper GEMM reads."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from wattline.kernels import driver, nvrtc
from wattline.kernels.records import Activations, Norm
from wattline.kernels.variants import GemmProblem

_ARGUMENTS = struct.Struct("13Qq5i2f7i")
_EARLY_BYTES, _FETCHING_BLOCKS = 4 << 20, 32  # what memory delivers before the GEMM starts


class Modes(NamedTuple):
    """The macros of cuda/inputs.cu."""

    quantized: bool = False
    int8: bool = False
    blocks: bool = False
    symmetric: bool = True
    static: bool = False
    per_tensor: bool = False
    zeros: bool = False
    norm: bool = False
    residual: bool = False
    swiglu: bool = False
    routed: bool = False


class Rows(NamedTuple):
    values: Tensor  # 16-bit as TMA sees them, so two to an element if they are quantized
    tokens: Tensor | None = None  # their scales, zero points and sums
    summed: Tensor | None = None  # x plus a norm's residual
    owners: Tensor | None = None  # each row's token, if there are totals


class Routing(NamedTuple):
    """Pairs of a token and an expert, as `[tokens, top]`."""

    rows: Tensor
    shares: Tensor | None = None  # the router's weights, by which a SwiGLU is scaled
    totals: Tensor | None = None  # which a SwiGLU clears, if the GEMM is to add its results to them


class EarlyWeights(NamedTuple):
    """The 8-bit weights of the GEMM, and where in K its tiles start, if their first bytes are to be fetched into L2."""

    blocks: Tensor
    split: int
    phases: int
    tile_rows: int  # of blocks, in a cluster's tile


def prepare(
    x: Tensor,
    problem: GemmProblem,
    spec: Activations,
    norm: Norm | None = None,
    swiglu: bool = False,
    routing: Routing | None = None,
    early: EarlyWeights | None = None,
) -> Rows:
    """The `problem.m` rows of a GEMM."""
    x, m, scheme = aligned(x), problem.m, problem.scheme
    quantized, blocks = scheme not in ("w4a16", "w16a16"), scheme == "fp8_block"
    if not (quantized or norm or swiglu or routing):
        return Rows(x)
    weight, epsilon, residual = norm or (None, 0.0, None)
    whole = quantized and not blocks and spec.needs_range
    modes = Modes(
        quantized, scheme == "w8a8", blocks, spec.symmetric or blocks, spec.static and not blocks, whole, problem.zeros,
        norm is not None, residual is not None, swiglu, routing is not None,
    )  # fmt: skip
    groups = math.ceil(problem.k / 128)
    values = x.new_empty(m, groups * (64 if quantized else 128))
    tokens = x.new_empty((groups, m + -m % 4) if blocks else (3, m), dtype=torch.int32) if quantized else None
    summed = None if residual is None else torch.empty_like(residual)
    low, high = x.aminmax() if whole else (None, None)
    kernel, parts = _kernel(groups, modes, x.dtype, x.device.index)
    rows, shares, totals = routing or (None, None, None)
    count, top = (m, 1) if rows is None else (rows.numel(), rows.shape[1])
    owners = None if totals is None else x.new_empty(m, dtype=torch.int32)
    tensors = x, values, tokens, low, high, weight, residual, summed, rows, shares, owners, totals
    pointers = map(driver.address, (*tensors, early and early.blocks))
    sizes = x.stride(0), m, problem.k, parts, top, 0 if totals is None else totals.shape[1] // 8
    streams = len(early.blocks) * early.split if early and quantized else 0
    split, phases, tile_rows = early[1:] if early else (1, 1, 1)
    early_bytes = streams and min(_EARLY_BYTES // streams // 1024 * 1024, groups // split // phases * 8192)
    numbers = epsilon, spec.scale or 0, spec.zero, count * parts, streams, split, phases, tile_rows, early_bytes
    kernel.launch(count * parts + _FETCHING_BLOCKS * bool(early_bytes), _ARGUMENTS.pack(*pointers, *sizes, *numbers))
    return Rows(values, tokens, summed, owners)


def aligned(x: Tensor) -> Tensor:
    """`x`, or a padded copy if its rows are not whole, separate runs of 16-byte vectors."""
    m, k = x.shape
    if x.stride(1) == 1 and x.stride(0) >= k and not (k % 8 or x.stride(0) % 8 or x.data_ptr() % 16):
        return x
    padded = x.new_zeros(m, k + -k % 8) if k % 8 else x.new_empty(m, k)
    padded[:, :k] = x
    return padded


@functools.cache
def _kernel(groups: int, modes: Modes, dtype: torch.dtype, device: int) -> tuple[driver.CudaKernel, int]:
    """And the blocks that share a row of so many groups of 128 values."""
    reduces = modes.norm or (modes.quantized and not modes.blocks)
    parts = 1 if reduces else math.ceil(groups / 16)
    vectors = max(2, math.ceil(groups * 16 / parts / 512))
    threads = 32 * math.ceil(groups * 16 / parts / vectors / 32)
    return driver.CudaKernel(inputs_code(modes, vectors, dtype), "wattline_inputs", threads), parts


def inputs_code(modes: Modes, vectors: int, dtype: torch.dtype) -> bytes:
    config = {name.upper(): value for name, value in modes._asdict().items()}
    return nvrtc.cubin("inputs.cu", {**nvrtc.half_config(dtype == torch.bfloat16), **config, "VECTORS": vectors})
