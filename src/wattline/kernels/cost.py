"""How long a variant takes, well enough to order them. benchmarks/kernels/fit.py fits the constants to timings."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from wattline.kernels.schemes import Operands
from wattline.kernels.streaming import window_of
from wattline.kernels.variants import GemmProblem, Variant

CONSTANTS_FILE = Path(__file__).with_name("cost.json")
_FITTED_AS: dict[Operands, Operands] = {"w8a8": "fp8", "w16a16": "fp8"}


class Work(NamedTuple):
    """What a variant does with a problem. The fit puts arrays in the fields, so `clocks` is plain arithmetic."""

    width: float  # of a wgmma
    groups: float  # consumer warpgroups
    passes: float
    k_blocks: float  # of a block
    weight_bytes: float  # of a stage
    token_bytes: float
    token_tiles: float  # the fewer, the more SMs ask for the same tokens at once, and L2 answers them together
    mean_blocks: float  # that an SM runs, one after another or together
    most_blocks: float
    cut_blocks: float  # the fewer, as the last wave's tiles are cut
    together: float
    spare: float  # places on an SM that no block needs, so that blocks crowd onto some SMs
    stages: float
    streamed_bytes: float
    stragglers: float  # the empty share of a last turn of resident blocks, if there are several
    flight_bytes: float  # of weights, by all blocks together
    split: float
    shares: float  # this and the rest are 0 or 1
    stacks: float
    overlaps: float
    one_slot: float
    direct: float
    alone: float  # on its SM, so that the next kernel cannot start early


class Constants(msgspec.Struct, frozen=True):
    """Clocks, unless named otherwise. The defaults are where a fit starts."""

    mma_a_column: float = 2.2  # a warpgroup's stage
    least_mma: float = 150
    chain: float = 250  # from one of a warpgroup's stages to its next
    chain_a_column: float = 1
    overlap_mma_gain: float = 0.08  # these three are shares by which a stage gets faster
    overlap_chain_gain: float = 1
    second_pass_gain: float = 0.05
    sm_bytes_a_clock: float = 70
    multicast_saves: float = 0.3  # of the tokens' bytes
    coalescing_saves: float = 0.3  # likewise
    coalescing_fades: float = 0.3  # the power of the count of token tiles
    stacking_saves: float = 0.5  # of the weights' bytes
    a_byte: float = 0.002  # moved, whatever else is going on: power
    memory_latency: float = 1200
    stage_blend: float = 4  # the order of the norm of a stage's limits
    a_tile: float = 500
    a_result: float = 4  # a warpgroup's column
    one_slot_a_result: float = 2
    direct_a_result: float = 2
    split_a_result: float = 20
    hidden_together: float = 0.5  # the power of the blocks on an SM by which their epilogues shrink
    cutting_saves: float = 0.8  # of the blocks that it spares
    idle_sms_save: float = 0.2  # the power of the last wave's fullness
    memory_bytes_a_clock: float = 2400
    uneven_streaming: float = 0.1  # the power of the last wave's emptiness
    l2_a_weight_byte: float = 0.003  # that an SM asks for
    blend: float = 3  # of computing and streaming
    crowding: float = 0.05  # a share for each spare place
    a_split: float = 150
    a_share: float = 500
    a_stack: float = 500
    a_block: float = 50
    a_group: float = 50
    late_start: float = 500
    straggling: float = 200  # a stage, over the stages that a block has in flight
    a_byte_in_flight: float = 1e-4
    launch: float = 4000


def work_of(problem: GemmProblem, variant: Variant, stages: int, sms: int, m_tiles: float | None = None) -> Work:
    cluster, tokens = variant.cluster, variant.tokens
    m_tiles = m_tiles if m_tiles and problem.experts else problem.likely_tiles(tokens * variant.stack)
    blocks = m_tiles * math.ceil(problem.n / (variant.channels * variant.share)) * cluster
    usable = sms if cluster <= 2 else sms * (31 if variant.resident > 1 else 30) // 33  # GPCs differ in size
    most = math.ceil(blocks / usable)
    if variant.persistent(problem) and most > variant.resident:  # an SM's blocks may all have one tile more
        most += min(most % variant.resident, -most % variant.resident)
    at_once = usable * variant.resident
    last_wave = blocks % at_once if blocks > at_once else 0
    pieces = variant.pieces(problem, last_wave, at_once) if last_wave else 1
    turns = blocks / at_once
    weight_bytes = variant.groups * problem.block_bytes
    stage_bytes = round(min(blocks, at_once) * weight_bytes)
    read = min(m_tiles, problem.likely_tiles(problem.m) if variant.slots else m_tiles) if problem.experts else 1
    return Work(
        width=variant.channels if variant.upright(problem) else tokens,
        groups=variant.warpgroups(problem),
        passes=variant.passes(problem),
        k_blocks=math.ceil(problem.k_blocks / variant.split),
        weight_bytes=weight_bytes,
        token_bytes=variant.stage_bytes(problem) - weight_bytes,
        token_tiles=m_tiles * variant.stack,
        mean_blocks=blocks / sms,
        most_blocks=most,
        cut_blocks=(most - blocks // at_once * variant.resident) * (1 - 1 / pieces),
        together=min(most, variant.resident),
        spare=min(max(variant.resident - most, 0), 2) if most > 1 else 0,
        stages=stages,
        streamed_bytes=read * problem.weight_bytes,
        stragglers=-turns % 1 if turns > 1 else 0,
        flight_bytes=stage_bytes * min(stages, window_of(problem, stage_bytes, turns <= 1)) * (not variant.slots),
        split=variant.split,
        shares=variant.share - 1,
        stacks=variant.stack - 1,
        overlaps=variant.overlaps(problem),
        one_slot=variant.slots == 1,
        direct=not variant.slots and variant.split == 1,
        alone=variant.resident == 1,
    )


def clocks(work: Work, c: Constants) -> float:
    moved = work.token_bytes * (1 - c.multicast_saves * work.shares)
    moved *= 1 - c.coalescing_saves / work.token_tiles**c.coalescing_fades
    moved += work.weight_bytes * (1 - c.stacking_saves * work.stacks)
    multiplying = work.groups * work.passes * _blended(8, c.mma_a_column * work.width, c.least_mma)
    multiplying /= 1 + c.overlap_mma_gain * work.overlaps + c.second_pass_gain * (work.passes - 1)
    chain = work.passes * (c.chain + c.chain_a_column * work.width) / work.together
    chain /= 1 + c.overlap_chain_gain * work.overlaps
    ring = c.memory_latency / ((work.stages - 1) * work.together)
    stage = _blended(c.stage_blend, multiplying, moved / c.sm_bytes_a_clock, chain, ring) + c.a_byte * moved

    storing = c.one_slot_a_result * work.one_slot + c.direct_a_result * work.direct
    a_result = c.a_result + storing + c.split_a_result * (1 - 1 / work.split)
    epilogue = (c.a_tile + a_result * work.width * work.passes * work.groups) / work.together**c.hidden_together
    most = work.most_blocks - c.cutting_saves * work.cut_blocks
    blocks = most * (work.mean_blocks / most) ** c.idle_sms_save
    computing = blocks * (work.k_blocks * stage + epilogue)

    streaming = work.streamed_bytes / c.memory_bytes_a_clock * (most / work.mean_blocks) ** c.uneven_streaming
    streaming += c.l2_a_weight_byte * work.mean_blocks * work.k_blocks * work.weight_bytes / (1 + work.stacks)

    besides = c.a_split * (work.split - 1) + c.a_share * work.shares + c.a_stack * work.stacks
    besides += c.late_start * work.alone + (c.a_block + c.a_group * work.groups) * work.together
    besides += c.straggling * work.stragglers * work.k_blocks / work.stages + c.a_byte_in_flight * work.flight_bytes
    return _blended(c.blend, computing, streaming) * (1 + c.crowding * work.spare) + besides + c.launch


@functools.cache
def constants_of(scheme: Operands) -> Constants:
    fitted = msgspec.json.decode(CONSTANTS_FILE.read_bytes(), type=dict[str, Constants])
    return fitted[_FITTED_AS.get(scheme, scheme)]


def _blended(order: float, *limits: float) -> float:
    """The largest, and more where others come near it."""
    return sum(limit**order for limit in limits) ** (1 / order)  # type: ignore[no-any-return]
