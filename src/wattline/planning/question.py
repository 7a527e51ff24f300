"""What a plan is asked for."""

import math
import os
from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct, field

from wattline.core.errors import UserError
from wattline.core.text import printable
from wattline.passport.acceptance import judge
from wattline.passport.datasheets import bundled_name
from wattline.passport.record import Passport
from wattline.passport.store import load_passport
from wattline.planning.schedule.terms import ScheduleTerms
from wattline.serving.calibration.deployment import Deployment, find, subject_of
from wattline.serving.configuration import Configuration, Engine, Speculation
from wattline.serving.prices import Price, default_price
from wattline.serving.routing.static import Routing
from wattline.serving.sim.simulate import Slo
from wattline.workload.model import KvType, Model, Weights
from wattline.workload.traffic import Traffic, cut_or_repeated

Objective = Literal["cost", "energy", "throughput"]
Range = tuple[str, float | None, float, float]  # what it is, its value if given, and the least and most allowed
MAX_SEQUENCES = 4096
_LEAST_FIRST_SHARE, _LONGEST_LOOP = 0.005, 1_000_000  # of a loop, its clients' first requests; requests


def check_ranges(ranges: Sequence[Range]) -> None:
    for what, value, least, most in ranges:
        if value is not None and not least <= value <= most:
            raise UserError(f"{what} must be from {least:,g} to {most:,.12g}, not {value}")


def lasting(loop: Traffic, attainment: float) -> Traffic:
    """A closed loop of users who stay: so long that their common start takes at most half of the misses allowed."""
    rounds = math.ceil(round(1 / max((1 - attainment) / 2, _LEAST_FIRST_SHARE), 6))
    return cut_or_repeated(loop, max(len(loop), min(rounds * (loop.concurrency or 0), _LONGEST_LOOP)))


class Gpu(Struct, frozen=True, eq=False):
    name: str  # as the user gave it: a bundled name, or a passport's path
    passport: Passport
    price: Price

    @classmethod
    def load(cls, name: str, price: Price | None = None) -> Self:
        passport = load_passport(name)
        return cls(printable(name), passport, price or default_price(passport.product or passport.name))


def sound_gpus(gpus: Sequence[Gpu]) -> tuple[tuple[Gpu, ...], list[str]]:
    """Those that did not fail their assessment, or all if none is left; and a warning of each that failed."""
    failed = {gpu: checks[0] for gpu in gpus if gpu.passport.faults and (checks := judge(gpu.passport).having("fail"))}
    sound = tuple(gpu for gpu in gpus if gpu not in failed)
    so = "it is left out" if sound else "do not use that card: this is for a sound one of its speed"
    warnings = [f"{gpu.name} failed its assessment ({why.name}: {why.found}), so {so}" for gpu, why in failed.items()]
    return sound or tuple(gpus), warnings


def same_gpu(one: str, other: str) -> bool:
    """Whether two names, or two paths, are spellings of one."""
    return (bundled_name(one) or os.path.realpath(one)) == (bundled_name(other) or os.path.realpath(other))


class PrefillPool(Struct, frozen=True):
    replicas: int
    setup: Configuration


