"""A card against its own past: how much warmer it runs than its thermal model says at the same power."""

from typing import Literal, NamedTuple

import numpy as np

from wattline.diagnose.blocks import in_blocks, known, mean
from wattline.diagnose.limits import DRAM_PER_UTIL
from wattline.diagnose.ratings import card_of
from wattline.passport.datasheets import product_of
from wattline.passport.fit_heat import fit_cooling
from wattline.passport.record import Passport
from wattline.physics.card import Card, Cooling, Stage
from wattline.physics.heat import temp_series_c
from wattline.telemetry.logs.channels import either
from wattline.telemetry.logs.log import Array, GpuLog, Series
from wattline.telemetry.logs.timeline import gaps

LEAST_S = 45.0  # of a log, to judge it by
LEAST_BASELINE_S = 100.0  # a shorter log is ruled by the heat that it started with
OWN_START_FROM_S = 1200.0  # a shorter log's start is still warming up
_OWN_START_MOST_S = 7200.0
_USUAL_MEM_SHARE = 0.2  # of the power above idle, where nothing shows the memory's own
_USUAL_COOLANT_C, _COLDEST_C = 28.0, 10.0
_RESTING_SHARE = 0.25
_REACH = 1.3  # times the power that a fit has seen
_START_S = 2.0  # the fast lag has forgotten what came before the log by then
_MEMORY_LOAD = ("mem_power_w", "dram_active", "mem_util_pct")
_INPUTS = ("temp_c", "mem_temp_c", "power_w", *_MEMORY_LOAD)


class Baseline(NamedTuple):
    name: str
    cooling: Cooling
    card: Card  # whose figures turn memory activity into watts
    resting_w: float  # up to this power, the card is as good as idle
    from_s: float = -np.inf  # the log is judged from this time on
    inlet_c: float | None = None  # while it was made, where that was logged
    only_at_w: float | None = None  # it was fitted at one steady power, and says nothing of others
    most_core_w: float = np.inf  # board power less the memory's; far above what it has seen, it says nothing either
    memory: Cooling | None = None


class Shift(NamedTuple):
    """Under load, over one window."""

    excess_c: float
    rise_c: float  # that the model expects above the coolant
    shape: Literal["resistance", "coolant"] | None  # None where the power varied too little to tell them apart
    mem_excess_c: float  # NaN without a reading or a model of the memory's temperature


def heat_blocks(series: Series) -> Series:
    blocks = in_blocks(series.only(*_INPUTS))
    return blocks.rows(np.isfinite(blocks["power_w"]))


def mem_power_w(blocks: Series, card: Card) -> Array:
    """The memory's power: as logged, else from its activity, else a usual share of the board's."""
    energy, power_w = card.energy, blocks["power_w"]
    active = either(blocks["dram_active"], blocks["mem_util_pct"] / 100 * DRAM_PER_UTIL)
    moved_w = active * card.bandwidth_gb_s * 1e-3 * energy.dram_pj_per_byte / 0.93
    guessed_w = either(moved_w, _USUAL_MEM_SHARE * np.maximum(power_w - energy.ready_w, 0)) + energy.mem_idle_w
    estimate: Array = np.minimum(guessed_w, 0.6 * power_w)
    return either(blocks["mem_power_w"], estimate)


def from_passport(passport: Passport) -> Baseline:
    card = passport.card
    return Baseline("its passport", card.die, card, _RESTING_SHARE * card.power_limit_w, memory=card.memory)


def from_log(gpu: GpuLog, server: Series | None = None) -> Baseline | None:
    baseline = _fitted(heat_blocks(gpu.series), card_of(product_of(gpu.name or "")), "the baseline log")
    return baseline and baseline._replace(inlet_c=known(mean(server["inlet_c"])) if server else None)


