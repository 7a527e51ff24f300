"""The thresholds of an autoscaler that follows the load."""

import numpy as np
from msgspec.structs import replace

from wattline.core.quantities import format_duration
from wattline.planning.layout import FleetLayout
from wattline.planning.question import PlanQuestion
from wattline.planning.schedule.record import Autoscaling, ScheduleStep
from wattline.planning.trials import TrafficBench
from wattline.workload.traffic import Traffic, TrafficCurve
from wattline.workload.traffic_synthetic import synthetic_traffic

_LEAST_DELAY_S = 300.0  # Kubernetes' own window before it scales down
_MOST_RISE = 1.5  # within a start-up, that the thresholds leave room for


def thresholds(
    question: PlanQuestion,
    bench: TrafficBench,
    layout: FleetLayout,
    curve: TrafficCurve,
    steps: tuple[ScheduleStep, ...],
) -> tuple[Autoscaling, list[str]]:
    """Thresholds so far below a replica's capacity that the load does not pass it while another one starts."""
    terms, spares, window_s = question.terms, question.spares, question.window_s
    counts = [step.replicas for step in steps]
    least, most = min(counts), max(counts)
    peak = max(steps, key=lambda step: (step.replicas, step.peak_rate_per_s))
    scaled = [peak, *(step for step in steps if step.replicas > least)]
    capacities = [step.capacity_per_s / (step.replicas - spares) for step in scaled]
    came, times_s = curve.summed(curve.requests), np.arange(0, curve.duration_s - window_s, window_s / 5)
    now, soon = (came.rate(times_s + ahead_s, window_s) for ahead_s in (0, terms.startup_s))
    rises = np.append(soon / np.maximum(now, (least - spares) * min(capacities)), 1.0)
    room = (1 + terms.headroom) * float(np.clip(rises.max(), 1.0, _MOST_RISE))
    in_flight = _in_flight(question, bench.busiest, layout, capacities[0] / room)
    found = Autoscaling(least, most, min(capacities) / room, in_flight, max(terms.startup_s, _LEAST_DELAY_S))
    if rises.max() <= _MOST_RISE or least == most:
        return found, []
    steepest = curve.label(times_s[np.argmax(rises)] + terms.startup_s + window_s)
    return found, [
        f"the load rises {rises.max():.1f}× within a start-up of {format_duration(terms.startup_s)}, at {steepest}. "
        "An autoscaler that only reacts would be late, so start replicas by the clock"
    ]


def _in_flight(question: PlanQuestion, like: Traffic, layout: FleetLayout, rate_per_s: float) -> float:
    """The requests that a replica has in hand, if it gets this rate of such requests with no bursts."""
    arrival_s = synthetic_traffic(1, 1, rate_per_s=rate_per_s * layout.replicas, requests=len(like)).arrival_s
    even = replace(like, arrival_s=arrival_s, steady=True)
    bench = TrafficBench(even, question.slo, np.ones(len(even)), question.window_s, question.transfer_gbit_s)
    total_s = bench.window(layout).served.total_s
    return rate_per_s * float(total_s.mean(where=np.isfinite(total_s)))  # Little's law