class Current(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The configuration in use today. What is not stated is as the search would have it."""

    replicas: int
    spares: int = 0
    gpu: str | None = None
    engine: Engine | None = None
    weights: Weights | None = None
    kv: KvType = "bf16"
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    max_sequences: int | None = None
    max_step_tokens: int = 8192
    graph_tokens: int | None = None
    memory_fraction: float | None = None
    prefix_cache: bool | None = None
    power_limit_w: float | None = None
    kv_offload_gib: float = 0.0
    plugin: bool = False
    routing: Routing | None = None
    speculation: Speculation | None = None
    prefill: PrefillPool | None = None  # of an earlier plan that was disaggregated
    price: float | Price | None = None  # a rent that is stated, or the price that an earlier plan was made with


CURRENT_SETTINGS = tuple(key for key in Current.__struct_fields__ if key in Configuration.__struct_fields__)


class PlanQuestion(Struct, frozen=True, kw_only=True, eq=False):
    """An empty tuple leaves that choice to the search, except that precision is never lowered unasked."""

    model: Model
    gpus: tuple[Gpu, ...]
    traffic: Traffic
    slo: Slo
    objective: Objective = "cost"
    engine: Engine = "vllm"
    engine_version: str | None = None  # none: a calibration's, or else the newest that was checked
    weights: tuple[Weights, ...] = ()
    kv: tuple[KvType, ...] = ()
    tp: tuple[int, ...] = ()
    pp: tuple[int, ...] = ()
    dp: tuple[int, ...] = ()
    power_limits_w: tuple[float, ...] = ()
    max_sequences: int | None = None
    max_step_tokens: int | None = None
    memory_fraction: float | None = None
    max_length: int | None = None
    routing: Routing = "round-robin"
    prefix_cache: bool = True
    kv_offload_gib: float = 0.0  # of host memory for each GPU
    speculation: Speculation | None = None
    plugin: bool = False  # try vLLM on Wattline's kernels
    mtp: bool = True  # try the model's own multi-token prediction
    disaggregated: bool | None = None  # also try prefill and decode on pools of their own; none: where that can win
    transfer_gbit_s: float = 400.0
    window_s: float = 300.0
    margin: float | None = None  # size for steps this much slower than predicted; none: the interval's slow end
    spares: int = 0  # replicas of each pool that may be down without missing the SLO
    max_gpus: int | None = None
    power_budget_w: float | None = None  # for the GPUs' power limits together
    current: Current | None = None
    switch_usd: float | None = None  # none: an hour of running both configurations
    horizon_s: float = 30 * 86400.0  # in which a change must repay that
    terms: ScheduleTerms = field(default_factory=ScheduleTerms)
    deployments: tuple[Deployment, ...] = ()  # calibrations, each used for the configurations that it was measured on

    def deployment(self, gpu: Gpu, config: Configuration) -> Deployment | None:
        return find(self.deployments, subject_of(self.model, gpu.passport, config)) if self.deployments else None

    def __post_init__(self) -> None:
        slo, speculation, current = self.slo, self.speculation, self.current
        if slo.ttft_s is slo.tpot_s is slo.deadline_s is slo.itl_s is None:
            raise UserError("give an SLO: one or more of --ttft, --tpot, --itl and --deadline, as in --ttft 500ms")
        if self.disaggregated and self.traffic.concurrency:
            raise UserError("--split-pools needs a request rate or a trace, not a concurrency")
        if self.disaggregated and self.engine == "wattline":
            raise UserError("Wattline's engine does not disaggregate; drop --split-pools, or choose another --engine")
        if self.kv_offload_gib and (self.disaggregated or self.engine == "wattline" or not self.prefix_cache):
            raise UserError("--kv-offload does not go with --split-pools, --no-prefix-cache or Wattline's engine")
        if self.kv_offload_gib and not self.traffic.prefixes:
            raise UserError(
                "--kv-offload keeps prefixes, and this traffic has none; give --turns, or a trace with hash_ids"
            )
        if self.routing == "predictive" and (self.disaggregated or self.traffic.concurrency):
            raise UserError("--routing predictive needs a request rate or a trace, and does not go with --split-pools")
        if current and current.prefill and self.traffic.concurrency:
            raise UserError("the --current plan is disaggregated, which needs a request rate or a trace")
        if speculation and max(self.pp, default=1) > 1:
            raise UserError("the engines do not speculate in a pipeline; drop either --speculate or --pp")
        if speculation and speculation.draft and speculation.draft.vocab != self.model.vocab:
            raise UserError(f"--draft must have the vocabulary of {self.model.name}; use a smaller model of its family")
        ranges: list[Range] = [
            ("--attainment", slo.attainment, 0.01, 1),
            *(("--tp", tp, 1, 16) for tp in self.tp),
            *(("--pp", pp, 1, 64) for pp in self.pp),
            *(("--dp", dp, 1, 128) for dp in self.dp),
            *(("--power-limit", watts, 10, 1e5) for watts in self.power_limits_w),
            ("--max-sequences", self.max_sequences, 1, MAX_SEQUENCES),
            ("--max-step-tokens", self.max_step_tokens, max(self.max_sequences or 0, 64), 2**17),
            ("--memory-fraction", self.memory_fraction, 0.05, 0.99),
            ("--margin", self.margin, 0, 1),
            ("--max-length", self.max_length, 2, self.model.max_context),
            ("--speculate", speculation.tokens if speculation else None, 1, 16),
            ("--transfer-gbit", self.transfer_gbit_s, 0.1, 1e6),
            ("--window", self.window_s, 1, math.inf),
            ("--spares", self.spares, 0, 10_000),
            ("--max-gpus", self.max_gpus, 1, 1e6),
            ("--power-budget", self.power_budget_w, 1, 1e10),
            ("--switch-cost", self.switch_usd, 0, 1e12),
        ]
        if current:
            ranges += [(f"{key} of --current", getattr(current, key), 1, 128) for key in ("tp", "pp", "ep", "dp")]
            ranges += [
                ("replicas of --current", current.replicas, 1, 100_000),
                ("spares of --current", current.spares, 0, 10_000),
                ("max_sequences of --current", current.max_sequences, 1, MAX_SEQUENCES),
                ("max_step_tokens of --current", current.max_step_tokens, current.max_sequences or 1024, 2**17),
                ("graph_tokens of --current", current.graph_tokens, 1, 2**17),
                ("memory_fraction of --current", current.memory_fraction, 0.05, 1),
            ]
        check_ranges(ranges)
