"""What changed since a baseline, and whether that is within a budget."""

import re
from collections import defaultdict
from pathlib import Path

from msgspec.structs import asdict, replace

from wattline.audit.events import LIMIT_MIB
from wattline.audit.kernels import short_name
from wattline.audit.promises import promises
from wattline.audit.result import VERSION, Audit, AuditComparison, KernelChange, Phase, StepOperator
from wattline.audit.run import audit
from wattline.core.errors import UserError
from wattline.core.files import read_blocks, read_versioned
from wattline.passport.record import Passport

_KERNELS_SHOWN, _LEAST_CHANGE = 8, 0.005
_STORED = re.compile(r'"format"\s*:\s*"wattline-audit"')


def load_baseline(path: Path, passport: Passport | None = None, phase: Phase | None = None) -> Audit:
    """The audit of a trace or a folder, or one that --json saved."""
    if not (path.is_file() and _STORED.search(next(read_blocks(path, LIMIT_MIB), ""))):
        return audit(path, passport, phase=phase)
    stored = read_versioned(path, Audit, "audit", VERSION)
    # Findings are matched by title, which a stored audit may spell otherwise.
    findings = [replace(one, title=one.title.replace("fp32 products", "fp32 GEMMs")) for one in stored.findings]
    return replace(stored, findings=findings)


def compare(new: Audit, old: Audit, time_budget: float, fallback_budget: float) -> AuditComparison:
    """The budgets are the share by which a step may grow, and by how much the fallback rate may rise."""
    if new.split and old.split and (new.step is None) != (old.step is None):
        raise UserError("a summary of kernel time cannot be compared with a trace's step time; give two of a kind")
    time = _times(new, old)
    faults = []
    if old.split and time.new_us > time.old_us * (1 + time_budget) * (1 + 1e-9):
        growth = time.new_us / max(time.old_us, 1e-9) - 1
        faults.append(f"The {time.name} is {growth:.1%} longer, past the budget of {100 * time_budget:g}%.")
    if (rise := (new.fallback_rate or 0) - (old.fallback_rate or 0)) > fallback_budget + 1e-9:
        faults.append(
            f"The fallback rate is {100 * rise:.1f} points higher, past the budget of {100 * fallback_budget:g}."
        )
    doubts = [f"{one.file} is truncated or damaged." for one in (new, old) if one.truncated]
    if new.gpu and old.gpu and new.gpu != old.gpu:
        doubts.append(f"The baseline ran on another GPU, the {old.gpu}.")
    if new.step and old.step and new.step.marked != old.step.marked:
        doubts.append("Only one of the traces marks its steps, so the other may hold any number of them.")
    if new.step and old.step and new.step.phase and old.step.phase and new.step.phase != old.step.phase:
        doubts.append(f"These are {new.step.phase} steps and the baseline's {old.step.phase}; choose one with --phase.")
    new_titles, old_titles = ([finding.title for finding in one.findings] for one in (new, old))
    profiled = time.name == "profiled step"
    alike = old.critical_path and new.critical_path and not profiled
    least_us = _LEAST_CHANGE * max(time.old_us, time.new_us)
    return AuditComparison(
        baseline=old.file,
        verdict="unknown" if doubts else "fail" if faults else "pass",
        reasons=doubts + faults,
        time=time,
        old_fallback_rate=old.fallback_rate,
        new_fallback_rate=new.fallback_rate,
        split=_changes(_parts(old, profiled), _parts(new, profiled), least_us),
        kernels=_changes(_kernels(old), _kernels(new), least_us)[:_KERNELS_SHOWN],
        new_findings=[title for title in new_titles if title not in old_titles],
        gone_findings=[title for title in old_titles if title not in new_titles],
        path=_changes(_path(old), _path(new), least_us) if alike else [],
        operators=_operator_changes(old.step_operators, new.step_operators, least_us)[:_KERNELS_SHOWN],
        promises=promises(new, old, time.old_us - time.new_us),
    )


def _times(new: Audit, old: Audit) -> KernelChange:
    """Like with like: the profiler slows a step, and only a live capture has also timed it without."""
    if not (new.step and old.step):
        old_us, new_us = (one.step.time_us if one.step else one.kernel_us for one in (old, new))
        return KernelChange(name="step" if new.step else "kernel time", old_us=old_us, new_us=new_us)
    if (new.step.time_us == new.step.traced_us) != (old.step.time_us == old.step.traced_us):
        return KernelChange(name="profiled step", old_us=old.step.traced_us, new_us=new.step.traced_us)
    return KernelChange(name="step", old_us=old.step.time_us, new_us=new.step.time_us)


def _parts(one: Audit, profiled: bool) -> dict[str, float]:
    parts = asdict(one.split) if one.split else {}
    if profiled and one.step and parts:
        parts["idle_us"] = (parts["idle_us"] or 0.0) + one.step.traced_us - one.step.time_us
    return {name.removesuffix("_us"): time_us or 0.0 for name, time_us in parts.items() if name != "total_us"}


def _path(one: Audit) -> dict[str, float]:
    return {part.name: part.time_us for part in one.critical_path}


def _operator_changes(old: list[StepOperator], new: list[StepOperator], least_us: float) -> list[KernelChange]:
    """By operator and shapes. An operator's shapes that only one side has are compared together, as after padding."""
    if not (old and new):
        return []
    old_keys, new_keys = ({(one.operator, one.shapes) for one in side} for side in (old, new))
    shared = old_keys & new_keys
    longest: list[dict[str, str | None]] = [
        {one.operator: one.shapes for one in reversed(side) if (one.operator, one.shapes) not in shared}
        for side in (old, new)
    ]
    sides: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for side, time_us in zip((old, new), sides, strict=True):
        for one in side:
            shapes = one.shapes
            if (one.operator, shapes) not in shared:
                shapes = " → ".join(filter(None, (own.get(one.operator) for own in longest)))
            time_us[f"{one.operator} {shapes or ''}".rstrip()] += one.time_us
    return _changes(sides[0], sides[1], least_us)


def _kernels(one: Audit) -> dict[str, float]:
    time_us: dict[str, float] = defaultdict(float)
    for kernel in one.kernels:
        mean_us = kernel.time_us / max(one.step.count if one.step else 1, 1)
        time_us[short_name(kernel.name)] += mean_us if kernel.step_us is None else kernel.step_us
    return time_us


def _changes(old: dict[str, float], new: dict[str, float], least_us: float) -> list[KernelChange]:
    changes = [KernelChange(name=name, old_us=old.get(name, 0.0), new_us=new.get(name, 0.0)) for name in old | new]
    changes.sort(key=lambda change: -abs(change.new_us - change.old_us))
    return [change for change in changes if abs(change.new_us - change.old_us) > least_us]