def from_own_start(gpu: GpuLog, blocks: Series) -> Baseline | None:
    if len(blocks) * blocks.step_s < OWN_START_FROM_S or "temp_c" not in blocks:
        return None
    rows = min(len(blocks) // 3, round(_OWN_START_MOST_S / blocks.step_s))
    baseline = _fitted(blocks.rows(slice(rows)), card_of(product_of(gpu.name or "")), "the log's own start")
    return baseline and baseline._replace(from_s=float(blocks.time_s[rows]))


def _fitted(blocks: Series, card: Card, name: str) -> Baseline | None:
    power_w, temp_c = blocks["power_w"], blocks["temp_c"]
    if (count := np.count_nonzero(np.isfinite(temp_c))) < 10 or count * blocks.step_s < LEAST_BASELINE_S:
        return None
    memory_w = mem_power_w(blocks, card)
    core_w = float(np.quantile(power_w - memory_w, 0.97))
    # Memory that only ever worked in step with the board cannot show what its own heat does.
    if not any(name in blocks for name in _MEMORY_LOAD) or _in_step(memory_w, power_w):
        memory_w = np.full(len(blocks), np.nan)
    fit = fit_cooling(blocks.time_s, power_w, memory_w, temp_c, 100.0)
    if fit and fit.cooling.coolant_c >= _COLDEST_C:
        memory = fit_cooling(blocks.time_s, power_w, memory_w, blocks["mem_temp_c"], 100.0)
        fitted = Baseline(name, fit.cooling, card, _RESTING_SHARE * float(power_w.max()), most_core_w=_REACH * core_w)
        return fitted._replace(memory=memory.cooling if memory else None)
    # One steady power shows one point of the line. The slope is assumed, and only that power is judged.
    rows = np.flatnonzero(np.isfinite(temp_c))
    warm = rows[len(rows) // 2 :]
    steady_w, steady_c = float(np.median(power_w[warm])), float(np.median(temp_c[warm]))
    if steady_c < _USUAL_COOLANT_C + 15 or np.quantile(np.abs(power_w[warm] - steady_w), 0.8) > 0.1 * steady_w:
        return None
    c_per_w = (steady_c - _USUAL_COOLANT_C) / steady_w
    cooling = Cooling(_USUAL_COOLANT_C, (Stage(c_per_w / 2, 0.5), Stage(c_per_w / 2, 40.0)), 100.0)
    return Baseline(name, cooling, card, 0.0, only_at_w=steady_w, most_core_w=1.1 * core_w)


def _in_step(a: Array, b: Array) -> bool:
    return not (a.std() and b.std()) or bool(np.corrcoef(a, b)[0, 1] > 0.95)


def residuals(blocks: Series, baseline: Baseline) -> Series:
    """Measured temperatures less the model's (`residual_c`, `mem_residual_c`), and the model's `rise_c` of the die."""
    if not len(blocks):
        return blocks
    time_s, cooling, starts = blocks.time_s, baseline.cooling, np.flatnonzero(gaps(blocks))
    since_s = time_s - np.repeat(time_s[starts], np.diff(starts, append=len(blocks)))
    rise_c = _rise_c(blocks, "temp_c", cooling, baseline.card)
    judged = (time_s >= baseline.from_s) & (since_s >= _START_S)
    judged &= blocks["power_w"] - mem_power_w(blocks, baseline.card) <= baseline.most_core_w
    if baseline.only_at_w:
        steady_rise_c = baseline.only_at_w * sum(stage.c_per_w for stage in cooling.stages)
        judged &= np.abs(rise_c / steady_rise_c - 1) <= 0.1
        rise_c = np.maximum(rise_c, steady_rise_c)  # the lags are assumed, and the card may well have settled
    residual_c = np.where(judged, blocks["temp_c"] - cooling.coolant_c - rise_c, np.nan)
    readings = {"residual_c": residual_c, "rise_c": rise_c, "power_w": blocks["power_w"]}
    if (memory := baseline.memory) and "mem_temp_c" in blocks:
        expected_c = memory.coolant_c + _rise_c(blocks, "mem_temp_c", memory, baseline.card)
        readings["mem_residual_c"] = blocks["mem_temp_c"] - expected_c
    return Series(time_s, readings, blocks.clock)


def _rise_c(blocks: Series, sensor: str, cooling: Cooling, card: Card) -> Array:
    """How far above its coolant the model puts a sensor."""
    time_s, power_w, starts = blocks.time_s, blocks["power_w"], np.flatnonzero(gaps(blocks))
    rise_c = temp_series_c(cooling, time_s, power_w, mem_power_w(blocks, card)) - cooling.coolant_c
    slow = max(cooling.stages, key=lambda stage: stage.tau_s)
    # What ran before the log, or in a gap, is unknown. The heat that it left is fitted, and fades with the slow lag.
    for start, end in zip(starts, np.append(starts[1:], len(blocks)), strict=True):
        rows = slice(start, min(end, int(np.searchsorted(time_s, time_s[start] + 5 * slow.tau_s)) + 1))
        fading = np.exp((time_s[start] - time_s[rows]) / slow.tau_s)
        stored_c = _stored_heat_c(blocks[sensor][rows] - cooling.coolant_c - rise_c[rows], rise_c[rows], fading)
        rise_c[rows] += fading * max(stored_c, -slow.c_per_w * power_w[start])
    return rise_c


def _stored_heat_c(residual_c: Array, rise_c: Array, fading: Array) -> float:
    """The fading part of a residual, fitted beside the lasting parts that a fault would add."""
    rows = np.isfinite(residual_c)
    table = np.column_stack([fading, np.ones(len(fading)), rise_c / max(float(rise_c.max()), 1.0)])[rows]
    return float(np.linalg.solve(table.T @ table + np.diag([0.01, 0.1, 0.1]), table.T @ residual_c[rows])[0])


def shift_in(fit: Series, start_s: float, end_s: float, resting_w: float) -> Shift | None:
    window, step_s = fit.rows(slice(*np.searchsorted(fit.time_s, [start_s, end_s]))), fit.step_s
    window = window.rows(np.isfinite(window["residual_c"]))
    if len(window) < 4 or len(window) * step_s < LEAST_S:
        return None
    residual_c, rise_c = window["residual_c"], window["rise_c"]
    loaded = rise_c >= 0.6 * np.quantile(rise_c, 0.95)
    if not loaded.any():
        return None
    shape: Literal["resistance", "coolant"] | None = None
    # A die that is cool only because it is still warming up shows the heat stored before, not its coolant.
    light = ~loaded & (window["power_w"] < 0.8 * mean(window["power_w"][loaded]))
    if np.count_nonzero(light) * step_s >= 4:
        # A worse heat sink adds in proportion to the rise, and a warmer coolant adds the same at any power.
        resting = light & (rise_c <= np.median(rise_c[light]))
        proportional = mean(residual_c[loaded]) * mean(rise_c[resting]) / mean(rise_c[loaded])
        shape = "resistance" if mean(residual_c[resting]) < (proportional + mean(residual_c[loaded])) / 2 else "coolant"
    elif mean(window["power_w"]) <= resting_w:
        shape = "coolant"  # at rest there is hardly a rise for a worse heat sink to add to
    return Shift(mean(residual_c[loaded]), mean(rise_c[loaded]), shape, mean(window["mem_residual_c"][loaded]))
