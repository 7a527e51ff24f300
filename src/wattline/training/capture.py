"""Profiling a few steady steps of a running job.

It is also loaded by path into jobs whose Python has no Wattline, so it imports only PyTorch and the standard library.
"""

import atexit
import functools
import inspect
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

TIMED_STEPS, COLD_STEPS = 3, 1
_CALLS_OF_A_MODEL = 3
_PATIENCE = 12  # steps that compile, after which compiling is taken to be part of the job


class Capture:
    """Call `step` at the end of each step. The capture lets `warmup` steps pass after the last compilation, times
    a few without the profiler, profiles `steps`, writes `out/rank-N.json.gz`, and then does nothing more.

    The trace begins with one step more, which the audit skips: the profiler is slow on code that it has not yet seen.
    A job that keeps compiling is captured as it is.
    """

    def __init__(self, out: Path | str, steps: int = 3, warmup: int = 5) -> None:
        self.out, self.steps, self.warmup = Path(out).absolute(), steps, warmup
        self.path: Path | None = None
        self.done = False
        self.seen = 0
        self._pid = os.getpid()
        self._profiler: torch.profiler.profile | None = None
        self._profiled = 0
        self._compiled, self._compiling_steps = _compilations(), 0
        self._plan = self._run()

    def step(self) -> None:
        if not self.done and os.getpid() == self._pid:
            self.seen += 1
            self._compiling_steps += self._compiled != _compilations()
            self._compiled = _compilations()
            try:
                next(self._plan)
            except StopIteration:
                self._close()
            except Exception as error:  # a failed profile must not cost the job
                _say(f"profiling failed, and the job goes on without it: {error}")
                self._profiled = 0
                self._close()

    def adopt(self) -> None:
        """After a fork: a capture that has not begun becomes the child's own."""
        if not self.seen:
            self._pid = os.getpid()

    def restart(self) -> None:
        """For when the steps so far were of some other loop."""
        if self.seen and not self.done and os.getpid() == self._pid:
            self._discard()
            self.seen, self._plan = 0, self._run()

    def finish(self) -> None:
        """For the end of the job: keep what whole steps there are, or say why there are none."""
        if not self.done and os.getpid() == self._pid:
            self._close()
            if self.seen and not self.path:
                least = self.warmup + TIMED_STEPS + 4
                _say(f"the job ended after {self.seen} steps, and a capture needs {least} without compilation")

    def _close(self) -> None:
        self.done, profiler, self._profiler = True, self._profiler, None
        try:
            if profiler:
                profiler.stop()
            if profiler and self._profiled:
                self._save(profiler)
        except (OSError, RuntimeError) as error:
            _say(f"the trace could not be saved: {error}")

    def _run(self) -> Generator[None, None, None]:
        while True:
            issue_us = yield from self._warm_up()
            compiled = _compilations()
            step_us = yield from self._time_steps()
            # The job's own profiler and ours cannot both run.
            if self._is_steady(compiled) and not torch._C._autograd._profiler_enabled():
                timings = {"step_us": step_us, "issue_us": issue_us}
                yield from self._profile({**timings, "uuid": _uuid(), "cold_steps": COLD_STEPS})
                if self._is_steady(compiled):
                    return
                self._discard()

    def _is_steady(self, compiled: int) -> bool:
        return compiled == _compilations() or self._compiling_steps > _PATIENCE

    def _warm_up(self) -> Generator[None, None, float]:
        """Returns the time that the host takes to issue a step to an idle GPU."""
        issued_s: list[float] = []
        while len(issued_s) < self.warmup:
            compiled = _compilations()
            drain()
            began_s = time.perf_counter()
            yield
            issued_s = [*issued_s, time.perf_counter() - began_s] if self._is_steady(compiled) else []
        return 1e6 * statistics.median(issued_s[-TIMED_STEPS:])

    def _time_steps(self) -> Generator[None, None, float]:
        """Returns a step's time while the host runs ahead, as it does in the job. The first step fills the queue."""
        yield
        start = Moment()
        for _ in range(TIMED_STEPS):
            yield
        return Moment().since_us(start) / TIMED_STEPS

    def _profile(self, unprofiled: dict[str, object]) -> Generator[None, None, None]:
        self._profiler = profiler = torch.profiler.profile(
            # One step more than is wanted, so that the trace is saved here and not by the schedule.
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=COLD_STEPS + self.steps + 1, repeat=1),
            record_shapes=True,
            profile_memory=True,
            with_stack=self._compiling_steps <= _PATIENCE,  # the compiler's own frames would fill gigabytes
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about events of earlier cycles, of which there are none
            profiler.start()
        yield
        profiler.step()
        profiler.add_metadata_json("wattline", json.dumps(unprofiled))
        for _ in range(COLD_STEPS + self.steps):
            yield
            profiler.step()
            self._profiled += 1

    def _discard(self) -> None:
        if self._profiler:
            self._profiler.stop()
        self._profiler, self._profiled = None, 0

    def _save(self, profiler: torch.profiler.profile) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        draft, path = self.out / f".{self._pid}.part.gz", self.out / f"rank-{own_rank()}.json.gz"
        profiler.export_chrome_trace(str(draft))
        self.path = draft.replace(path)


