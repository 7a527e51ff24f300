"""How many replicas each step of a curve needs.

A week has too many steps to simulate. So each gets a load, in seconds of a replica's time that arrive a second, and a
few of them are simulated to find the load that a replica holds. The others take that from those most like them, less
an allowance for the difference.
"""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wattline.planning.layout import FleetLayout
from wattline.planning.question import PlanQuestion
from wattline.planning.trials import TrafficBench, fewest
from wattline.workload.traffic import Floats, Traffic, TrafficCurve
from wattline.workload.traffic_draw import draw, steady
from wattline.workload.traffic_peaks import EVEN, peaks, window_traffic

_MOST_SIMULATED, _BUDGET_REQUESTS = 12, 36_000  # steps; and the requests of one trial of each, together
_TRIAL_REQUESTS, _PREFIX_COST = 4000, 3  # a request with prefix blocks takes so many times as long to simulate
# How far the logarithm of a replica's capacity may move with that of each thing that tells steps apart.
_OF_LENGTHS, _OF_REUSE, _OF_BURST = 0.25, 0.7, 0.5
_OF_REPLICAS = 0.2  # and from one replica to very many, whose turns even out the arrivals
_NEAR = 0.02  # an allowance so small is not worth a simulation
_LUCK = 1.15
_SLACK = 1.3  # replicas that a small load takes at least, for each that would just keep up
_BLEND = 0.03  # simulated steps that are about as near as the nearest are averaged with it
_CHANCE = 2.5  # standard deviations by which an hour's misses may exceed their mean


def size_of(layout: FleetLayout) -> int:
    """The replicas of its larger pool, by which it is scaled."""
    return max(pool.replicas for pool in layout.pools)


def resized(layout: FleetLayout, size: int) -> FleetLayout:
    """With its pools in proportion."""
    *prefill, pool = (
        replace(each, replicas=math.ceil(each.replicas * size / size_of(layout))) for each in layout.pools
    )
    return replace(pool, prefill=next(iter(prefill), None))


def bucket_work(curve: TrafficCurve, layout: FleetLayout) -> Floats:
    """The seconds of a replica's time that each bucket brings, by its mean lengths."""
    inputs, outputs = (np.ceil(side).astype(np.int64).clip(1) for side in (curve.input_tokens, curve.output_tokens))
    return curve.requests * layout.candidate.busy_s(Traffic(curve.start_s, inputs, outputs))


class Needs(Struct, frozen=True, eq=False):
    """For each step."""

    size: Floats  # in fractions of a replica, with headroom
    chance: Floats  # the share of it that is chance bunching of a few requests, and would not grow with their number
    rate_per_s: Floats
    peak_rate_per_s: Floats
    unmet: dict[int, float]  # by step, the attainment that no number of replicas exceeds, where that misses the SLO


