"""The step played again with some of its work changed, which turns a saving of kernel time into one of step time.

The host issues work in order, and the GPU takes it from one queue. A synchronization holds the host until the
queue is empty. So a faster kernel saves nothing while the GPU waits, and a faster host nothing while work queues.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from wattline.audit.host import HostTime, Stall
from wattline.audit.profile import COMMUNICATION, Profile
from wattline.audit.spans import Flags, Floats, Ints, Union, exclusive, pick
from wattline.audit.steps import TraceSteps
from wattline.audit.trace import UNKEPT_STRIDE

_QUEUED_GAP_US = 1.0  # between two kernels that are both in the queue
_REACH_US = 8.0  # from the end of a launch call until an idle GPU starts the kernel, at most
_LEAST_HOST_SCALE = 0.1
FASTEST_HOST = 0.4  # of its traced time, what a host is taken to need at least where nothing measures it
_TIMING_ERROR = 0.02
_LEAST_TIMED_SHARE = 0.7  # of its own kernels' time in the trace, under which a step's timing is of something else


class StalledNodes(NamedTuple):
    nodes: Ints
    time_us: Floats  # before each
    slowed: float  # the share of the profiler's slowdown that this time has


class StepReplay:
    """Arrays have one value a node: a launch, a wait of the host or the end of a step, in the host's order."""

    def __init__(
        self, profile: Profile, steps: TraceSteps, host: HostTime, held: Union, timed_us: float | None = None
    ) -> None:
        """`held` is when the GPU idled with work in its queue, and `timed_us` a step's time without the profiler."""
        self.steps, self.host = steps, host
        members = np.flatnonzero(steps.inside)
        issued, work, latency, own_share = _launches(profile, members, held & steps.window)
        syncs, synced, returns = _drains(profile, steps, host, float(issued.max()))
        ends = steps.edges[1:][steps.kept]
        # An unmarked trace ends with its last launch, whatever the host did while the GPU finished.
        first, last = steps.edges[0], ends[-1] if steps.marked else max(issued.max(), steps.edges[0])
        moment = np.concatenate([issued, synced, ends])
        order = np.argsort(np.minimum(moment, ends[-1]), kind="stable")
        moment = np.clip(np.append(first, moment[order]), first, last)

        def column(of_launches: Floats | Ints | int, of_syncs: Floats | Ints | int, of_ends: int) -> Floats:
            parts = zip((of_launches, of_syncs, of_ends), (len(members), len(syncs), len(ends)), strict=True)
            values: Floats = np.concatenate([np.broadcast_to(part, size) for part, size in parts])[order]
            return values

        self.activity: Ints = column(members, -1, -1).astype(np.intp)
        self.sync_call: Ints = column(-1, syncs, -1).astype(np.intp)  # -1 also for a wait that the trace lacks
        self._drains: Flags = column(0, 1, 0) > 0
        self._step_end: Flags = column(0, 0, 1) > 0
        self._computes: Flags = (self.activity >= 0) & (pick(profile.lane, self.activity) < COMMUNICATION)
        self.work_us, self._latency_us = column(work, returns, 0), column(latency, 0, 0)
        self.own_share = column(own_share, 0, 0)  # of a kernel's time, what no other activity overlaps
        self._split_host_time(profile, moment)
        self._calibrate(profile, timed_us)

    def _split_host_time(self, profile: Profile, moment: Floats) -> None:
        """The host's time before each node, without its waits for the GPU: stalls of each kind, and the rest."""
        on_host = self.steps.on_host
        self.dispatch_us: Floats = np.diff((on_host - self.host.waits).before(moment))
        trace = profile.trace
        events = [(np.sort(trace.ops.start), 1), (np.sort(trace.frames.start), 1), (trace.unkept, UNKEPT_STRIDE)]

        def events_in(spans: Union) -> int:
            return sum(
                n * int(np.sum(one.searchsorted(spans.end) - one.searchsorted(spans.start))) for one, n in events
            )

        found = {}
        for stall, spans in self.host.stalls.items():
            time_us = np.diff((spans & on_host).before(moment))
            self.dispatch_us = np.maximum(self.dispatch_us - time_us, 0.0)
            if len(nodes := np.flatnonzero(time_us > 1e-6)):
                found[stall] = nodes, time_us[nodes], events_in(spans & on_host)
        # The profiler's cost goes by events, so a stall has as much of it as it has events a microsecond.
        outside = max(events_in(on_host) - sum(count for *_, count in found.values()), 1)
        density = outside / max(float(self.dispatch_us.sum()), 1e-9)
        self.stalls: dict[Stall, StalledNodes] = {
            stall: StalledNodes(nodes, time_us, 1.0 if stall == "profiler" else min(count / time_us.sum() / density, 1))
            for stall, (nodes, time_us, count) in found.items()
        }

    def _calibrate(self, profile: Profile, timed_us: float | None) -> None:
        """Takes out the profiler's slowdown of the host, where the step was also timed without it."""
        steps, live = self.steps, profile.trace.unprofiled
        if timed_us is None and steps.marked and live and 0 < min(live.issue_us, live.step_us) < 1e12:
            timed_us = live.step_us
        else:
            live = None
        kernels_us = float((self.own_share * profile.gpu.duration[self.activity])[self._computes].sum()) / steps.count
        self.mistimed = timed_us is not None and timed_us < _LEAST_TIMED_SHARE * kernels_us
        self.calibrated = timed_us is not None and not self.mistimed
        self.host_scale, self.step_us = 1.0, steps.time_us
        if timed_us is not None and self.calibrated:
            self.host_scale = self._host_scale(timed_us, live.issue_us if live else None)
            self.step_us = timed_us

    def _host_scale(self, step_us: float, issue_us: float | None) -> float:
        """By the time to issue a step, unless so slow a host could not have finished the step in its own time.

        A step that the GPU bounds says only that the host keeps up, so the host is put in the middle of what is left.
        """
        gpu_us = self.time_us(_LEAST_HOST_SCALE)
        most = _fit(self.time_us, max(step_us, gpu_us) * (1 + _TIMING_ERROR))
        if issue_us is not None and (scale := _fit(self._issue_us, issue_us)) <= most:
            return scale
        if step_us > gpu_us * (1 + _TIMING_ERROR):
            return _fit(self.time_us, step_us)
        return (min(FASTEST_HOST, most) + most) / 2

    @property
    def host_share(self) -> float:
        """Of a step, what would go if the host took no time."""
        instant_us = self.time_us(0.0, stall_cuts=dict.fromkeys(self.stalls, 1.0))
        return 1 - instant_us / max(self.time_us(self.host_scale), 1e-9)

    def busy_us(self, work_cut: Floats | float = 0.0) -> float:
        """The GPU's computing in a step, without communication and copies."""
        return float(np.maximum(self.work_us - work_cut, 0.0).sum(where=self._computes)) / self.steps.count

    def time_us(self, host_scale: float, work_cut: Floats | float = 0.0, host_cut: Floats | float = 0.0,
                stall_cuts: Mapping[Stall, float] | None = None, unsynced: Flags | None = None,
                pace: float = 1.0) -> float:  # fmt: skip
        """A step's time with microseconds cut from each node's work, and shares from the host's time before it.

        `host_scale` is on what the profiler slows, and `pace` on all of the host's time.
        """
        host = pace * self._host(host_scale, host_cut, stall_cuts or {})
        work = np.maximum(self.work_us - work_cut, 0.0)
        syncs = self._drains
        if unsynced is not None:
            syncs, work = syncs & ~unsynced, np.where(unsynced, 0.0, work)
        latency = self._latency_us
        if self.steps.loops:  # so that its last segment runs into its first
            if not syncs.any():
                return float(max(host.sum(), work.sum())) / self.steps.count
            shift = -1 - int(np.flatnonzero(syncs)[-1])
            host, work, latency, syncs = (np.roll(part, shift) for part in (host, work, latency, syncs))
        return float(_segments(host, work, latency, syncs)[0].sum()) / self.steps.count

    def _host(self, scale: float, cut: Floats | float, stall_cuts: Mapping[Stall, float]) -> Floats:
        host = self.dispatch_us * (scale * (1 - cut))
        for stall, (nodes, time_us, slowed) in self.stalls.items():
            host[nodes] += time_us * (1 - slowed * (1 - scale)) * (1 - stall_cuts.get(stall, 0.0))
        return host

    def _issue_us(self, host_scale: float) -> float:
        """How long the host takes to issue a step to an idle GPU."""
        breaks = self._drains | self._step_end
        drained, issued = _segments(self._host(host_scale, 0.0, {}), self.work_us, self._latency_us, breaks)
        return float(np.where(self._step_end[breaks], issued, drained).sum()) / self.steps.count


