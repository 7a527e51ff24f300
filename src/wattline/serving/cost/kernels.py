"""An engine's kernels: how each departs from the card's model of the same operation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wattline.physics.card import Card
from wattline.physics.demand import Demand, demand
from wattline.physics.run import OperatingChoice, run
from wattline.serving.cost import cutlass
from wattline.workload.ops import Attention, Elementwise, Kernel, Matmul, Op, Size

_BLOCK_QUERIES = 128  # queries that one block of an attention kernel takes
_EXPERT_TILE = 128  # rows and columns
CLUSTER_ROWS = 256  # of a GEMM: two tiles, which CUTLASS gives to a cluster of SMs
RAGGED_FROM = 2 * CLUSTER_ROWS  # rows, beyond which a step's table has no entry for each cluster


class KernelFit(Struct, frozen=True, omit_defaults=True):
    """The defaults leave the card's model as it is."""

    start_us: float = 0.0  # more for each launch: the kernels around the main one, or less where they overlap
    memory: float = 1.0  # times the time to move its bytes
    compute: float = 1.0  # times the SMs' time
    tile: float = 0.0  # what a tile costs besides its work: rows of a GEMM, or microseconds of an attention block
    passes: float = 0.0  # over its activations, by other kernels: scaling, sorting and summing
    input_passes: float = 0.0  # over a GEMM's input alone, where it quantizes that itself
    overlap: float = 1.0  # times the norm that joins memory time and SM time
    whole_rows: int = 0  # a GEMM's rows are padded to a power of two up to so many, and to a multiple of that beyond
    cutlass: bool = False  # a GEMM has the tiles of `cutlass.tiling`, and not the best ones for its shape
    ragged: float = 0.0  # rows' time that a GEMM pays for each that its last tiles lack; or times `Tiling.empty`
    tile_us: float = 0.0  # an SM's time to turn to another tile of results: CUTLASS's, or an expert's
    unpack_clocks: float = 0.0  # the least that an SM needs for 1,000 weights that it dequantizes, however fast HBM is
    energy: float = 1.0  # times the joules of its arithmetic
    weight_pj: float = 0.0  # more for each weight of a GEMM: unpacking and scaling it
    # Of routed experts alone:
    routing_us: float = 0.0  # more for each doubling of the pairs of token and expert that are sorted
    foreign_passes: float = 0.0  # over the rows of other GPUs' experts, which are zeroed, activated and summed too


def kernel_demand(card: Card, op: Op, fit: KernelFit, gap_us: float = 0.0) -> Demand:
    """What `op` asks of the card in this kernel, when `gap_us` passes between an engine's launches."""
    if fit.ragged and not fit.cutlass and isinstance(op, Matmul):
        op = replace(op, m=op.m + fit.ragged * (-op.m % CLUSTER_ROWS) * np.greater(op.m, RAGGED_FROM))
    plain, launches = demand(card, op), op.count * np.greater(op.bytes, 0)
    more = _gemm_work(card, op, fit, plain) if isinstance(op, Matmul) else _other_work(card, op, fit, plain)
    fixed_s = plain.fixed_s + launches * (fit.start_us + gap_us + more.start_us) * 1e-6
    fixed_s = np.maximum(fixed_s, plain.fixed_s / 10)
    quantized = fit.input_passes * op.input_bytes if isinstance(op, Matmul) else 0.0
    passed, byte_s = (more.passes * op.activations + quantized) * launches, 1e-9 / card.bandwidth_gb_s
    moved, weights = passed + more.reread_bytes * launches, more.weights * launches
    # Time beyond a launch's own is that of small kernels, which keep the SMs awake.
    awake_j = card.energy.busy_w * (np.maximum(fixed_s - plain.fixed_s, 0.0) + passed * byte_s)
    return Demand(
        fixed_s=fixed_s + passed * byte_s,
        memory_s=fit.memory * plain.memory_s + more.reread_bytes * launches * byte_s,
        fabric_clocks=np.maximum(plain.fabric_clocks, fit.unpack_clocks * weights / (1e3 * card.sm_count)),
        sm_clocks=more.clocks * launches,
        burst_s=min(fit.compute, 1.0) * plain.burst_s,
        core_j=awake_j
        + fit.energy * plain.core_j
        + (moved * card.energy.fabric_pj_per_byte + fit.weight_pj * weights) * 1e-12,
        memory_j=plain.memory_j + moved * card.energy.dram_pj_per_byte * 1e-12,
        overlap=max(fit.overlap * card.kernels.overlap, 1.0) - card.kernels.overlap,
    )


