"""The ways in which the Hopper kernel can tile a GEMM, and what each needs of an SM."""

import itertools
import math
import statistics

from msgspec import Struct

from wattline.kernels.schemes import Operands

SHARED_BYTES = 227 * 1024  # the most that one block may have
SM_SHARED_BYTES = 228 * 1024  # of which each resident block loses 1 KiB to the driver
MAX_STAGES = 24
MOST_STREAMING_TOKENS = 128  # with more, memory is not the limit
_CAMPING_BYTES = 320 * 1024  # an H100 streams addresses that lie so far apart up to a fifth more slowly
# Tokens by channels. The registers hold no larger ones.
TILES = [
    *itertools.product((8, 16, 32, 64), (64, 128, 192, 256, 320)),
    *itertools.product(range(96, 257, 32), (64, 128)),
    *itertools.product(range(96, 193, 32), (192,)),
    *itertools.product((96, 128), (256,)),
]
_SM_REGISTERS = 65_536
# A thread's registers by the count of warpgroups: an even share, and with those of a whole producer warpgroup.
_EVEN_REGISTERS, _TRADED_REGISTERS = {1: 255, 2: 168, 3: 128, 4: 96, 5: 80}, {2: 232, 3: 160, 4: 112}


class GemmProblem(Struct, frozen=True):
    """`x[m, k] @ w[n, k].T`, with what else changes the kernel."""

    scheme: Operands
    m: int
    n: int
    k: int
    group_size: int = 128  # as stored, for w4a16
    zeros: bool = False  # w8a8 with zero points on either side
    experts: int = 0  # each has a weight of this shape, and the m tokens are dealt among them
    summed: bool = False  # the experts' results are added up by token

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def k_blocks(self) -> int:
        return math.ceil(self.k / (64 if self.scheme == "w16a16" else 128))

    @property
    def block_bytes(self) -> int:
        return 4096 + 256 * 128 // self.group_size if self.scheme == "w4a16" else 8192

    @property
    def weight_bytes(self) -> int:
        return math.ceil(self.n / 64) * self.k_blocks * self.block_bytes

    def most_tiles(self, tokens: int) -> int:
        """Along the tokens, however they fall to experts."""
        started = min(max(self.experts, 1), self.m)
        return started + (self.m - started) // tokens

    def likely_tiles(self, tokens: int) -> float:
        """Along the tokens. Experts' loads are taken to vary by chance, and by a quarter besides."""
        if not self.experts:
            return math.ceil(self.m / tokens)
        mean = self.m / self.experts
        load = statistics.NormalDist(mean, math.sqrt(mean + (mean / 4) ** 2))
        further = sum(1 - load.cdf(full + 0.5) for full in range(tokens, math.ceil(mean + 4 * load.stdev), tokens))
        return self.experts * (1 - (1 - 1 / self.experts) ** self.m + further)

    def plausible_tiles(self, tokens: int) -> list[int]:
        """A low, a usual and a high count, as the routing hits fewer experts or more."""
        empty, two_empty = (max(0, 1 - count / self.experts) ** self.m for count in (1, 2))
        variance = self.experts * (empty + (self.experts - 1) * two_empty - self.experts * empty**2)
        likely, spread = self.likely_tiles(tokens), math.sqrt(max(0, variance))
        return [min(max(1, round(likely + side * spread)), self.most_tiles(tokens)) for side in (-1, 0, 1)]