def _fit(time_us: Callable[[float], float], wanted_us: float) -> float:
    """The largest factor on the host's time at which something takes no longer than it did without the profiler."""
    low, high = _LEAST_HOST_SCALE, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if time_us(middle) > wanted_us else (middle, high)
    return high


def _segments(host: Floats, work: Floats, latency: Floats, ends: Flags) -> tuple[Floats, Floats]:
    """For each run of nodes up to one of `ends`, from an empty queue: the time to drain it, and to issue it."""
    first = np.append(0, np.flatnonzero(ends[:-1]) + 1)
    last = np.append(first[1:], len(host)) - 1
    issued, done = np.cumsum(host), np.cumsum(work)
    began = (issued - host)[first]
    # The GPU ends when the node that it last had to wait for, and all the work from there on, is done.
    return np.maximum.reduceat(issued + latency - done + work, first) + done[last] - began, issued[last] - began


def _launches(profile: Profile, members: Ints, held: Union) -> tuple[Floats, Floats, Floats, Floats]:
    """When each activity was issued, its time in the queue's terms, its delay on an idle GPU, and its own share."""
    start, end, launch = profile.gpu.start[members], profile.end[members], profile.launch[members]
    launched = launch >= 0
    issued = np.full(len(members), -np.inf) if launched.any() else start.copy()
    issued[launched] = np.minimum(profile.trace.calls.end[launch[launched]], start[launched])
    idle_from = np.minimum(np.append(profile.gpu.start[0], np.maximum.accumulate(profile.end))[members], start)
    gap = start - idle_from
    starved = (issued + _REACH_US > idle_from) | (gap > _REACH_US + held.within(idle_from, start))
    gap = np.where(starved, np.maximum(np.minimum(gap, _QUEUED_GAP_US), held.within(idle_from, start)), gap)
    latency = np.where(starved, np.clip(start - gap - issued, 0.0, start - gap - np.minimum(idle_from, start - gap)), 0)
    own = exclusive(start, end, profile.lane[members])
    issued = np.where(launched, issued, np.maximum.accumulate(issued))  # with whatever ran before it
    return issued, own + gap, latency, own / np.maximum(end - start, 1e-9)


def _drains(profile: Profile, steps: TraceSteps, host: HostTime, last_launch: float) -> tuple[Ints, Floats, Floats]:
    """The steps' calls that emptied the queue, their ends, and how late those came."""
    calls = profile.trace.calls
    start = calls.start[host.sync_call]
    ours = host.drains & (steps.on_host.holds(start) | steps.on_host.holds(host.sync_end))
    ours &= host.sync_end >= steps.bounds[0]  # before that, the GPU had work from before the trace
    if not steps.marked:  # the wait that ends such a trace is the profiler's
        ours &= ~((start >= last_launch) & profile.named("DeviceSynchronize", calls.name[host.sync_call]))
    awaited = host.awaited[steps.on_host.holds(host.awaited)]
    return (
        np.append(host.sync_call[ours], np.full(len(awaited), -1)),
        np.append(host.sync_end[ours], awaited),
        np.append(host.return_us[ours], np.zeros(len(awaited))),
    )