class _Work(NamedTuple):
    """What depends on the kind of operation, for one launch."""

    clocks: Size  # of the busiest SM
    passes: Size
    start_us: Size = 0.0
    weights: Size = 0.0
    reread_bytes: Size = 0.0


def _other_work(card: Card, op: Attention | Elementwise, fit: KernelFit, plain: Demand) -> _Work:
    clocks = fit.compute * plain.sm_clocks / np.maximum(op.count, 1e-9)
    if isinstance(op, Elementwise):  # walking a row is its SM's time
        return _Work(clocks, fit.passes, (fit.compute - 1) * op.row * card.kernels.row_ns / 1e3)
    blocks = op.sequences * op.kv_heads * np.maximum(op.queries * op.heads / op.kv_heads / _BLOCK_QUERIES, 1.0)
    return _Work(clocks + fit.tile * card.max_clock_mhz * blocks / card.sm_count, fit.passes)


def _gemm_work(card: Card, op: Matmul, fit: KernelFit, plain: Demand) -> _Work:
    weights, turn_clocks = op.n * op.k * op.groups, fit.tile_us * card.max_clock_mhz
    if fit.cutlass:
        tiles = cutlass.tiling(card, op, fit.compute)
        clocks = tiles.waves * (tiles.tile_clocks + turn_clocks) * (1 + fit.ragged * tiles.empty)
        return _Work(clocks, fit.passes, weights=weights, reread_bytes=tiles.reread_bytes)
    if fit.whole_rows:
        rows = np.minimum(2 ** np.ceil(np.log2(np.maximum(op.m, 1))), np.ceil(op.m / fit.whole_rows) * fit.whole_rows)
        plain = demand(card, replace(op, m=rows))
    clocks = fit.compute * plain.sm_clocks / np.maximum(op.count, 1e-9) + fit.tile * _row_clocks(card, op)
    if not np.any(op.routed):
        return _Work(clocks, fit.passes, weights=weights)
    foreign = np.maximum(op.routed / np.maximum(op.m * op.groups, 1e-9) - 1, 0.0)  # rows, for each of its own
    results = op.groups * np.ceil(op.n / _EXPERT_TILE) * np.maximum(op.m / _EXPERT_TILE, 1.0)
    return _Work(
        clocks=clocks + turn_clocks * results / card.sm_count,
        passes=fit.passes + fit.foreign_passes * foreign,
        start_us=fit.routing_us * np.log2(np.maximum(op.routed, 1.0)),
        weights=weights,
    )


def in_prefill_tiles(card: Card, head_dim: float, clock_mhz: float) -> float:
    """How many times longer decode attention takes over its keys where each sequence gets a whole block of queries."""
    op = Attention(1024.0, 1.0, 8192.0, 1, 1, head_dim, 4 * head_dim, packed=True)
    both = replace(op, queries=np.array([1.0, _BLOCK_QUERIES]), causal=False)
    packed, padded = run(card, [both], OperatingChoice(clock_mhz=clock_mhz)).burst_ms
    return float(padded / packed)


def with_own_gemms(
    card: Card, weights: str, gemms: Sequence[Matmul], fits: Mapping[Kernel, KernelFit]
) -> tuple[list[Matmul], Mapping[Kernel, KernelFit]]:
    """A step's GEMMs, the last of which is the 16-bit head, in Wattline's kernels at the rates that `tune` measured."""
    own, head = card.own_kernels[weights], card.own_kernels.get("bf16")
    layers = [replace(op, dtype=own.dtype) for op in gemms[:-1]]
    # `reading` also holds for the SMs' time with one token, which is that of so many rows.
    rows = min(float(demand(card, replace(op, m=1.0, count=1.0)).sm_clocks / _row_clocks(card, op)) for op in layers)
    measured = {gemms[-1].kernel: KernelFit(memory=head.reading)} if head else {}
    measured[gemms[0].kernel] = KernelFit(
        memory=own.reading, compute=own.arithmetic, tile=(own.reading - own.arithmetic) * rows, energy=own.arithmetic
    )
    return [*layers, gemms[-1]], {**fits, **measured}


def _row_clocks(card: Card, op: Matmul) -> Size:
    """The arithmetic of one row, in one launch."""
    return 2 * op.n * op.k * op.groups / card.unit(op.dtype).flops_per_clock
