"""The variants worth trying for a GEMM, in the order of a model of their cost."""

import functools
import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from wattline.kernels.cost import clocks, constants_of, work_of
from wattline.kernels.variants import TILES, GemmProblem, Variant, layout

_TRIED = 16
_HOPELESS = 1.3  # times the least cost
_WIDTHS = sorted({tokens for tokens, _ in TILES})
# The counts of tokens that the model is asked about. Any other takes the next one's answer, or the last.
TOKEN_COUNTS = [8, 16, 32, *range(64, 1024, 32), *range(1024, 4096, 128), *range(4096, 16385, 512)]


def default_variant(problem: GemmProblem, sms: int) -> Variant:
    return _cheapest(_rounded(problem), sms)


def expert_variants(first: GemmProblem, second: GemmProblem, sms: int) -> tuple[Variant, Variant]:
    """For a layer's two GEMMs, which share a table of tiles. Of the count of tokens, three bits matter."""
    step = 1 << max(0, first.m.bit_length() - 3)
    m = math.ceil(first.m / step) * step
    return _cheapest_pair(replace(first, m=m), replace(second, m=m), sms)


def candidates(problem: GemmProblem, sms: int) -> list[Variant]:
    """What the tuner times: the model's favourites, and the choice in them that the model cannot judge."""
    costs = costs_of(problem if problem.experts else _rounded(problem), sms)
    best = sorted(costs, key=costs.__getitem__)[:_TRIED]
    found = [variant for variant in best if costs[variant] <= _HOPELESS * costs[best[0]]]
    return found + [replace(v, band=2 * v.band) for v in found[:2] if v.slots and problem.m > v.band * v.tokens]


def costs_of(problem: GemmProblem, sms: int) -> dict[Variant, float]:
    fitting = ((variant, layout(problem, variant)) for variant in _variants(problem, sms))
    constants = constants_of(problem.scheme)

    def cost(variant: Variant, stages: int) -> float:
        counts = problem.plausible_tiles(variant.tokens) if problem.experts else [0]
        return sum(clocks(work_of(problem, variant, stages, sms, count), constants) for count in counts) / len(counts)

    return {variant: cost(variant, memory.stages) for variant, memory in fitting if memory}


def _rounded(problem: GemmProblem) -> GemmProblem:
    return replace(problem, m=next((m for m in TOKEN_COUNTS if m >= problem.m), TOKEN_COUNTS[-1]))


@functools.cache
def _cheapest(problem: GemmProblem, sms: int) -> Variant:
    costs = costs_of(problem, sms)
    return min(costs, key=costs.__getitem__)


@functools.cache
def _cheapest_pair(first: GemmProblem, second: GemmProblem, sms: int) -> tuple[Variant, Variant]:
    ones, others = costs_of(first, sms), costs_of(second, sms)
    pairs = [(one, other) for one in ones for other in others if one.tokens == other.tokens]
    return min(pairs, key=lambda pair: ones[pair[0]] + others[pair[1]])


def _widths(problem: GemmProblem) -> list[int]:
    """Tokens a tile."""
    widths = [tokens for tokens in _WIDTHS if problem.scheme != "fp8_block" or tokens < 64 or tokens % 64 == 0]
    if problem.experts:
        mean = problem.m / problem.experts
        return [tokens for tokens in widths if min(mean / 2, 96) <= tokens <= max(8, 4 * mean)]
    # Of the widths that need as many tiles, the narrowest.
    by_count = {math.ceil(problem.m / tokens): tokens for tokens in reversed(widths)}
    return [tokens for count, tokens in by_count.items() if count == 1 or tokens >= (64 if count <= 8 else 96)]


def _variants(problem: GemmProblem, sms: int) -> Iterator[Variant]:
    int4, widths = problem.scheme == "w4a16", _widths(problem)
    for tokens, channels in TILES:
        if tokens not in widths:
            continue
        m_tiles = problem.likely_tiles(tokens)
        tiles = m_tiles * math.ceil(problem.n / channels)
        for split, resident in itertools.product((1, 2, 4, 8), (1, 2, 3, 4, 6)):
            variant, blocks = Variant(tokens, channels, split, resident=resident), tiles * split
            # More threads than this would not find registers, and more blocks than this would not be there.
            threads = resident * variant.threads(problem)
            crowded = resident > 1 and threads * (variant.registers(problem) - 16) > 60_000
            if crowded or threads > 1200 or resident > 2 * math.ceil(blocks / sms) + 1:
                continue
            # A second wave would start on an idle memory, so all blocks run at once unless the weight is too tall.
            at_once, too_tall = blocks <= sms * min(resident, 4), problem.n > 256 * sms
            if tokens <= 64 and (at_once or (split == 1 and (problem.experts or (too_tall and resident > 1)))):
                yield variant
            if tokens > 64 and split in (2, 4) and at_once:
                yield variant
            if tokens >= 64 and split == 1 and resident <= 2 and (channels < 256 or tokens > 64):
                band = max(4, 2**24 // (tokens * problem.k_blocks * 128 * (4 if int4 else 1)))  # what L2 keeps of x
                for slots in (1, 2)[: 1 + (tokens > 64 and resident == 1)]:
                    yield (staged := replace(variant, slots=slots, band=min(band, 32)))
                    yield replace(staged, share=2)
                    if m_tiles > 1:
                        yield replace(staged, stack=2)