class StepSizer:
    def __init__(
        self,
        question: PlanQuestion,
        curve: TrafficCurve,
        layout: FleetLayout,
        edges_s: Floats,
        before_trial: Callable[[], None] | None,
    ) -> None:
        self._before_trial = before_trial
        self._question, self._curve, self._layout, self._edges_s = question, curve, layout, edges_s
        self._window_s = min(question.window_s, float(np.diff(edges_s).max()))
        trace = curve.trace
        work = curve.of_trace(trace, layout.candidate.busy_s(trace)) if trace else bucket_work(curve, layout)
        self._peaks = peaks(curve, work, edges_s, self._window_s)
        self._requests, self._work = self._by_step(curve.requests), self._by_step(work)
        self._unmet: dict[int, float] = {}
        self._spent = 0

    def needs(self) -> Needs:
        load = self._peaks.load
        top = int(np.argmax(load))
        found = {top: self._simulated(top, size_of(self._layout))}  # replicas for each unit of load
        traits = self._traits(load * found[top])
        while True:
            apart = _distances(traits, list(found))
            nearest = apart.min(axis=1)
            weights = np.exp((nearest[:, None] - apart) / _BLEND)
            likely = load * np.exp(weights @ np.log(list(found.values())) / weights.sum(axis=1))
            least, most = (np.ceil(likely * np.exp(end * nearest)).clip(1) for end in (-1, 1))
            open_ = np.flatnonzero((most > least) & (nearest > _NEAR))
            if not len(open_) or len(found) >= _MOST_SIMULATED or self._spent >= _BUDGET_REQUESTS:
                break
            # The next is the one that narrows the others' counts the most.
            tried = open_[:: math.ceil(len(open_) / 200)].tolist()
            gains = likely[open_] @ (nearest[open_, None] - _distances(traits, tried)[open_]).clip(0)
            step = tried[int(np.argmax(gains))]
            # A pool that was rounded up has room which the next size may lack.
            found[step] = max(self._simulated(step, likely[step]), found[top] * bool(self._layout.prefill))
        peak_per_s = load * self._requests / np.maximum(self._work, 1e-12)
        size = likely * np.exp(nearest)
        # The search has seen one replica fewer fail at the peak. A near miss of that here was luck.
        if 1 < (short := (size_of(self._layout) - 0.999) / size.max()) < _LUCK:
            size *= short
        self._check_long_prompts(top)
        rate_per_s = self._requests / np.diff(self._edges_s)
        surplus = np.minimum(peak_per_s - rate_per_s, _CHANCE * np.sqrt(2 * peak_per_s / self._window_s)).clip(0)
        chance = surplus / np.maximum(peak_per_s, 1e-12) * bool(self._curve.trace or self._curve.counted)
        return Needs(size, chance, rate_per_s, peak_per_s, self._unmet)

    def _check_long_prompts(self, top: int) -> None:
        """However light its load, a step misses the SLO if its requests are too long for one replica."""
        curve = self._curve
        enough = self._requests >= (100 if curve.trace else 1)
        prompts = enough * self._by_step(curve.requests * curve.input_tokens) / np.maximum(self._requests, 1)
        if prompts[step := int(np.argmax(prompts))] > 1.2 * prompts[top]:
            rows = curve.between(self._edges_s[step], self._edges_s[step + 1])
            self._when_idle(step, draw(rows) if curve.trace else steady(rows))

    def fewest_for(self, step: int, least: int, most: int) -> int:
        """By the test that the search puts a fleet to, at the step's own load."""
        bench = self._bench(self._window(step, 0.0))
        return fewest(lambda count: bench.holds_in_window(resized(self._layout, count)), least, most, least) or most

    def _simulated(self, step: int, guess: float) -> float:
        """The replicas that a step needs, in fractions and with headroom, for each unit of its load."""
        layout, slo, load = self._layout, self._question.slo, max(float(self._peaks.load[step]), 1e-12)
        # Of a large fleet, a part that gets its share of the traffic tells as much.
        requests = load * self._window_s * self._requests[step] / max(self._work[step], 1e-12)
        thinned = 1.0 if layout.prefill else min(max(16 * _TRIAL_REQUESTS / max(requests, 1), 16 / guess), 1.0)
        traffic, count = self._window(step, self._question.terms.headroom, thinned), math.ceil(guess * thinned)
        trial = min(len(traffic), max(_TRIAL_REQUESTS, len(traffic) // count))
        self._spent += trial * (_PREFIX_COST if traffic.prefixes else 1) * (1 if traffic.steady else 2)

        best = self._when_idle(step, traffic)
        hourly = self._requests[step] * 3600 / np.diff(self._edges_s)[step]
        bench = self._bench(traffic, _aim(slo.attainment, best, min(hourly, trial)))
        if traffic.steady:
            cliff = bench.cliff(resized(layout, count), layout.cautious, near=count / (guess * thinned))
            need = count / cliff if cliff else size_of(layout) * thinned
        else:  # playing a burst slower is not the same as sharing it among more replicas
            enough = fewest(lambda n: bench.holds_in_window(resized(layout, n)), count, 4 * size_of(layout) + 4)
            need = enough or size_of(layout) * thinned
            if enough and enough < 16:
                cliff = bench.cliff(resized(layout, enough), layout.cautious, near=1 + 0.5 / enough)
                need = max(enough / max(cliff, 1.0), enough - 1, min(0.25, _SLACK * load * layout.cautious))
        return float(need / thinned / load * (1 - 1e-9))

    def _when_idle(self, step: int, traffic: Traffic) -> float:
        """The attainment with no load. First tokens come from the prefill pool, if there is one."""
        bench, prefill = self._bench(traffic), self._layout.prefill
        served = bench.alone(self._layout)
        if prefill:
            ttft_s, ran = bench.alone(prefill).ttft_s, np.isfinite(served.total_s)
            served = replace(served, ttft_s=ttft_s, total_s=served.total_s - np.where(ran, served.ttft_s, 0) + ttft_s)
        if (best := float(bench.slo.accepted(served).mean())) < bench.slo.attainment:
            self._unmet[step] = best
        return best

    def _window(self, step: int, headroom: float, thinned: float = 1.0) -> Traffic:
        """Nothing of the steps beside it, which have replicas of their own."""
        curve = self._curve.between(self._edges_s[step], self._edges_s[step + 1]).scaled(thinned)
        return window_traffic(curve, float(self._peaks.start_s[step]), self._window_s, headroom, seed=step)

    def _bench(self, traffic: Traffic, attainment: float | None = None) -> TrafficBench:
        question = self._question
        slo = replace(question.slo, attainment=attainment or question.slo.attainment)
        work = self._layout.candidate.busy_s(traffic)
        return TrafficBench(traffic, slo, work, self._window_s, question.transfer_gbit_s, self._before_trial)

    def _by_step(self, amounts: Floats) -> Floats:
        return np.diff(self._curve.summed(amounts).at(self._edges_s))

    def _traits(self, replicas: Floats) -> Floats:
        """A row for each step, so scaled that a difference is one that it may make to a replica's capacity."""
        curve = self._curve
        sums = [(_OF_LENGTHS, curve.requests * side) for side in (curve.input_tokens, curve.output_tokens)]
        if trace := curve.trace:  # a few long prompts decide TTFT, and a cached prefix is no work
            prompts = trace.input_tokens.astype(np.float64)
            sums.append((_OF_LENGTHS / 4, curve.of_trace(trace, prompts**2)))
            if trace.prefixes:
                sums.append((_OF_REUSE, curve.of_trace(trace, 1 - trace.reusable_tokens() / prompts)))
        # Chance sets a step with few requests apart, so it leans on the whole curve's means.
        means = [
            (self._by_step(each) + 50 * each.sum() / curve.requests.sum()) / (self._requests + 50) for _, each in sums
        ]
        return np.column_stack(
            [
                _OF_REPLICAS / np.sqrt(np.ceil(replicas).clip(1)),
                _OF_BURST * np.log(np.maximum(self._peaks.burst, EVEN)),
                *(weight * np.log(np.maximum(mean, 1e-3)) for (weight, _), mean in zip(sums, means, strict=True)),
            ]
        )


def _distances(traits: Floats, steps: list[int]) -> Floats:
    distances: Floats = np.linalg.norm(traits[:, None] - traits[steps], axis=2)
    return distances


def _aim(attainment: float, best: float, requests: float) -> float:
    """The attainment to size for, so that chance does not take so many requests below the SLO's.

    `best` is that of an idle replica. Misses come in runs, which about doubles their variance.
    """
    if best < attainment:
        return max(best - (1 - attainment) / 2, 0.01)
    reach = _CHANCE * math.sqrt(2 / max(requests, 1)) / 2
    misses = (math.sqrt(reach**2 + 1 - attainment) - reach) ** 2
    return min(1 - misses, best - (best - attainment) / 4)
