"""The best fleet of each kind of GPU, with the margin and without."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from wattline.planning.layout import FleetLayout
from wattline.planning.question import Gpu
from wattline.planning.search import FleetSearch
from wattline.planning.trials import fewest


class GpuChoice(Struct, frozen=True):
    search: FleetSearch  # of this GPU alone
    best: FleetLayout | None
    expected: FleetLayout | None  # the best if steps take as long as predicted

    @property
    def gpu(self) -> Gpu:
        return self.search.question.gpus[0]


def choose(search: FleetSearch, gpu: Gpu, leaders: Sequence[FleetLayout]) -> GpuChoice:
    """`leaders` are those of the search over all GPUs, best first."""
    own = search if len(search.question.gpus) == 1 else search.narrowed(gpu, search.question.margin)
    found = [layout for layout in leaders if layout.candidate.gpu is gpu] or ([] if own is search else own.leaders(1))
    best = found[0] if found else None
    if search.question.margin == 0 or (best and search.fills_caps):
        return GpuChoice(own, best, best)
    bold = search.narrowed(gpu, 0.0)
    fewer = best and _without_margin(search, best)
    others = (bold if best is None or best.prefill else bold.without_pools()).leaders(1, under=best)
    return GpuChoice(own, best, min(filter(None, [fewer, *others]), key=bold.score, default=None))


def _without_margin(search: FleetSearch, layout: FleetLayout) -> FleetLayout:
    """The same configuration, with the replicas that it then needs."""
    bold = replace(layout, candidate=replace(layout.candidate, margin=0.0))

    def holds(replicas: int) -> bool:
        fewer = replace(bold, replicas=replicas)
        return search.bench.holds_in_window(fewer) and search.bench.holds(fewer)

    guess = round(layout.replicas / layout.cautious)
    return replace(bold, replicas=fewest(holds, guess, layout.replicas - 1) or layout.replicas)