class Variant(Struct, frozen=True, omit_defaults=True):
    """A tiling; cuda/matmul.cu explains the terms."""

    tokens: int  # of a tile
    channels: int
    split: int = 1
    share: int = 1
    slots: int = 0
    resident: int = 1  # blocks that an SM's shared memory is divided among, the next kernel's included
    band: int = 8
    stack: int = 1

    def __post_init__(self) -> None:
        """Variants are read from files, and a wrong one could hang the GPU."""
        tiled = (self.tokens, self.channels) in TILES and 1 <= self.resident <= 8 and 1 <= self.band <= 64
        staged = 0 <= self.slots <= (2 if self.tokens == 96 else self.tokens // 64)
        splits, peers = ([1], [(1, 1), (2, 1), (1, 2)]) if self.slots else ([1, 2, 4, 8], [(1, 1)])
        if not (tiled and staged and self.split in splits and (self.share, self.stack) in peers):
            raise ValueError(f"the kernel has no {self}")

    @property
    def groups(self) -> int:
        return self.channels // 64

    @property
    def cluster(self) -> int:
        return self.split * self.share * self.stack

    def phases(self, problem: GemmProblem) -> int:
        """The points of K at which tiles start. Tiles in one phase read the same tokens, which L2 likes."""
        streams = problem.m <= MOST_STREAMING_TOKENS and self.split == 1 and not problem.experts
        return 4 if streams and problem.k_blocks * problem.block_bytes % _CAMPING_BYTES == 0 else 1

    def pieces(self, problem: GemmProblem, last_wave: float, at_once: int) -> int:
        """Into which each tile of the last wave is cut, where there is room for `at_once` tiles."""
        most = self.groups if self.slots and not (problem.experts or self.upright(problem)) else 1
        return max(count for count in range(1, most + 1) if most % count == 0 and count * last_wave <= at_once)

    def persistent(self, problem: GemmProblem) -> bool:
        return bool(self.slots or (problem.experts and self.split == 1))

    def upright(self, problem: GemmProblem) -> bool:
        return problem.scheme == "fp8_block" and self.tokens >= 64

    def passes(self, problem: GemmProblem) -> int:
        return 2 if self.upright(problem) and self.tokens == 256 else 1

    def warpgroups(self, problem: GemmProblem) -> int:
        return self.tokens // 64 // self.passes(problem) if self.upright(problem) else self.groups

    def defers(self, problem: GemmProblem) -> bool:
        """Whether a tile's results wait in registers, and are stored while the next is multiplied."""
        roomy = problem.scheme in ("w8a8", "fp8", "w16a16") and not problem.zeros and self.tokens * self.groups < 576
        return roomy and self.slots > 0 and self.resident == 1 and self.tokens > 64 and self.groups < 4

    def overlaps(self, problem: GemmProblem) -> bool:
        """Whether a stage of block FP8 is scaled while the next is multiplied, which takes a third set of sums."""
        if not self.upright(problem) or self.passes(problem) > 1:
            return False
        needed, consumers = 3 * self.channels // 2 + 24, self.warpgroups(problem)
        fits = needed <= _TRADED_REGISTERS.get(consumers, _EVEN_REGISTERS[consumers])
        return fits and (self.resident == 1 or self.resident * (consumers * 128 + 32) * needed <= _SM_REGISTERS)

    def registers(self, problem: GemmProblem) -> int:
        """About what a consumer thread needs."""
        sums = self.tokens // 2 * self.groups // self.warpgroups(problem)
        if problem.scheme == "fp8_block":
            return 3 * sums + 24 if self.overlaps(problem) else sums + sums // self.passes(problem) + 32
        dequantizing = (problem.scheme == "w4a16") * (8 if self.groups > 3 else 16)
        return sums + self.defers(problem) * sums // 2 + 40 + dequantizing

    def threads(self, problem: GemmProblem) -> int:
        consumers = self.warpgroups(problem)
        traded = consumers in _TRADED_REGISTERS and self.registers(problem) >= _EVEN_REGISTERS[consumers]
        return consumers * 128 + (128 if traded else 32)

    def stage_bytes(self, problem: GemmProblem) -> int:
        scales = math.ceil((4 * self.tokens + 16 * self.groups) / 128) * 128 if problem.scheme == "fp8_block" else 0
        return self.tokens * (256 if problem.scheme == "w4a16" else 128) + self.groups * problem.block_bytes + scales


class SharedMemoryLayout(Struct, frozen=True):
    """Offsets into a block's shared memory. Staging buffers come first, and the pipeline's ring of stages last."""

    inbox_at: int
    tokens_at: int
    barriers_at: int
    ring_at: int
    stages: int
    total_bytes: int


def layout(problem: GemmProblem, variant: Variant) -> SharedMemoryLayout | None:
    """None where the variant cannot run the problem."""
    row_words = (3 if problem.zeros else problem.scheme in ("w8a8", "fp8")) + bool(problem.experts)
    consumers = variant.warpgroups(problem)
    staging = consumers * variant.slots * 8192
    units = 4 * variant.groups * variant.tokens // 8
    inbox = 0 if variant.split == 1 else math.ceil(units / variant.split) * variant.split * 512
    apart = inbox if variant.tokens <= 32 else 0  # a large inbox waits until the ring is idle, and takes its place
    tokens_at = staging + apart
    barriers_at = tokens_at + consumers * variant.tokens * 4 * row_words
    ring_at = math.ceil((barriers_at + 16 + 16 * MAX_STAGES) / 1024) * 1024

    # Where blocks share an SM, each leaves 1 KiB more for the kernel that quantizes activations.
    room = (SHARED_BYTES if variant.resident == 1 else SM_SHARED_BYTES // variant.resident - 2048) - ring_at
    stage = variant.stage_bytes(problem)
    stages = min(room // stage, MAX_STAGES)
    registers = _TRADED_REGISTERS.get(consumers, _EVEN_REGISTERS[consumers])
    if variant.registers(problem) > registers or (variant.upright(problem) and variant.tokens % 64):
        return None
    if problem.experts and variant.stack > 1:  # the next tokens may be another expert's
        return None
    if stages < 2 or inbox - apart > room or variant.split > problem.k_blocks:
        return None
    total = ring_at + max(stages * stage, inbox - apart)
    return SharedMemoryLayout(staging if apart else ring_at, tokens_at, barriers_at, ring_at, stages, total)
