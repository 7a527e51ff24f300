"""Fitting each kernel's few coefficients to its timings."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import least_squares

from wattline.physics.card import Interconnect
from wattline.physics.run import settle, stacked
from wattline.serving.calibration.kernel_tables import Columns, KernelTimings
from wattline.serving.cost.collectives import AllReduceFit, AllToAllFit, Fabric, all_reduce_us
from wattline.serving.cost.kernels import CLUSTER_ROWS, KernelFit, kernel_demand
from wattline.workload.ops import Matmul

Floats = NDArray[np.float64]

# Each coefficient's least and greatest value, and how far from its default it is expected to be.
_RANGES = {
    "start_us": (-2.5, 100.0, 8.0),
    "memory": (0.92, 8.0, 0.3),
    "compute": (0.1, 8.0, 0.7),
    "tile": (0.0, 400.0, 30.0),
    "passes": (0.0, 20.0, 2.0),
    "overlap": (0.35, 3.0, 0.5),
}
_ENERGY_RANGES = {"energy": (0.3, 4.0, 0.5)}
_WEIGHT_RANGES, _FEW_ROWS = {"weight_pj": (0.0, 200.0, 30.0)}, 128  # with more rows, the arithmetic's joules hide it
_EXPERT_RANGES = {"routing_us": (0.0, 4.0, 0.6), "foreign_passes": (0.0, 20.0, 2.0), "tile_us": (0.0, 20.0, 1.0)}
_INPUT_RANGES = {"input_passes": (0.0, 20.0, 2.0)}
_CUTLASS_RANGES = {"ragged": (0.0, 4.0, 1.0), "tile_us": (0.0, 20.0, 1.0)}
# One card's timings cannot tell slow reading from slow unpacking. Such kernels read as well as any other.
_UNPACK_RANGES = {"unpack_clocks": (0.0, 400.0, 60.0), "memory": (0.92, 1.1, 0.1)}
_UNPACK_START = 50.0  # clocks: from none, where HBM limits every row, the fit would feel no slope
_PLAIN = KernelFit()
_NOISE = 0.1  # of a collective's timing, on a log scale
_COPIES, _TOKEN_BYTES = 8, 3 * 7168  # in the tables of all-to-alls, which have DeepSeek-V3's sizes


def fit_kernel(tables: Sequence[KernelTimings], like: KernelFit = _PLAIN, *, smooth: bool = False) -> KernelFit:
    """Of timings of one kernel, on one card or several. What they do not reveal stays as it is in `like`.

    Its energy is fitted only where power was measured. A `smooth` fit never takes CUTLASS's tiles.
    """
    kernel, forms = tables[0].kernel, [like]
    if kernel.startswith("gemm"):
        forms.append(replace(like, whole_rows=CLUSTER_ROWS))
    if kernel in ("gemm_fp8", "gemm_int8") and tables[0].card.architecture == "hopper" and not smooth:
        forms.append(replace(like, cutlass=True))
    return min((_fit(tables, form) for form in forms), key=lambda found: found[0])[1]


def _fit(tables: Sequence[KernelTimings], like: KernelFit) -> tuple[float, KernelFit]:
    """With its loss."""
    held_rows = [
        np.min(op.m) for each in tables if each.power_w is not None for op in each.ops if isinstance(op, Matmul)
    ]
    ranges = _RANGES | (_ENERGY_RANGES if held_rows else {})
    ranges |= _WEIGHT_RANGES if any(rows <= _FEW_ROWS for rows in held_rows) else {}
    ranges |= _EXPERT_RANGES if tables[0].kernel.startswith("experts") else {}
    ranges |= _INPUT_RANGES if like.input_passes else {}
    if like.cutlass:
        ranges = {name: each for name, each in ranges.items() if name != "tile"} | _CUTLASS_RANGES
    if isinstance(op := tables[0].ops[0], Matmul) and op.weight_bytes and op.dtype == "bf16":
        ranges, like = ranges | _UNPACK_RANGES, replace(like, unpack_clocks=_UNPACK_START)
    names, (low, high, scale) = list(ranges), np.array(list(ranges.values())).T
    start = np.array([getattr(like, name) for name in names])

    def residuals(values: Floats) -> Floats:
        fit = replace(like, **dict(zip(names, values, strict=True)))
        return np.concatenate([*(_misses(each, fit) / each.noise for each in tables), (values - start) / scale])

    inside = np.clip(start, low + 0.01 * scale, high)
    best = least_squares(residuals, inside, bounds=(low, high), x_scale=scale, loss="soft_l1", ftol=1e-3, max_nfev=25)
    return best.cost, replace(like, **dict(zip(names, np.round(best.x, 2).tolist(), strict=True)))


def time_ratios(timings: KernelTimings, fit: KernelFit) -> Floats:
    """Predicted over measured."""
    return np.exp(_misses(timings, fit)[: len(timings.ms)])


def _misses(timings: KernelTimings, fit: KernelFit) -> Floats:
    card, rest_ms = timings.card, timings.rest_ms
    demands = [kernel_demand(card, op, fit if op.kernel else _PLAIN) for op in timings.ops]
    outcome = settle(card, stacked(demands), wait_ms=rest_ms)
    misses: Floats = np.log((outcome.time_ms - rest_ms) / timings.ms)
    if timings.power_w is None:
        return misses
    # Of the joules above idle, or a miss in one shape's time would become a wrong energy for all.
    idle_w = card.energy.ready_w
    return np.append(misses, misses + np.log((outcome.power_w - idle_w) / (timings.power_w - idle_w)))


def fit_skew(reached: Columns) -> float:
    """That of `ExpertRouter.experts_in_use`, in its limit of many experts."""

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
