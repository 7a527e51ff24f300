"""The errors on runs that a fit did not see: as the intervals that ship, and as tables for the manual."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wattline.serving.calibration.accuracy import kind_of_case
from wattline.serving.calibration.coefficients import Coefficients, RunCount, Spreads
from wattline.serving.calibration.refit import CheckedRun, KernelError
from wattline.serving.calibration.replay import MeasuredRun, log_errors, passport_of, step_error
from wattline.serving.cost.step import Floats

_COVERED = 0.9


class RunError(NamedTuple):
    source: str
    run: MeasuredRun
    logs: Floats  # of predicted over measured, by the fields of `Spreads`


def run_errors(source: str, checked: Iterable[CheckedRun]) -> list[RunError]:
    """Only our own runs state their requests well enough to show the steps' error. For others, TPOT's stands in."""
    errors = []
    for run, fitted in checked:
        logs = log_errors([run], fitted)[0]
        errors.append(
            RunError(source, run, np.append(logs, step_error(run, fitted) if run.random_weights else logs[0]))
        )
    return errors


def with_intervals(fitted: Coefficients, errors: Sequence[RunError]) -> Coefficients:
    """A kind of case that has no runs with power takes the spread of all that have."""
    kinds = _grouped(errors, lambda each: kind_of_case(each.run.model, passport_of(each.run.gpu), each.run.config))
    overall = _reach(np.array([each.logs for each in errors]))
    spreads = {
        kind: Spreads(*np.where(np.isnan(own := _reach(logs)), overall, own).tolist()) for kind, logs in kinds.items()
    }
    counts = Counter(
        (run.config.engine, run.gpu, run.model.parameters, run.config.weights, run.config.tp) for _, run, _ in errors
    )
    return replace(fitted, spreads=spreads, runs=tuple(RunCount(*key, count) for key, count in sorted(counts.items())))


def run_table(errors: Sequence[RunError], by: Callable[[RunError], str]) -> str:
    lines = ["| Runs | Count | TPOT, mean | TPOT bias | TTFT, median | TTFT, mean | Power, mean |", "|---" * 7 + "|"]
    for name, logs in _grouped(errors, by).items():
        tpot, ttft, power, _ = (column[np.isfinite(column)] for column in np.expm1(logs).T)
        cells = [f"{np.abs(tpot).mean():.1%}", f"{np.median(tpot):+z.0%}"]
        cells += [f"{middle(np.abs(ttft)):.0%}" if len(ttft) else "" for middle in (np.median, np.mean)]
        lines.append(
            f"| {name} | {len(tpot):,} | {' | '.join(cells)} | {f'{np.abs(power).mean():.1%}' if len(power) else ''} |"
        )
    return "\n".join(lines)


def kernel_table(errors: Sequence[KernelError]) -> str:
    """Each cell is the mean over the engines that were timed."""
    cells = defaultdict(list)
    for architecture, kernel, error in errors:
        cells[kernel.partition("_")[0], architecture].append(error)
    families, architectures = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    lines = [f"| Kernels | {' | '.join(architectures)} |", "|---" * (len(architectures) + 1) + "|"]
    for family in families:
        row = (f"{np.mean(cells[family, each]):.0%}" if cells[family, each] else "" for each in architectures)
        lines.append(f"| {family} | {' | '.join(row)} |")
    return "\n".join(lines)


def _grouped(errors: Sequence[RunError], by: Callable[[RunError], str]) -> dict[str, Floats]:
    groups = defaultdict(list)
    for each in errors:
        groups[by(each)].append(each.logs)
    return {name: np.array(logs) for name, logs in groups.items()}


def _reach(logs: Floats) -> Floats:
    columns = (np.abs(column[np.isfinite(column)]) for column in logs.T)
    return np.array([round(np.quantile(column, _COVERED), 3) if len(column) else np.nan for column in columns])
