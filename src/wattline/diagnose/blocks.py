"""A log as means over blocks of time, so that a day at 1 Hz and a minute at 100 Hz are judged alike."""

import numpy as np
from numpy.typing import NDArray

from wattline.telemetry.logs.log import Array, Series

Index = NDArray[np.intp]
_MOST_BLOCKS = 20_000


def means(values: Array, starts: Index) -> Array:
    """The mean of the known values from each start to the next; NaN where there is none."""
    known = np.isfinite(values)
    if known.all() and len(starts) and (lengths := np.diff(starts, append=len(values))).all():
        return np.asarray(np.add.reduceat(values, starts, dtype=np.float64) / lengths)
    counts = np.add.reduceat(known, starts, dtype=np.float64)
    totals: Array = np.add.reduceat(np.where(known, values, 0.0), starts)
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def mean(values: Array) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


def median(values: Array) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else np.nan


def known(value: float, digits: int = 2) -> float | None:
    return round(float(value), digits) if np.isfinite(value) else None


def in_blocks(series: Series, least_s: float = 1.0) -> Series:
    """Each channel's mean over blocks of at least `least_s`, dated by the block's last row."""
    if len(series) < 2:
        return series
    block_s = max(least_s, len(series) * series.step_s / _MOST_BLOCKS)
    if block_s < 1.5 * series.step_s:
        return series
    starts = np.flatnonzero(np.diff((series.time_s - series.time_s[0]) // block_s, prepend=-1))
    readings = {name: means(values, starts) for name, values in series.readings.items()}
    return Series(series.time_s[np.append(starts[1:], len(series)) - 1], readings, series.clock)
