"""The fitted numbers that ship with Wattline, and which of them apply to an engine on a card."""

import functools
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from wattline.core.files import read_versioned
from wattline.physics.card import Architecture, Card
from wattline.serving.configuration import Engine, over_pcie
from wattline.serving.cost.collectives import AllReduceFit, AllToAllFit
from wattline.serving.cost.host import HostCosts
from wattline.serving.cost.kernels import KernelFit
from wattline.serving.cost.step import EngineCosts
from wattline.workload.ops import Kernel

PATH = Path(__file__).with_name("coefficients.json")
ELSEWHERE = "elsewhere"  # in place of an architecture: Hopper's kernels without the tiles that only it has
Fit = TypeVar("Fit")

# Where a kernel was not timed on an architecture, the first of these that has it stands in; then Hopper.
_NEAREST: dict[str, tuple[Architecture, ...]] = {
    "volta": ("ampere",),
    "turing": ("ampere",),
    "ampere": ("ada",),
    "ada": ("ampere",),
    "blackwell-rtx": ("ada", "ampere"),
}
# cuBLAS has only large tiles in fp32. Two rows of a 128 by 6,144 router take it 13.6 us (vLLM's pull request 44343),
# which is 6 more than the card's model gives, and the cast before it is a kernel of 2.
_FP32_ROUTER = KernelFit(start_us=8.0, passes=1.5)
_STAND_INS: tuple[Engine, ...] = ("vllm", "sglang", "trtllm")


class Derating(Struct, frozen=True):
    """How an architecture without kernel timings departs from Hopper's kernels, on its own card's model."""

    start_us: float = 0.0  # more for each launch
    memory: float = 0.0  # this share more time to move bytes
    compute: float = 1.0  # times the SMs' time in a dense GEMM
    experts: float = 1.0  # in a grouped one
    attention: float = 1.0  # and in attention
    latent_us: float = 0.0  # more for each launch of latent attention
    all_reduce_us: float = 0.0  # more for each

    def applied(self, kernel: Kernel, fit: KernelFit) -> KernelFit:
        compute = {"gemm": self.compute, "experts": self.experts}.get(kernel.partition("_")[0], self.attention)
        return replace(
            fit,
            start_us=fit.start_us + self.start_us + self.latent_us * kernel.startswith("latent"),
            memory=fit.memory * (1 + self.memory),
            compute=fit.compute * compute,
            tile=fit.tile * compute,
            tile_us=fit.tile_us * compute,
        )


class Spreads(Struct, frozen=True):
    """The log of the factor within which 90% of left-out runs were predicted."""

    tpot: float
    ttft: float
    power: float
    steps: float  # of the slowdown of every step that would have given the measured time of a whole response


class RunCount(Struct, frozen=True):
    """Runs of one kind that predictions were checked against."""

    engine: str
    gpu: str
    parameters: int  # of the model, which tells it apart whatever its name
    weights: str
    tp: int
    count: int


