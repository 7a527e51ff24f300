"""A closed loop as a benchmark runs it: clients start together, and each sends again when it has its response."""

import numpy as np
from msgspec import Struct

from wattline.serving.sim.replica import Replica
from wattline.serving.sim.simulate import Fleet, Floats, Pool, simulate
from wattline.workload.traffic import Traffic

ROUNDS = 10  # requests of each client, where no count is stated
_DRIFTING = 0.98
_MOST_SIMULATED = 20_000  # requests: by then the means have settled


class LoopResult(Struct, frozen=True, eq=False):
    ttft_ms: Floats  # of each request
    tpot_ms: Floats
    tokens_per_s: float  # generated, by the replica
    power_w: float  # a GPU


def loop_traffic(
    clients: int, input_tokens: int, output_tokens: int, requests: int | None, shortest: float | None = None
) -> Traffic:
    """`requests` in all. Each length is drawn evenly from `shortest` times the stated one up to all of it.

    By default a stated number of requests are all alike. Without one, how the loop is run is unknown, and lengths
    differ just enough for the clients to drift apart: between staying in step, and being spread evenly.
    """
    shortest = shortest or (1.0 if requests else _DRIFTING)
    count = min(requests or ROUNDS * clients, max(_MOST_SIMULATED, clients))
    shares = np.random.default_rng(0).uniform(shortest, 1.0, (2, count))
    inputs, outputs = np.ceil(shares * [[input_tokens], [output_tokens]]).astype(np.int64)
    return Traffic(np.zeros(count), inputs, outputs, concurrency=clients)


def run_benchmark(replica: Replica, traffic: Traffic, settled: bool = False, slowdown: float = 1.0) -> LoopResult:
    """On one replica, which must hold each request. The clients of a closed loop start together, unless `settled`."""
    served = simulate(Fleet(Pool(replica)), traffic, slowdown=slowdown, settled=settled)
    several = traffic.output_tokens > 1
    next_s = replica.decode_s(traffic.concurrency or 1, float(traffic.input_tokens.mean()))
    return LoopResult(
        ttft_ms=1e3 * served.ttft_s,
        tpot_ms=1e3 * (served.tpot_s[several] if several.any() else np.array([next_s])),
        tokens_per_s=float(traffic.output_tokens.sum()) / served.duration_s,
        power_w=served.joules / served.duration_s / replica.gpus,
    )
