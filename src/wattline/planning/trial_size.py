"""How much of the traffic and of the fleet a trial simulates: enough to show a queue, and little enough to be quick."""

import math

import numpy as np
from msgspec.structs import replace

from wattline.planning.layout import FleetLayout
from wattline.serving.sim.simulate import Flags, Floats, PreparedTraffic, Slo
from wattline.workload.traffic import Traffic, busiest_span, cut_or_repeated, grow, some_users

# The requests of each kind of trial. Past so many, only some of the replicas are simulated, each with its full share.
SKETCH_REQUESTS, ALONE_REQUESTS, WINDOW_REQUESTS = 500, 2_000, 4_000
_STEADY_REQUESTS, _WHOLE_REQUESTS = 12_000, 40_000
_CLIFF_REQUESTS = 100_000
_FEWEST_IN_WINDOW = 200  # requests: a share such as 95% means little of fewer
_ROUTED_REPLICAS = 4  # at least, so that a router has a choice
_SETTLED_WAITS, _SETTLED_RESPONSES, _USUAL_TPOT_S = 50, 8, 0.04
LOAD_RANGE, _SCALED_LOAD = 1e9, 4.0


def sample_of(traffic: Traffic) -> Traffic:
    """Enough of its requests for sums over their lengths."""
    return traffic.take(np.arange(0, len(traffic), math.ceil(len(traffic) / WINDOW_REQUESTS)))


def busiest_window(traffic: Traffic, window_s: float, work: Floats) -> tuple[int, int]:
    """As `busiest_span`, with the window lengthened until it holds enough requests."""
    first, end = busiest_span(traffic, window_s, work + 1e-9)
    if end - first < min(_FEWEST_IN_WINDOW, len(traffic)):
        return busiest_window(traffic, 2 * window_s, work)
    return first, end


def whole_requests(traffic: Traffic) -> int:
    """Of a trial on all of the traffic. A curve's peaks have headroom, and its schedule tries them again."""
    if traffic.curve:
        return WINDOW_REQUESTS * (1 if traffic.steady else 2)
    return _STEADY_REQUESTS if traffic.steady else _WHOLE_REQUESTS


def settled_s(traffic: Traffic, slo: Slo) -> float:
    """When a steady rate has shown all that it will: after so many of the longest waits allowed, and of responses."""
    wait_s = min(slo.ttft_s or math.inf, slo.deadline_s or math.inf)
    response_s = max(slo.tpot_s or 0.0, _USUAL_TPOT_S) * float(traffic.output_tokens.mean())
    return max(_SETTLED_WAITS * wait_s, _SETTLED_RESPONSES * response_s)


def simulated_units(layout: FleetLayout, traffic: Traffic, most_requests: int) -> int:
    """So many of the layout's. Predictive routing needs them all, and so do routed clients."""
    share = most_requests / len(traffic)
    if layout.routing == "round-robin":
        return layout.part(share)
    if layout.routing == "predictive" or traffic.concurrency:
        return layout.units
    return layout.part(max(share, _ROUTED_REPLICAS / layout.pools[0].replicas))


def user_copies(traffic: Traffic, share: float, load: float) -> float:
    """How much of `load` comes from more users, where this share of the fleet is simulated.

    More users keep the window as long as it is. Playing it faster does the rest, which costs less to simulate.
    """
    if traffic.concurrency:
        return load
    affordable = WINDOW_REQUESTS / (len(traffic) * share)
    return 2.0 ** max(min(round(math.log2(load)), math.floor(math.log2(affordable))), 0)


def under_load(layout: FleetLayout, load: float) -> FleetLayout:
    """Far below their cliff, replicas each get too few requests to show a queue. Fewer stand in, for longer."""
    if load < _SCALED_LOAD or layout.prefill:
        return layout
    return replace(layout, replicas=math.ceil(2 * layout.replicas / load))


def most_load(traffic: Traffic, layout: FleetLayout) -> float:
    """How far a cliff is looked for. A closed loop needs more requests for more clients, which bounds that."""
    if not traffic.concurrency:
        return LOAD_RANGE
    simulated = max(min(len(traffic), WINDOW_REQUESTS), len(traffic) / layout.replicas)
    return max(_CLIFF_REQUESTS / simulated, 4.0)


class TrafficPart:
    """Some of the traffic, and the first and last arrival times of the busiest windows in it.

    Where a trial has requests enough, it ends after `settled_s`.
    """

    def __init__(self, traffic: Traffic, windows_s: list[tuple[float, float]], settled_s: float = math.inf) -> None:
        self.traffic, self.windows_s, self._settled_s = traffic, windows_s, settled_s
        self._loads: dict[tuple[int, int, float, bool], tuple[PreparedTraffic, list[Flags]]] = {}

    def load(self, some: int, replicas: int, copies: float, by_turns: bool) -> tuple[PreparedTraffic, list[Flags]]:
        """What `some` of the `replicas` get, from `copies` times the users."""
        key = (some, replicas, copies, by_turns) if some < replicas else (1, 1, copies, True)
        if key not in self._loads:
            traffic = self.traffic.share(some, replicas) if by_turns else some_users(self.traffic, some / replicas)
            if clients := self.traffic.concurrency:  # each sends as many requests as before
                own = math.ceil(max(round(clients * copies), 1) * some / replicas)
                traffic = replace(
                    cut_or_repeated(traffic, math.ceil(len(self.traffic) * own / clients)), concurrency=own
                )
            else:
                enough = max(int(np.searchsorted(traffic.arrival_s, self._settled_s)), WINDOW_REQUESTS)
                traffic = grow(traffic.part(0, enough) if enough < len(traffic) else traffic, copies)
            windows = [(start <= traffic.arrival_s) & (traffic.arrival_s <= end) for start, end in self.windows_s]
            if len(self._loads) > 8:
                self._loads.clear()
            self._loads[key] = PreparedTraffic(traffic), [window if window.any() else ~window for window in windows]
        return self._loads[key]