class Moment:
    """When the GPU reaches this point of its queue."""

    def __init__(self) -> None:
        self.host_s = time.perf_counter()
        self.event: Any = torch.cuda.Event(enable_timing=True) if _on_gpu() else None  # type: ignore[no-untyped-call]
        if self.event:
            self.event.record()

    def since_us(self, earlier: "Moment") -> float:
        if not (self.event and earlier.event):
            return 1e6 * (self.host_s - earlier.host_s)
        self.event.synchronize()
        return 1e3 * float(earlier.event.elapsed_time(self.event))


def own_rank() -> str:
    """Not every launcher sets RANK."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return str(torch.distributed.get_rank()) if distributed else os.environ.get("RANK", "0")


def _on_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def drain() -> None:
    if _on_gpu():
        torch.cuda.synchronize()


def _uuid() -> str | None:
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid) if _on_gpu() else None


def _compilations() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["frames"]["total"] + dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def _say(message: str) -> None:
    print(f"wattline: {message}", file=sys.stderr, flush=True)


class _ModelHook:
    """A copy or a pickle of the model gets a hook that returns its arguments, and needs nothing of Wattline."""

    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")


class StepWatch:
    """Calls `on_step` at the end of each step of code that knows nothing of it.

    In training that is each update by the first optimizer to make one. Without an optimizer, it is each call of the
    first model or compiled function that is called again and again from outside any module. If such calls were
    taken for steps before an optimizer turned up, `on_restart` is called.
    """

    def __init__(self, on_step: Callable[[], None], on_restart: Callable[[], None], may_train: bool = False) -> None:
        self._on_step, self._on_restart, self._may_train = on_step, on_restart, may_train
        self._optimizer: int | None = None
        self._function: object = None
        self._calls: dict[int, int] = {}
        self._depth, self._looking = 0, True
        self._updates = register_optimizer_step_post_hook(self._after_update)
        self._module_hooks = [
            torch.nn.modules.module.register_module_forward_pre_hook(self._before_any_module),
            torch.nn.modules.module.register_module_forward_hook(self._after_any_module, always_call=True),
        ]
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        self._build, self._compile = build, compile_ = torch.optim.Optimizer.__init__, torch.compile

        @functools.wraps(build)
        def build_optimizer(*args: Any, **options: Any) -> None:
            self._leave_modules()
            build(*args, **options)

        @functools.wraps(compile_)
        def compile_watched(model: Any = None, **options: Any) -> Any:
            compiled = compile_(model, **options)
            return self._watched(compiled) if self._looking and inspect.isroutine(model) else compiled

        torch.optim.Optimizer.__init__ = build_optimizer  # type: ignore[method-assign]
        torch.compile = compile_watched

    def remove(self, in_step: bool = False) -> None:
        """From within `on_step` the optimizer is walking its hooks, so that one stays and does nothing."""
        self._leave_modules()
        self._on_step = lambda: None
        if not in_step:
            self._updates.remove()
        torch.optim.Optimizer.__init__ = self._build  # type: ignore[method-assign]

    def _leave_modules(self) -> None:
        if self._looking:
            torch.compile = self._compile
        self._looking, self._function = False, None
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _report(self) -> None:
        if not (_on_gpu() and torch.cuda.is_current_stream_capturing()):
            self._on_step()

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            # This breaks the graph after the update, so that a compiled step is still seen each time it runs.
            torch.compiler.disable(self._note_update)(optimizer)  # type: ignore[no-untyped-call]
        else:
            self._note_update(optimizer)

    def _note_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._optimizer is None:
            self._optimizer = id(optimizer)
            self._leave_modules()
            self._on_restart()
        if self._optimizer == id(optimizer):
            self._report()

    def _is_repeated(self, model: object) -> bool:
        """Counts a call from outside any module, unless it belongs to a step that an optimizer will end."""
        if self._may_train and torch.is_grad_enabled():
            self._leave_modules()
            return False
        calls = self._calls[id(model)] = self._calls.get(id(model), 0) + 1
        # Hooks on every module would be compiled into a compiled model, so that one is taken at once.
        return calls >= _CALLS_OF_A_MODEL or hasattr(model, "_orig_mod")

    def _watched(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The modules inside a compiled function, or a model compiled in place, run no hooks."""

        @functools.wraps(compiled)
        def call(*args: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling():
                if self._function is call:
                    self._report()
                elif self._looking and not self._depth and self._is_repeated(call):
                    self._leave_modules()
                    self._function = call
            return compiled(*args, **options)

        return call

    def _before_any_module(self, module: torch.nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth += 1
        if self._depth == 1 and next(module.parameters(), None) is not None and self._is_repeated(module):
            self._leave_modules()
            # By the base class, since a scripted module refuses hooks that it runs well enough.
            self._module_hooks.append(torch.nn.Module.register_forward_pre_hook(module, _ModelHook(self._report)))

    def _after_any_module(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._depth -= 1


def watch_job(out: str, steps: int, warmup: int, stop: bool) -> StepWatch:
    """Capture this process's steps, if it has any, and those of ranks that it forks before its own first."""
    capture = Capture(out, steps, warmup)

    def on_step() -> None:
        if torch.utils.data.get_worker_info():  # a model that prepares samples
            return
        capture.step()
        if capture.done:
            watch.remove(in_step=True)
            if stop:
                raise SystemExit(0)
            if capture.path and capture.path.name == "rank-0.json.gz":
                _say(f"captured {steps} steps. The report follows when the job ends; or run: wattline audit {out}")

    watch = StepWatch(on_step, capture.restart)
    atexit.register(capture.finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=capture.adopt)
    return watch
