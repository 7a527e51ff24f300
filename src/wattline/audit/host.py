"""What the host does when it is not launching kernels: it waits for the GPU, or is stalled by something else."""

import re
from typing import Literal

import numpy as np

from wattline.audit.marks import Marks
from wattline.audit.profile import COMMUNICATION, Profile
from wattline.audit.spans import Flags, Floats, Ints, Union
from wattline.audit.trace import Calls, Ops

Stall = Literal["compilation", "input", "allocation", "profiler", "communication", "host_work"]

_CLOCK_SKEW_US, _LONGEST_RETURN_US = 3.0, 20.0
_BLOCKED_LAUNCH_US = 100.0  # a launch that takes longer while the GPU is busy is waiting for room in the queue
_LONGEST_DISPATCH_US = 2000.0  # a host that takes longer between two launches is doing work of its own
_LEAST_SCHEDULING_US = 200.0  # the same, between two steps of an engine
_LATE_SHARE = 0.25  # of a pause, how long after a collective the host may resume and still have waited for it
_LEAST_BATCH_BYTES = 256  # a smaller copy to the GPU is a constant
_COMPILING = re.compile(
    r"\(dynamo_timed\)$|^_compile\b.*compile_inner|^entire_(frame|backward)_compile$|^(backend|inductor)_compile$|"
    r"^OutputGraph\.call_user_compiler|^create_aot_dispatcher_function|^compile_fx|CachingAutotuner\.bench"
)
_COMPILING_FRAME = (
    r"(convert_frame|triton.compiler.compiler|cpp_extension|jit.core)\.py\(\d+\): (_?compile|_jit_compile|build)$|"
    r"autotuner\.py\(\d+\): _bench$"
)
_LOADING_CALL = r"ModuleLoad|LibraryLoad|GraphInstantiate|(Function|Module) Loading|^JIT"
_ALLOCATING_CALL = r"(Malloc|MallocHost|HostAlloc|HostRegister|Free|FreeHost|Mem(Create|Map|Unmap|Release|SetAccess))$"
_PROFILING_CALL = r"^(Activity Buffer Request|Buffer Flush|Instrumentation|Resource)$"
_LOADER = "enumerate(DataLoader)"
# As Lightning, TorchRec, Megatron and people name the wait for a batch.
_LOADING = re.compile(
    r"(?i)dataloader_next|data[ _-]?load(ing|er)?\W*$|^\W*(get|next|load|fetch)[ _-]?(batch|data)\W*$"
)


