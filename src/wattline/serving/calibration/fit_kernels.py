"""Fitting each kernel's few coefficients to its timings."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray
from scipy.optimize import least_squares

from wattline.physics.card import Interconnect
from wattline.physics.run import settle, stacked
from wattline.serving.calibration.kernel_tables import Columns, KernelTimings
from wattline.serving.cost.collectives import AllReduceFit, AllToAllFit, Fabric, all_reduce_us
from wattline.serving.cost.kernels import CLUSTER_ROWS, KernelFit, kernel_demand

Floats = NDArray[np.float64]

# Each coefficient's least and greatest value, and how far from its default it is expected to be.
_RANGES = {
    "start_us": (-2.5, 100.0, 8.0),
    "memory": (0.92, 8.0, 0.3),
    "compute": (0.1, 8.0, 0.7),
    "tile": (0.0, 400.0, 30.0),
    "passes": (0.0, 20.0, 2.0),
    "overlap": (0.35, 3.0, 0.5),
    "energy": (0.3, 4.0, 0.5),
    "weight_pj": (0.0, 200.0, 30.0),
}
_NOISE = 0.1  # of a collective's timing, on a log scale
_COPIES, _TOKEN_BYTES = 8, 3 * 7168  # in the tables of all-to-alls, which have DeepSeek-V3's sizes


def fit_kernel(tables: Sequence[KernelTimings]) -> KernelFit:
    """Of timings of one kernel, on one card or several. Its energy is fitted only where power was measured."""
    paddings = (0, CLUSTER_ROWS) if tables[0].kernel.startswith("gemm") else (0,)
    return min((_fit(tables, rows) for rows in paddings), key=lambda found: found[0])[1]


def _fit(tables: Sequence[KernelTimings], whole_rows: int) -> tuple[float, KernelFit]:
    """With its loss."""
    names = [
        name
        for name in _RANGES
        if name not in ("energy", "weight_pj") or any(each.power_w is not None for each in tables)
    ]
    low, high, scale = np.array([_RANGES[name] for name in names]).T
    start = np.array([asdict(KernelFit())[name] for name in names])

    def residuals(values: Floats) -> Floats:
        fit = KernelFit(whole_rows=whole_rows, **dict(zip(names, values, strict=True)))
        return np.concatenate([*(_misses(each, fit) / each.noise for each in tables), (values - start) / scale])

    inside = np.clip(start, low + 0.01 * scale, high)
    best = least_squares(residuals, inside, bounds=(low, high), x_scale=scale, loss="soft_l1", ftol=1e-3, max_nfev=25)
    found = {name: round(float(value), 2) for name, value in zip(names, best.x, strict=True)}
    return best.cost, KernelFit(whole_rows=whole_rows, **found)


def time_ratios(timings: KernelTimings, fit: KernelFit) -> Floats:
    """Predicted over measured."""
    return np.exp(_misses(timings, fit)[: len(timings.ms)])


def _misses(timings: KernelTimings, fit: KernelFit) -> Floats:
    card, rest_ms = timings.card, timings.rest_ms
    demands = [kernel_demand(card, op, fit if op.kernel else KernelFit()) for op in timings.ops]
    outcome = settle(card, stacked(demands), wait_ms=rest_ms)
    misses: Floats = np.log((outcome.time_ms - rest_ms) / timings.ms)
    if timings.power_w is None:
        return misses
    return np.append(misses, np.log(outcome.power_w / timings.power_w))


def fit_skew(reached: Columns) -> float:
    """That of `steps.experts_in_use`, in its limit of many experts."""

    def residuals(skew: Floats) -> Floats:
        return np.asarray(np.log((1 - (1 + reached["load"] * skew) ** (-1 / skew)) / reached["share"]) / _NOISE)

    return round(float(least_squares(residuals, [0.3], bounds=(0.01, 5.0), loss="soft_l1").x[0]), 2)


def fit_all_reduce(tables: Sequence[tuple[Interconnect, Columns]]) -> AllReduceFit:
    def residuals(values: Floats) -> Floats:
        ratios = np.concatenate([all_reduce_ratios(*each, AllReduceFit(*values)) for each in tables])
        return np.asarray(np.log(ratios) / _NOISE)

    bounds = [1.0, 0.05, 0.0, 0.0, 0.2], [50.0, 1.0, 50.0, 500.0, 1.5]
    best = least_squares(residuals, [4.0, 0.6, 1.0, 3.0, 0.9], bounds=bounds, x_scale="jac", loss="soft_l1")
    return AllReduceFit(*np.round(best.x, 2).tolist())


def all_reduce_ratios(link: Interconnect, rows: Columns, fit: AllReduceFit) -> Floats:
    """Predicted over measured."""
    return np.asarray(all_reduce_us(link, fit, rows["num_gpus"], 2 * rows["message_size"]) / (1e3 * rows["latency"]))


def fit_all_to_all(fabric: Fabric, part: Literal["all_to_all", "network"], rows: Columns) -> AllToAllFit:
    """That part of the fabric, with the other as it is."""

    def residuals(values: Floats) -> Floats:
        return np.asarray(np.log(all_to_all_ratios(replace(fabric, **{part: AllToAllFit(*values)}), rows)) / _NOISE)

    best = least_squares(residuals, [30.0, 0.7], bounds=([1.0, 0.05], [500.0, 1.0]), x_scale="jac", loss="soft_l1")
    return AllToAllFit(*np.round(best.x, 2).tolist())


def all_to_all_ratios(fabric: Fabric, rows: Columns) -> Floats:
    """Predicted over measured."""
    sizes = zip(rows["gpus"], rows["tokens"], strict=True)
    return np.array([fabric.exchange_us(gpus, _COPIES, _TOKEN_BYTES * tokens) for gpus, tokens in sizes] / rows["us"])
