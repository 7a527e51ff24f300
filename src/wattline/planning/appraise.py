"""What a fleet does with the traffic, with intervals from simulating it with faster and slower steps."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import asdict, replace

from wattline.core.estimate import Basis, Estimate
from wattline.planning.candidates import ReplicaCandidate
from wattline.planning.layout import FleetLayout
from wattline.planning.plan_record import (
    FleetOption,
    FleetShape,
    FrontierPoint,
    GpuMemory,
    LoadCliff,
    LoadPoint,
    Percentiles,
)
from wattline.planning.question import PrefillPool
from wattline.planning.schedule.averages import accepted_token_share, mean_power_w
from wattline.planning.trial_size import most_load
from wattline.planning.trials import FleetTrial, TrafficBench
from wattline.serving.cost.cooling import most_power_w
from wattline.serving.memory import GIB, divide_memory
from wattline.serving.prices import HOURS_A_MONTH
from wattline.serving.sim.simulate import Floats, Served
from wattline.workload.model import Model


def slowdowns(layout: FleetLayout) -> tuple[float, float, float]:
    return 1.0, 1 / layout.slow_end, layout.slow_end


def spanning(values: Sequence[float], basis: Basis) -> Estimate:
    """The first value, within the range of all."""
    return Estimate(float(values[0]), float(min(values)), float(max(values)), basis)


def shape_of(layout: FleetLayout, spares: int) -> FleetShape:
    return FleetShape(
        gpu=layout.candidate.gpu.name,
        gpus=layout.gpus(spares),
        replicas=layout.replicas,
        spares=spares,
        setup=layout.candidate.config,
        prefill=PrefillPool(layout.prefill.replicas, layout.prefill.candidate.config) if layout.prefill else None,
        routing=layout.routing,
    )


def outline(model: Model, bench: TrafficBench, layout: FleetLayout, spares: int) -> FleetOption:
    """From the one trial that confirmed the fleet, at the cautious end. It has no latencies and no figures a token."""
    unknown = "ttft_ms", "tpot_ms", "itl_ms", "total_ms", "tokens_per_s_per_gpu", "tokens_per_s_per_user"
    per_token = "usd_per_million_accepted_tokens", "joules_per_accepted_token"
    return replace(appraise(model, bench, layout, spares, (layout.cautious,) * 3), **dict.fromkeys(unknown + per_token))


def appraise(
    model: Model, bench: TrafficBench, layout: FleetLayout, spares: int, at: Sequence[float] = ()
) -> FleetOption:
    candidate, trust = layout.candidate, layout.candidate.trust
    trials = [bench.whole(layout, slowdown) for slowdown in at or slowdowns(layout)]
    usual, basis = trials[0], trust.basis
    spare_w = spares * sum(pool.candidate.idle_w for pool in layout.pools)
    most_w = layout.total(lambda each: each.config.gpus * most_power_w(each.card, each.config.power_limit_w))
    curve = bench.traffic.curve  # the trials are then of its peaks alone, and the fleet is paid for in the lulls too
    mean_w = mean_power_w(bench, layout, curve) if curve else _power_w(usual)
    # Less power goes with faster steps and more with slower ones, so that energy's interval holds both errors.
    watts = [min(mean_w * math.exp(end * trust.power_spread), most_w) + spare_w for end in (0, -1, 1)]
    usd_per_hour = [candidate.gpu.price.usd(layout.gpus(spares), 3600, 3600 * w) for w in watts]
    tokens_per_s = [
        curve.output_tokens_per_s * accepted_token_share(trial) if curve else _accepted_tokens_per_s(trial)
        for trial in trials
    ]

    def per_token(per_s: Sequence[float], unit: float) -> Estimate | None:
        if not all(tokens_per_s):
            return None
        return spanning([unit * each / tokens for each, tokens in zip(per_s, tokens_per_s, strict=True)], basis)

    def percentiles(pick: Callable[[Served], Floats | None], spread: float = 0.0) -> Percentiles | None:
        ran = [each[np.isfinite(each)] for trial in trials if (each := pick(trial.served)) is not None]
        if not (ran and all(map(len, ran))):  # a router may refuse some
            return None
        found = np.array([np.percentile(1e3 * each, [50, 95, 99]) for each in ran])
        found = np.vstack([found, found[0] * math.exp(-spread), found[0] * math.exp(spread)])
        return Percentiles(*(spanning(column, basis) for column in found.T))

    traffic, max_length = bench.traffic, min(pool.candidate.replica.max_length for pool in layout.pools)
    tpots_s = [np.median(each) for trial in trials if len(each := _streamed_tpots_s(trial.served))]
    return FleetOption(
        **asdict(shape_of(layout, spares)),
        attainment=spanning([trial.attainment for trial in trials], basis),
        window_attainment=spanning([trial.window_attainment for trial in trials], basis),
        ttft_ms=percentiles(lambda served: served.ttft_s, trust.ttft_spread * bool(traffic.concurrency)),
        tpot_ms=percentiles(lambda served: served.tpot_s, trust.tpot_spread * bool(traffic.concurrency)),
        total_ms=percentiles(lambda served: served.total_s),
        usd_per_hour=spanning(usd_per_hour, basis),
        usd_per_million_accepted_tokens=per_token(usd_per_hour, 1e6 / 3600),
        joules_per_accepted_token=per_token(watts, 1.0),
        power_w=spanning(watts, basis),
        power_limit_w=layout.total(lambda each: each.limit_w, spares),
        reused_prompt_share=usual.served.tally.reused_tokens / float(usual.traffic.input_tokens.sum()),
        preemptions=round(usual.scale * usual.served.tally.preemptions),
        refused=int(np.sum(traffic.input_tokens + traffic.output_tokens > max_length)),
        price=candidate.gpu.price,
        trust=trust,
        itl_ms=percentiles(lambda served: served.itl_s),
        usd_per_month=spanning(usd_per_hour, basis).scaled(HOURS_A_MONTH),
        tokens_per_s_per_gpu=spanning(tokens_per_s, basis).scaled(1 / layout.gpus(spares)),
        tokens_per_s_per_user=spanning([1 / float(each) for each in tpots_s], basis) if tpots_s else None,
        memory=_memory(model, candidate),
    )


def _streamed_tpots_s(served: Served) -> Floats:
    return np.extract(np.isfinite(served.tpot_s) & (served.tpot_s > 0), served.tpot_s)


def _memory(model: Model, candidate: ReplicaCandidate) -> GpuMemory:
    budget, total = divide_memory(model, candidate.card, candidate.config), candidate.card.memory_bytes
    parts = budget.weights_bytes, budget.cache_bytes, budget.activation_bytes, budget.graph_bytes, budget.runtime_bytes
    weights, cache, activations, graphs, runtime, free = (each / GIB for each in (*parts, total - sum(parts)))
    tokens = int(candidate.replica.limits.pool.capacity_tokens)
    return GpuMemory(total / GIB, weights, cache, activations, graphs, runtime, free, tokens)


def _seconds(trial: FleetTrial) -> float:
    """The time in which requests arrive, since more would follow; or, for a burst, the time to serve it."""
    arriving_s, serving_s = trial.traffic.duration_s, trial.served.duration_s
    return max(arriving_s if arriving_s >= serving_s / 2 else serving_s, 1e-9)


def _power_w(trial: FleetTrial) -> float:
    """With the work on the last responses counted within that time, as their tokens are."""
    served = trial.served
    idle_w = (served.joules - served.tally.joules) / max(served.duration_s, 1e-9)
    return trial.scale * (idle_w + served.tally.joules / _seconds(trial))


def _accepted_tokens_per_s(trial: FleetTrial) -> float:
    return trial.scale * float(trial.traffic.output_tokens[trial.accepted].sum()) / _seconds(trial)


def find_cliff(bench: TrafficBench, layout: FleetLayout) -> LoadCliff | None:
    """None for requests that all arrive at once, which have no rate to raise, or if no load breaks the SLO."""
    rate_per_s, clients = bench.busiest.rate_per_s, bench.traffic.concurrency
    if not (rate_per_s or clients):
        return None
    spread = layout.slow_end
    slow = max(bench.cliff(layout, spread), float(layout.cautious >= spread))  # at least what it was sized to hold
    if (usual := max(bench.cliff(layout, near=max(slow * spread, 1.0)), slow, 1.0)) >= most_load(bench.traffic, layout):
        return None
    fast = bench.cliff(layout, 1 / spread, near=usual * spread)
    load = spanning([usual, slow, fast], layout.candidate.trust.basis)
    return LoadCliff(load, load.scaled(rate_per_s) if rate_per_s else None, load.scaled(clients) if clients else None)


def load_curve(bench: TrafficBench, layout: FleetLayout, cliff: LoadCliff) -> tuple[LoadPoint, ...]:
    """Simulated around the cliff. The interval is the same curve, moved to each end of the cliff's own."""
    edge = cliff.load
    least = max(edge.low, edge.value / 10)  # with no margin, the slow end may meet the SLO at no load
    own = [least / 2, *(share * edge.value for share in (0.85, 1.0, 1.1, 1.25)), 1.3 * edge.high]
    found = [bench.window(layout, 1.0, load).window_attainment for load in own]
    moves = [end / edge.value for end in (edge.value, edge.high, least)]
    return tuple(
        LoadPoint(load, spanning([float(np.interp(load / move, own, found)) for move in moves], edge.basis))
        for load in sorted({load * move for load in own[1:-1] for move in moves} | {own[0], own[-1]})
    )


