"""An engine's kernels: how each departs from the card's model of the same operation."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wattline.physics.card import Card
from wattline.physics.demand import Demand, demand
from wattline.physics.run import OperatingChoice, run
from wattline.workload.ops import Attention, Elementwise, Kernel, Matmul, Op, Size

_BLOCK_QUERIES = 128  # queries that one block of an attention kernel takes
CLUSTER_ROWS = 256  # of a GEMM: two tiles, which CUTLASS gives to a cluster of SMs
RAGGED_FROM = 2 * CLUSTER_ROWS  # rows, beyond which an engine does not round a step's tokens up to a graph's


class KernelFit(Struct, frozen=True, omit_defaults=True):
    """The defaults leave the card's model as it is."""

    start_us: float = 0.0  # more for each launch: the kernels around the main one, or less where they overlap
    memory: float = 1.0  # times the time to move its bytes
    compute: float = 1.0  # times the SMs' time
    tile: float = 0.0  # what a tile costs besides its work: rows of a GEMM, or microseconds of an attention block
    passes: float = 0.0  # over its activations, by other kernels: scaling, sorting and summing
    overlap: float = 1.0  # times the norm that joins memory time and SM time
    whole_rows: int = 0  # a GEMM's rows are padded to a power of two up to so many, and to a multiple of that beyond
    ragged: float = 0.0  # rows' time that a large GEMM pays for each row that its last cluster of tiles lacks
    energy: float = 1.0  # times the joules of its arithmetic
    weight_pj: float = 0.0  # more for each weight of a GEMM: unpacking and scaling it


def kernel_demand(card: Card, op: Op, fit: KernelFit, gap_us: float = 0.0) -> Demand:
    """What `op` asks of the card in this kernel, when `gap_us` passes between an engine's launches."""
    if fit.ragged and isinstance(op, Matmul):
        op = replace(op, m=op.m + fit.ragged * (-op.m % CLUSTER_ROWS) * np.greater(op.m, RAGGED_FROM))
    plain, launches = demand(card, op), op.count * np.greater(op.bytes, 0)
    clocks = plain.sm_clocks
    if fit.whole_rows and isinstance(op, Matmul):
        rows = np.minimum(2 ** np.ceil(np.log2(np.maximum(op.m, 1))), np.ceil(op.m / fit.whole_rows) * fit.whole_rows)
        clocks = demand(card, replace(op, m=rows)).sm_clocks
    passed = fit.passes * op.activations * op.count
    weights = op.n * op.k * op.groups * launches if isinstance(op, Matmul) else 0.0
    extra_us: Size = fit.start_us + gap_us
    if isinstance(op, Elementwise):  # walking a row is its SM's time
        extra_us = extra_us + (fit.compute - 1) * op.row * card.kernels.row_ns / 1e3
    fixed_s = np.maximum(plain.fixed_s + launches * extra_us * 1e-6, plain.fixed_s / 10)
    passing_s = passed / (card.bandwidth_gb_s * 1e9)
    # Time beyond a launch's own is that of small kernels, which keep the SMs awake.
    awake_j = card.energy.busy_w * (np.maximum(fixed_s - plain.fixed_s, 0.0) + passing_s)
    return Demand(
        fixed_s=fixed_s + passing_s,
        memory_s=fit.memory * plain.memory_s,
        fabric_clocks=plain.fabric_clocks,
        sm_clocks=fit.compute * clocks + fit.tile * launches * _tile_clocks(card, op),
        burst_s=min(fit.compute, 1.0) * plain.burst_s,
        core_j=awake_j
        + fit.energy * plain.core_j
        + (passed * card.energy.fabric_pj_per_byte + fit.weight_pj * weights) * 1e-12,
        memory_j=plain.memory_j + passed * card.energy.dram_pj_per_byte * 1e-12,
        overlap=max(fit.overlap * card.kernels.overlap, 1.0) - card.kernels.overlap,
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
    rows = min(float(demand(card, replace(op, m=1.0, count=1.0)).sm_clocks / _tile_clocks(card, op)) for op in layers)
    measured = {gemms[-1].kernel: KernelFit(memory=head.reading)} if head else {}
    measured[gemms[0].kernel] = KernelFit(
        memory=own.reading, compute=own.arithmetic, tile=(own.reading - own.arithmetic) * rows, energy=own.arithmetic
    )
    return [*layers, gemms[-1]], {**fits, **measured}


def _tile_clocks(card: Card, op: Op) -> Size:
    """Of one launch, for each unit of `KernelFit.tile`."""
    if isinstance(op, Matmul):
        return 2 * op.n * op.k * op.groups / card.unit(op.dtype).flops_per_clock
    if isinstance(op, Attention):
        blocks = op.sequences * op.kv_heads * np.maximum(op.queries * op.heads / op.kv_heads / _BLOCK_QUERIES, 1.0)
        clocks: Size = blocks / card.sm_count * card.max_clock_mhz
        return clocks
    return 0.0