class Coefficients(Struct, frozen=True, kw_only=True):
    format: str = "wattline-coefficients"
    version: int = 1
    credit: str = ""
    kernels: dict[str, dict[str, dict[Kernel, KernelFit]]]  # by architecture and engine
    plugin: dict[Kernel, KernelFit] = {}  # Wattline's kernels in vLLM
    all_reduces: dict[str, dict[str, AllReduceFit]]
    all_to_alls: dict[str, AllToAllFit]  # by architecture, and "network"
    deratings: dict[str, Derating] = {}
    hosts: dict[Engine, HostCosts]
    expert_skew: float  # see `ExpertRouter.skew`
    energies: dict[str, float] = {}  # on `KernelFit.energy`, where timings have no power: by kernel or its first word
    spreads: dict[str, Spreads] = {}  # by kind of case: see `accuracy.py`
    runs: tuple[RunCount, ...] = ()

    def costs(self, card: Card, engine: Engine) -> EngineCosts:
        architecture = card.architecture or "hopper"
        derating, timed = (
            self.deratings.get(architecture, Derating()),
            list(_nearest(self.kernels, architecture, engine)),
        )
        if card.measured and architecture != "hopper":
            hopper = dict(ChainMap(*_nearest(self.kernels, ELSEWHERE, engine)))
            timed = [_on_measured_card(fits, hopper) for fits in timed]
        kernels = {
            kernel: derating.applied(kernel, next((fits[kernel] for fits in timed if kernel in fits), KernelFit()))
            for kernel in get_args(Kernel)
        }
        kernels, plugin = self._with_energies(kernels), self._with_energies(self.plugin)
        if architecture.startswith("cdna"):  # hipBLASLt has a kernel for each shape, as cuBLAS has
            kernels["gemm_fp8"] = kernels["gemm_fp8_tensor"]
        elif not (engine == "trtllm" or architecture == "blackwell"):
            kernels["gemm_fp8_tensor"] = kernels["gemm_fp8"]  # the same CUTLASS kernel, where the others call cuBLAS
        if (architecture, engine) != ("hopper", "vllm"):  # where it has a kernel of its own, in CUTLASS
            kernels["experts_fp8_row"] = kernels["experts_fp8"]
        kernels["router_fp32"] = _FP32_ROUTER
        all_reduce = next(_nearest(self.all_reduces, link_kind(card), engine))
        all_reduce = replace(all_reduce, start_us=all_reduce.start_us + derating.all_reduce_us)
        exchange = self.all_to_alls.get(architecture, self.all_to_alls["hopper"])
        if over_pcie(card.peer_link):  # none was timed: it is two messages, as crowded as an all-reduce among four
            start_us = 2 * (all_reduce.start_us + all_reduce.peers_us)
            exchange = AllToAllFit(max(start_us, exchange.start_us), all_reduce.link_share * all_reduce.crowding)
        network = self.all_to_alls["network"]
        return EngineCosts(kernels, all_reduce, exchange, network, self.hosts[engine], self.expert_skew, plugin)

    def _with_energies(self, fits: dict[Kernel, KernelFit]) -> dict[Kernel, KernelFit]:
        factors = {name: self.energies.get(name) or self.energies.get(name.partition("_")[0], 1.0) for name in fits}
        return {name: replace(fit, energy=factors[name] * fit.energy) for name, fit in fits.items()}


def _on_measured_card(fits: dict[Kernel, KernelFit], hopper: dict[Kernel, KernelFit]) -> dict[Kernel, KernelFit]:
    """Hopper's kernels were fitted on measured cards, and the others on datasheets.

    So the others include how far that architecture's GEMMs fall short, which a measured card has already.
    """
    moved = dict(fits)
    for kernel, fit in fits.items():
        plain: Kernel = "gemm_fp8" if "fp8" in kernel else "gemm_bf16"
        if kernel.startswith(("gemm", "experts")) and (ours := fits.get(plain)) and (theirs := hopper.get(plain)):
            memory, compute = theirs.memory / ours.memory, theirs.compute / ours.compute
            scaled = replace(fit, memory=fit.memory * memory, compute=fit.compute * compute)
            moved[kernel] = theirs if kernel == plain else scaled
    return moved


def link_kind(card: Card) -> str:
    """The key of `all_reduces`: the architecture, or the generation of PCIe where there is no faster link."""
    if over_pcie(card.peer_link):
        return "pcie5" if card.peer_link.gb_s > 40 else "pcie4"
    return card.architecture or "hopper"


@functools.cache
def coefficients() -> Coefficients:
    return read_versioned(PATH, Coefficients, "coefficients", 1)


def _nearest(table: dict[str, dict[str, Fit]], architecture: str, engine: Engine) -> Iterator[Fit]:
    """The table's entries from the most like this engine on this architecture to the least."""
    for each in (architecture, *_NEAREST.get(architecture, ()), ELSEWHERE, "hopper"):
        engines = table.get(each, {})
        yield from (engines[name] for name in (engine, *_STAND_INS) if name in engines)