def frontier(bench: TrafficBench, sized: FleetLayout, best: FleetLayout, spares: int) -> tuple[FrontierPoint, ...]:
    """A layout that was sized, and the same with fewer and more replicas."""
    points = []
    for replicas in sorted({math.ceil(share * sized.replicas) for share in (0.5, 0.75, 1, 1.5, 2, 3)}):
        layout = replace(sized, replicas=replicas)
        if sized.prefill:
            layout = layout.with_prefills(math.ceil(sized.prefill.replicas * replicas / sized.replicas))
        if layout != sized and _rent(layout) > 4 * _rent(best):
            continue
        trial = bench.window(layout) if layout == sized else bench.sketch(layout)
        chosen = trial.windows[0] & np.isfinite(trial.served.total_s)
        if chosen.any():
            ttft_ms, tpot_ms = (
                1e3 * float(np.quantile(times[chosen], bench.slo.attainment))
                for times in (trial.served.ttft_s, trial.served.tpot_s)
            )
            gpu, shape = layout.candidate.gpu, shape_of(layout, spares)
            label = f"{gpu.name}, {'disaggregated, ' * bool(layout.prefill)}{layout.candidate.config.describe()}"
            usd_per_hour = gpu.price.usd(shape.gpus, 3600, 3600 * trial.power_w)
            meets = replicas >= sized.replicas or bench.holds_in_window(layout)
            points.append(
                FrontierPoint(label, shape.gpus, usd_per_hour, ttft_ms, tpot_ms, meets, layout == best, shape)
            )
    return tuple(points)


def _rent(layout: FleetLayout) -> float:
    return layout.total(lambda candidate: candidate.usd_per_hour)
