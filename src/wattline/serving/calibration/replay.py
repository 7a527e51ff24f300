"""Measured runs, and simulating them with given coefficients."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wattline.passport.store import load_passport
from wattline.serving.calibration.coefficients import Coefficients
from wattline.serving.cases import ServeCase, serve_config
from wattline.serving.configuration import Configuration
from wattline.serving.cost.step import Floats
from wattline.serving.kv_layout import kv_pool
from wattline.serving.sim.build import build_replica, typical_lengths
from wattline.serving.sim.closed_loop import loop_traffic, run_benchmark
from wattline.workload.model import Model, load_model
from wattline.workload.traffic import Traffic

FIGURES = ("tpot_ms", "ttft_ms", "power_w")
_NUDGE = 1.1
model_of, passport_of = functools.cache(load_model), functools.cache(load_passport)


class MeasuredRun(Struct, frozen=True, eq=False):
    """A benchmark of one replica, and the means over its requests. What was not measured is NaN."""

    model: Model
    gpu: str
    config: Configuration
    traffic: Traffic
    ttft_ms: float = math.nan
    tpot_ms: float = math.nan
    power_w: float = math.nan  # a GPU
    cache_bytes: float | None = None  # where the KV cache was given a size
    settled: bool = False  # its clients began part-way through their responses, each at another point
    random_weights: bool = False  # so its routers choose experts evenly

    @property
    def family(self) -> str:
        return self.model.name.removeprefix("Meta-").lower().partition("-")[0]


def of_case(
    case: ServeCase,
    ttft_ms: float = math.nan,
    tpot_ms: float = math.nan,
    power_w: float = math.nan,
    shortest: float | None = None,
) -> MeasuredRun:
    """`shortest` is that of `loop_traffic`."""
    model, lengths = model_of(case.model), (case.input_tokens, case.output_tokens)
    config = serve_config(case, model, passport_of(case.gpu).card)
    traffic = loop_traffic(case.concurrency, *lengths, case.requests, shortest)
    return MeasuredRun(model, case.gpu, config, traffic, ttft_ms, tpot_ms, power_w)


def log_errors(runs: Sequence[MeasuredRun], fitted: Coefficients) -> Floats:
    """The log of predicted over measured: a row a run, and a column for each of `FIGURES`. NaN if it is refused."""
    measured = np.array([[getattr(run, name) for name in FIGURES] for run in runs])
    errors: Floats = np.log(np.array([_predicted(run, fitted) for run in runs]) / measured)
    return errors


def step_error(run: MeasuredRun, fitted: Coefficients) -> float:
    """The log of how much slower the predicted steps are than steps that would give the run's mean response time.

    A queue magnifies an error of the steps, and a closed loop trades TTFT for TPOT by how its clients fall into step.
    A plan simulates both for itself, so it needs the error without them.
    """
    later = float(run.traffic.output_tokens.mean()) - 1
    usual, slower = (ttft + later * tpot for tpot, ttft, _ in (_predicted(run, fitted, each) for each in (1.0, _NUDGE)))
    return math.log(usual / (run.ttft_ms + later * run.tpot_ms)) / max(math.log(slower / usual, _NUDGE), 1.0)


def _predicted(run: MeasuredRun, fitted: Coefficients, slowdown: float = 1.0) -> tuple[float, ...]:
    card, config, traffic = passport_of(run.gpu).card, run.config, run.traffic
    typical = typical_lengths(traffic, config.max_length)
    costs = fitted.costs(card, config.engine)
    replica = build_replica(
        run.model, card, config, typical, replace(costs, expert_skew=0.0) if run.random_weights else costs
    )
    if run.cache_bytes:
        limits = replace(replica.limits, pool=kv_pool(run.model, config, run.cache_bytes, typical.context_tokens))
        replica = replace(replica, limits=limits, max_length=config.max_length)
    if replica.max_length < (traffic.input_tokens + traffic.output_tokens).max():
        return (math.nan,) * len(FIGURES)
    result = run_benchmark(replica, traffic, run.settled, slowdown)
    return result.tpot_ms.mean(), result.ttft_ms.mean(), result.power_w
