"""What a fleet draws and yields over a whole curve, from its trials in the busiest windows."""

import numpy as np

from wattline.planning.layout import FleetLayout
from wattline.planning.schedule.capacity import bucket_work
from wattline.planning.trials import FleetTrial, TrafficBench
from wattline.serving.sim.simulate import Fleet, Pool, PreparedTraffic, simulate
from wattline.workload.traffic import Floats, TrafficCurve

_LOADS, _REQUESTS = (0.01, 0.05, 0.25, 1.0), 300


def gpu_power_w(bench: TrafficBench, layout: FleetLayout, loads: Floats) -> Floats:
    """Of one GPU, at each of these multiples of the load that it has in the busiest window.

    Power is far from proportional to load: one sequence already streams all the weights.
    """
    replica, trial = layout.candidate.replica, bench.window(layout)
    own = bench.busiest.share(1, sum(pool.replicas for pool in layout.pools))
    sample = PreparedTraffic(own.take(np.arange(min(len(own), _REQUESTS))))
    joules = np.array([load * simulate(Fleet(Pool(replica)), sample, pace=load).tally.joules for load in _LOADS])
    # That small sample gives only the shape. The window's own trial gives the level.
    busy_w = trial.scale * trial.served.tally.joules / max(trial.traffic.duration_s, 1.0) / layout.gpus()
    shares: Floats = np.interp(loads, [0, *_LOADS], [0, *joules / max(joules[-1], 1e-9)])
    return replica.idle_w + busy_w * shares


def accepted_token_share(trial: FleetTrial) -> float:
    return float(np.average(trial.accepted, weights=trial.traffic.output_tokens))


def relative_loads(curve: TrafficCurve, layout: FleetLayout, edges_s: Floats, window_s: float) -> Floats:
    """The mean load between the edges, as a share of the busiest window's."""
    work = curve.summed(bucket_work(curve, layout))
    return work.rate(edges_s[:-1], np.diff(edges_s)) / max(float(work.rate(work.busiest(window_s), window_s)), 1e-12)


def mean_power_w(bench: TrafficBench, layout: FleetLayout, curve: TrafficCurve) -> float:
    """Of a fleet that keeps its size."""
    loads = relative_loads(curve, layout, np.linspace(0, curve.duration_s, 1001), 300.0)
    return layout.gpus() * float(gpu_power_w(bench, layout, loads).mean())
