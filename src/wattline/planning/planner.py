"""From a question to a plan."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from wattline.planning import caveats
from wattline.planning.appraise import appraise, find_cliff, frontier, load_curve, outline, shape_of
from wattline.planning.current import current_gpu, current_layout, priced_apart, switch
from wattline.planning.explain import binding
from wattline.planning.gpu_choice import GpuChoice, choose
from wattline.planning.launch import launch_lines
from wattline.planning.layout import FleetLayout
from wattline.planning.no_answer import in_brief, why_none
from wattline.planning.plan_record import FleetOption, GpuAnswer, Plan, SizingWindow
from wattline.planning.question import PlanQuestion, sound_gpus
from wattline.planning.schedule.over_time import plan_over_time
from wattline.planning.search import LEADERS, FleetSearch
from wattline.workload.traffic_peaks import peak_traffic
from wattline.workload.traffic_summary import summarize

Progress: TypeAlias = Callable[[str, float], None]  # what is under way, and the share that is done
Preview: TypeAlias = Callable[[Plan], None]

_MOST_GPUS_DRAWN = 5


def make_plan(
    question: PlanQuestion, *, curves: bool = False, progress: Progress | None = None, preview: Preview | None = None
) -> Plan:
    """The best fleet for the question, and the runners-up. `curves` adds the points that a report draws.

    `progress` is called before each simulation, and `preview` with the plan so far as it grows.
    """
    planner = _Planner(question, curves, progress, preview)
    planner.find_leaders()
    planner.size_each_gpu()
    if not planner.leaders:
        plan = planner.so_far()
        why_not, would_help = why_none(planner.search, plan.expected)
        return replace(plan, why_not=tuple(why_not), would_help=tuple(would_help))
    planner.schedule()
    return planner.explained()


class _Planner:
    """The stages of a plan, in the order that someone who waits for it wants them."""

    def __init__(
        self, question: PlanQuestion, curves: bool, progress: Progress | None, preview: Preview | None
    ) -> None:
        question, assumed = caveats.with_bounded_wait(question)
        gpus, faults = sound_gpus(question.gpus)
        self._question, self._curves, self._preview, self._stage = question, curves, preview, ("Searching", 0.0)
        self._report = (lambda: progress(*self._stage)) if progress else None
        summary = summarize(question.traffic, question.window_s)
        peak = peak_traffic(question.traffic, question.window_s, question.terms.headroom)
        self.search = search = FleetSearch(replace(question, gpus=gpus, traffic=peak), self._report)
        today, busiest = question.current, search.bench.busiest  # it is refused, if at all, before the search
        self._current = current_layout(search, current_gpu(question, today), today) if today else None
        self._option = functools.cache(
            functools.partial(appraise, question.model, search.bench, spares=question.spares)
        )
        self._line = functools.cache(functools.partial(frontier, search.bench, spares=question.spares))
        self.leaders: list[FleetLayout] = []
        self._choices: list[GpuChoice] = []
        warnings = *question.traffic.warnings, *assumed, *caveats.too_few(question), *caveats.too_long(question)
        self._asked = Plan(
            model=question.model,
            requests=summary.requests,
            traffic=summary,
            window=SizingWindow(busiest.start_s, busiest.duration_s, len(busiest), busiest.rate_per_s),
            target=question.slo,
            objective=question.objective,
            setups_tried=len(search.tried),
            best=None,
            warnings=(*warnings, *faults),
        )

    def find_leaders(self) -> None:
        question, search = self._question, self.search
        first: list[FleetLayout] = []
        for tunes in (False, True):  # each fleet has met the SLO on all of the traffic
            if self._preview and (found := search.without_pools(tunes).leaders(1)) and found != first:
                first = found
                outlined = outline(question.model, search.bench, first[0], question.spares)
                self._preview(self._answered(self._asked, first[0], outlined))
        if self._preview and first:
            self._preview(self._answered(self._asked, first[0], self._option(first[0])))
        self._stage = "Comparing configurations", 0.2
        self.leaders = search.leaders()

    def size_each_gpu(self) -> None:
        search, found = self.search, self.leaders
        for index, gpu in enumerate(search.question.gpus):
            self._stage = f"Sizing {gpu.name}", 0.35 + 0.4 * index / len(search.question.gpus)
            if self._preview and self.leaders:
                self._preview(self.so_far())
            self._choices.append(choose(search, gpu, found))
            self._choices.sort(key=lambda choice: search.score(choice.best) if choice.best else (math.inf,))
            self.leaders = sorted(dict.fromkeys([*found, *self._bests]), key=search.score)[:LEADERS]

    def schedule(self) -> None:
        """A curve's other hours may need more replicas than its peaks were found to."""
        self._stage, best = ("Scheduling", 0.75), self.leaders[0]
        month = plan_over_time(self._question, self.search.bench, best, self._report)
        self._choices = [replace(each, best=month.layout) if each.best == best else each for each in self._choices]
        self.leaders = [month.layout, *self.leaders[1:]]
        warnings = *self._asked.warnings, *month.warnings
        self._asked = replace(self._asked, schedule=month.schedule, break_even=month.break_even, warnings=warnings)

    def explained(self) -> Plan:
        search, bench, (best, *others) = self.search, self.search.bench, self.leaders
        self._stage = "Finding the cliff", 0.8
        plan = replace(self.so_far(), runners_up=tuple(map(self._option, others)))
        if self._preview:
            self._preview(plan)
        cliff = find_cliff(bench, best)
        bottleneck = binding(search, best, cliff)
        notes = *caveats.common_start(bench, best, bottleneck), *priced_apart(self._question, self._current)
        return replace(
            plan,
            cliff=cliff,
            binding=bottleneck,
            switch=switch(search, self._current, self._option(best)) if self._current else None,
            warnings=(*plan.warnings, *notes),
            load_curve=load_curve(bench, best, cliff) if cliff and self._curves else (),
        )

    def so_far(self) -> Plan:
        """With the leader, and the rows of the GPUs that have been sized. What is expected waits for all of them."""
        spares, choices = self._question.spares, self._choices
        plan = replace(self._asked, by_gpu=tuple(map(self._row, choices)))
        bold = min(filter(None, (choice.expected for choice in choices)), key=self.search.score, default=None)
        if bold and len(choices) == len(self.search.question.gpus):
            plan = replace(plan, expected=shape_of(bold, spares), gpus_as_predicted=bold.gpus(spares))
        if not self.leaders:
            return plan
        best = self.leaders[0]
        drawn = dict.fromkeys([best, *self._bests[:_MOST_GPUS_DRAWN], *self.leaders]) if self._curves else {}
        points = tuple(point for layout in drawn for point in self._line(layout, best))
        return replace(self._answered(plan, best, self._option(best)), frontier=points)

    @property
    def _bests(self) -> Sequence[FleetLayout]:
        return [choice.best for choice in self._choices if choice.best]

    def _row(self, choice: GpuChoice) -> GpuAnswer:
        expected_gpus = choice.expected.gpus(self._question.spares) if choice.expected else None
        if choice.best is None:
            return GpuAnswer(choice.gpu.name, None, expected_gpus, in_brief(choice.search))
        return GpuAnswer(choice.gpu.name, self._option(choice.best), expected_gpus)

    def _answered(self, plan: Plan, layout: FleetLayout, best: FleetOption) -> Plan:
        question = self._question
        pools = [(pool.candidate.config, pool.replicas + question.spares) for pool in layout.pools]
        notes = *caveats.beyond_cache(question, best), *caveats.uncalibrated(question, layout), *best.trust.caveats
        return replace(
            plan,
            best=best,
            margin=layout.cautious - 1,
            launch=tuple(launch_lines(question.model, layout.candidate.card, pools, question.routing)),
            warnings=(*plan.warnings, *notes),
        )