class HostTime:
    """Over the whole trace. No moment is in two stalls, or in a stall and a wait."""

    def __init__(self, profile: Profile, marks: Marks | None) -> None:
        self._profile, calls = profile, profile.trace.calls
        self._launches = np.unique(profile.launch[profile.launch >= 0])
        self._ours: Flags = np.isin(calls.thread, calls.thread[self._launches])
        by_issue = np.argsort(profile.issued, kind="stable")
        self._issued = profile.issued[by_issue]
        self._reach = np.append(-np.inf, np.maximum.accumulate(profile.end[by_issue]))
        edges = marks.edges if marks else self._issued
        self.span = float(min(edges[0], self._issued[0])), float(max(edges[-1], self._reach[-1]))
        self._find_waits()
        self.stalls: dict[Stall, Union] = {}
        self._find_named_stalls()
        self._find_pauses(marks, by_issue)

    def _drained(self, moments: Floats) -> Floats:
        """When the GPU finished all that was issued before each moment."""
        return self._reach[np.searchsorted(self._issued, moments)]

    def _find_waits(self) -> None:
        profile, calls = self._profile, self._profile.trace.calls
        blocking = profile.named(r"Synchronize|Free$|Memcpy(?!.*Async)", calls.name)
        blocking[profile.launch[(profile.launch >= 0) & profile.pageable]] = True
        self.sync_call: Ints = np.flatnonzero(blocking & self._ours)
        start, end = calls.start[self.sync_call], calls.end[self.sync_call]
        drained = np.maximum(self._drained(end), start)
        self.drains: Flags = drained <= end + _CLOCK_SKEW_US  # where it waited for all the queued work
        # An event that had already passed says nothing of the work after it.
        self.drains &= (end - start > _LONGEST_RETURN_US) | ~profile.named("Event", calls.name[self.sync_call])
        # What a call does long after the GPU is idle, such as loading a library, is the host's own work.
        self.sync_end: Floats = np.minimum(end, drained + _LONGEST_RETURN_US)
        self.return_us: Floats = np.maximum(self.sync_end - drained, 0.0)
        self.syncing = Union.of(start, self.sync_end)
        copies = profile.named("Memcpy", calls.name[self.sync_call])
        self.copying = Union.of(start[copies], self.sync_end[copies])

        slow = np.flatnonzero(self._ours & ~blocking & (calls.end - calls.start > _BLOCKED_LAUNCH_US))
        slow = slow[~profile.named(f"Graph|{_ALLOCATING_CALL}|{_LOADING_CALL}", calls.name[slow])]
        start, end = calls.start[slow], calls.end[slow]
        full = profile.busy.within(start, end) > 0.8 * (end - start)
        self.waits = self.syncing | Union.of(start[full], end[full])

    def _find_named_stalls(self) -> None:
        profile = self._profile
        ops, calls, frames = profile.trace.ops, profile.trace.calls, profile.trace.frames
        threads = np.unique(calls.thread[profile.launch[(profile.launch >= 0) & profile.is_kernel]])
        self.compilers = np.flatnonzero(profile.ops_named(_COMPILING.search) & np.isin(ops.thread, threads))
        loading = profile.ops_named(lambda name: name.startswith(_LOADER) or _LOADING.search(name[:200]))
        self.loaders = np.flatnonzero(loading & np.isin(ops.thread, threads))
        self._any_loading = _union(ops, loading)
        self.compiling = _union(ops, self.compilers) | _union(frames, profile.named(_COMPILING_FRAME, frames.name))
        # A kernel's first launch loads its code, which older profilers do not record apart.
        firsts = profile.launch[np.unique(profile.gpu.name, return_index=True)[1]]
        firsts = firsts[firsts >= 0]
        firsts = firsts[calls.end[firsts] - calls.start[firsts] > _LONGEST_DISPATCH_US]
        firsts = firsts[profile.named("(?<!Graph)Launch", calls.name[firsts])]
        self._add("profiler", _union(calls, profile.named(_PROFILING_CALL, calls.name)))
        loading_code = _union(calls, profile.named(_LOADING_CALL, calls.name)) | _union(calls, firsts)
        self._add("compilation", self.compiling | loading_code)
        self._add("input", _union(ops, self.loaders))
        self._add("allocation", _union(calls, self._ours & profile.named(_ALLOCATING_CALL, calls.name)))

    def _find_pauses(self, marks: Marks | None, by_issue: Ints) -> None:
        """Long times without a launch, which no name in the trace accounts for so far."""
        profile, calls = self._profile, self._profile.trace.calls
        self.awaited: Floats = np.zeros(0)  # the ends of waits that the trace does not record
        edges = marks.edges if marks else self._issued[[0, -1]]
        # Where the trace lacks a launch, it does not show that the host paused before it.
        unseen = np.flatnonzero(profile.launch[by_issue] < 0)
        unknown = Union.of(np.append(edges[0], self._issued)[unseen], self._issued[unseen])
        free = Union.of(edges[:1], edges[-1:]) - _union(calls, self._launches) - unknown - self.waits
        for stall in self.stalls.values():
            free -= stall
        self._infer_waits(free.where(free.lengths > _LONGEST_DISPATCH_US))
        free -= self.waits | self._optimizing()
        long = free.lengths > _LONGEST_DISPATCH_US / (profile.trace.kept_share or 1.0)
        if marks and marks.engine:
            between = np.searchsorted(edges, free.end, "right") > np.searchsorted(edges, free.start)
            long |= between & (free.lengths > _LEAST_SCHEDULING_US)
        pauses = free.where(long)
        # These run on threads of their own, and hold up a host that does nothing else meanwhile.
        self._add("input", pauses & self._any_loading)
        self._add("communication", pauses & _union(profile.trace.ops, profile.ops_named(_on_cpu_backend)))
        if not (self._any_loading.length or (marks and marks.engine)):
            following = by_issue[np.minimum(np.searchsorted(self._issued, pauses.end), len(by_issue) - 1)]
            batches = profile.to_gpu & (profile.gpu.size >= _LEAST_BATCH_BYTES)
            self._add("input", pauses.where(batches[following] & (profile.issued[following] >= pauses.end)))
        self._add("host_work", pauses)

    def _optimizing(self) -> Union:
        """An optimizer walks its parameters in Python, and then launches a few kernels. That is all launch overhead.

        It is not where the update runs on the CPU, or where a closure runs the model inside it.
        """
        profile = self._profile
        update = profile.under(lambda name: name.startswith("Optimizer.step#"))
        plain = np.setdiff1d(update[profile.is_kernel], np.append(update[profile.in_gemm], -1))
        clearing = profile.ops_named(lambda name: name.startswith("Optimizer.zero_grad#"))
        return _union(profile.trace.ops, plain) | _union(profile.trace.ops, clearing)

    def _infer_waits(self, pauses: Union) -> None:
        """A host that launches nothing through a collective, and resumes as the GPU finishes, has waited for it.

        It polled an event or met a full queue, in calls that the trace does not hold.
        """
        profile = self._profile
        collectives = profile.lane == COMMUNICATION
        communicating_us = Union.of(profile.gpu.start[collectives], profile.end[collectives]).within(*pauses)
        drained = self._drained(pauses.start)
        late_us = pauses.end - drained
        waited = (late_us > -_CLOCK_SKEW_US) & (late_us < _LATE_SHARE * pauses.lengths)
        waited &= communicating_us > _LATE_SHARE * pauses.lengths
        self.awaited = drained[waited]
        self.waits |= Union.of(pauses.start[waited], self.awaited)

    def _add(self, stall: Stall, spans: Union) -> None:
        for taken in (self.waits, *self.stalls.values()):
            spans -= taken
        self.stalls[stall] = spans | self.stalls[stall] if stall in self.stalls else spans


def _on_cpu_backend(name: str) -> bool:
    return name.startswith(("gloo:", "mpi:"))


def _union(spans: Ops | Calls, chosen: Flags | Ints) -> Union:
    return Union.of(spans.start[chosen], spans.end[chosen])
