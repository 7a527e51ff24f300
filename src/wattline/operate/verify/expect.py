"""What a plan's fleet is predicted to do with the very requests that were measured."""

import heapq
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.core.estimate import Estimate
from wattline.operate.verify.figures import PER_TOKEN, RunPrice, Timings, per_token
from wattline.operate.verify.record import Figure, PredictionBasis, Verification
from wattline.passport.record import Passport
from wattline.passport.store import load_passport
from wattline.planning.appraise import spanning
from wattline.planning.plan_folder import planned_gpu
from wattline.planning.plan_record import FleetOption, Plan, read_plan
from wattline.serving.calibration.accuracy import Trust, trust
from wattline.serving.calibration.deployment import Deployment, Subject, find, newest_version, subject_of
from wattline.serving.configuration import Configuration
from wattline.serving.prices import rented
from wattline.serving.sim.build import build_replica, for_decode_pool, typical_lengths
from wattline.serving.sim.replica import Replica
from wattline.serving.sim.simulate import Fleet, Pool, PreparedTraffic, Served, simulate
from wattline.workload.traffic import Traffic


class Expectation(Struct, frozen=True, eq=False):
    """A plan's best fleet as it stands behind the endpoint: `option.replicas` all serve."""

    plan: Plan
    folder: Path
    option: FleetOption
    passport: Passport
    share: float = 1.0  # of the plan's traffic that falls to these replicas
    deployments: tuple[Deployment, ...] = ()
    counted: bool = False  # the user has said how many replicas serve

    @classmethod
    def load(cls, path: Path, gpu: str | None = None, replicas: int | None = None) -> Self:
        """By default the spares serve too, as the plan's launch lines start them."""
        plan, folder = read_plan(path), path if path.is_dir() else path.parent
        if (best := plan.best) is None:
            raise UserError(f"{path} found no configuration that meets its SLO, so there is nothing to verify")
        if replicas is not None and (best.prefill or not 1 <= replicas <= 100_000):
            raise UserError("--replicas must be from 1 to 100,000, and the plan must not be disaggregated")
        try:
            passport = load_passport(gpu or planned_gpu(path, best))
        except UserError as error:
            raise UserError(f"{error}{'' if gpu else '. If the passport of the plan has moved, give --gpu'}") from None
        serving = replicas or best.replicas + best.spares
        prefill = best.prefill and replace(best.prefill, replicas=best.prefill.replicas + best.spares)
        gpus = serving * best.setup.gpus + (prefill.replicas * prefill.setup.gpus if prefill else 0)
        option = replace(best, gpu=gpu or best.gpu, replicas=serving, spares=0, prefill=prefill, gpus=gpus)
        return cls(plan, folder, option, passport, min(serving / best.replicas, 1.0), counted=bool(replicas))

    def as_reported(self, replicas: int) -> Self:
        """With the replicas that report metrics. Expert-parallel ranks and disaggregated pools cannot be counted so."""
        if self.counted or self.option.prefill or self.option.setup.ep > 1:
            return self
        return replace(self, option=replace(self.option, replicas=replicas, gpus=replicas * self.option.setup.gpus))

    def is_served_as(self, names: Iterable[str]) -> bool:
        """Whether a name holds the model's, as meta-llama/Llama-3.1-8B-Instruct holds llama-3.1-8b."""
        model = self.plan.model
        own = {_letters(name.rstrip("/").rpartition("/")[2]) for name in (model.name, model.source)} - {""}
        return any(each in _letters(name) for name in names for each in own)

    def as_served(self, result: Verification, traffic: Traffic) -> Self:
        """With the lengths that the server did take, and its version; if it states none, the one last calibrated."""
        config, prefill, version = self.option.setup, self.option.prefill, result.engine_version
        if result.engine not in (None, config.engine) or not version:
            version = newest_version(self.deployments, config.engine, self.plan.model) or config.engine_version
        answered = np.array(result.requests.outcome) == "ok" if result.requests else True
        longest = int(np.max(traffic.input_tokens + traffic.output_tokens, where=answered, initial=0))

        def served(config: Configuration) -> Configuration:
            return replace(config, engine_version=version, max_length=max(config.max_length, longest))

        prefill = prefill and replace(prefill, setup=served(prefill.setup))
        plan = replace(self.plan, target=replace(self.plan.target, itl_s=result.target.itl_s))  # to simulate gaps
        return replace(self, plan=plan, option=replace(self.option, setup=served(config), prefill=prefill))

    @property
    def limits_w(self) -> list[float]:
        """Of each GPU in the fleet."""
        pools = (pool for pool in (self.option, self.option.prefill) if pool)
        own_w = self.passport.card.power_limit_w
        return [pool.setup.power_limit_w or own_w for pool in pools for _ in range(pool.replicas * pool.setup.gpus)]

    def subject(self, config: Configuration | None = None) -> Subject:
        return subject_of(self.plan.model, self.passport, config or self.option.setup)

    def replica(self, traffic: Traffic, config: Configuration | None = None) -> Replica:
        """Without any calibration."""
        config = config or self.option.setup
        replica = build_replica(
            self.plan.model, self.passport.card, config, typical_lengths(traffic, config.max_length)
        )
        if replica.max_length == 0:
            raise UserError(f"{self.plan.model.name} does not fit on {self.option.gpu} with {config.describe()}")
        return replica

    def fleet(self, traffic: Traffic, at_once: int) -> tuple[Fleet, Trust]:
        """Calibrated where it can be. `at_once` is the most requests that the whole fleet held."""
        option = self.option

        def pool(config: Configuration, count: int) -> tuple[Replica, Trust]:
            replica = self.replica(traffic, config)
            trusted = trust(self.plan.model, self.passport, config, disaggregated=bool(option.prefill))
            if deployment := find(self.deployments, self.subject(config)):
                sequences = min(at_once / count, config.max_sequences)
                factors = deployment.factors_now(self.plan.model, self.passport.card, config)
                typical = typical_lengths(traffic, config.max_length)
                return deployment.correct(factors, replica, trusted, typical, sequences)
            return replica, trusted

        replica, trusted = pool(option.setup, option.replicas)
        if option.prefill is None:
            return Fleet(Pool(replica, option.replicas), routing=option.routing, slo=self.plan.target), trusted
        first = Pool(pool(option.prefill.setup, option.prefill.replicas)[0], option.prefill.replicas)
        return Fleet(
            Pool(for_decode_pool(replica), option.replicas), first, option.routing, slo=self.plan.target
        ), trusted


def bill_of(expected: Expectation | None, usd_per_hour: float | None) -> RunPrice | None:
    if usd_per_hour is not None:
        return RunPrice(1, rented(usd_per_hour))
    return RunPrice(expected.option.gpus, expected.option.price) if expected else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def most_at_once(result: Verification) -> int:
    if result.requests:
        return Timings.measured(result.requests, result.target).most_at_once
    measured = result.measured
    total_s = ((measured.ttft_ms or 0.0) + (measured.tpot_ms or 0.0) * measured.output_tokens) / 1e3
    mean = (measured.rate_per_s or 0.0) * total_s  # by Little's law
    return measured.concurrency or math.ceil(mean + 2 * math.sqrt(mean)) or 1


def run_time_s(served: Served, traffic: Traffic, result: Verification) -> float:
    """A real client also waits out the network before it sends again."""
    if not traffic.concurrency:
        return max(served.duration_s, _window_s(traffic, result), 1e-9)
    free_s = [0.0] * traffic.concurrency
    for total_s in served.total_s[np.isfinite(served.total_s)].tolist():
        heapq.heapreplace(free_s, free_s[0] + total_s + (result.measured.network_ms or 0.0) / 1e3)
    return max(*free_s, 1e-9)


def _window_s(traffic: Traffic, result: Verification) -> float:
    """An observed window with its idle ends, shortened or drawn out as its traffic was."""
    return (result.mode == "observe") * result.measured.duration_s * len(traffic) / max(result.measured.requests, 1)


def _counted_time_s(served: Served, traffic: Traffic, result: Verification) -> float:
    """That tokens are counted over. Production does not stop for its last answers, so only a backlog adds to it."""
    if result.mode != "observe":
        return run_time_s(served, traffic, result)
    first_s = (traffic.arrival_s + served.ttft_s)[np.isfinite(served.ttft_s)]
    return max(_window_s(traffic, result), float(np.ptp(first_s)) if len(first_s) else 0.0, 1e-9)


def simulated_figures(
    served: Served, traffic: Traffic, result: Verification, power_w: float, bill: RunPrice | None
) -> dict[str, float]:
    timings = Timings.simulated(served, traffic, result.target, result.measured.network_ms or 0.0)
    duration_s, tokens = _counted_time_s(served, traffic, result), timings.accepted_tokens
    costs = per_token(Estimate.within(tokens, 0), duration_s, Estimate.within(power_w * duration_s, 0), bill)
    values = {name: each.value for name, each in costs.items()}
    return timings.latencies() | {"attainment": float(timings.accepted.mean())} | values


def with_prediction(
    result: Verification, traffic: Traffic, expected: Expectation, bill: RunPrice | None
) -> Verification:
    """Like a replay, the simulation starts with an empty server and ends with the last answer."""
    fleet, trusted = expected.fleet(traffic, most_at_once(result))
    calibration = find(expected.deployments, expected.subject())
    load, slow = PreparedTraffic(traffic), math.exp(trusted.time_spread)
    runs = [simulate(fleet, load, slowdown=slowdown) for slowdown in (1.0, 1 / slow, slow)]
    idle_w = sum(pool.gpus * pool.replica.idle_w for pool in fleet.pools)
    usual_w = idle_w + runs[0].tally.joules / run_time_s(runs[0], traffic, result)
    ends = []
    for served, end in zip(runs, (0, -1, 1), strict=True):
        # As in a plan, less power goes with faster steps, so that energy's interval holds both errors.
        power_w = min(usual_w * math.exp(end * trusted.power_spread), sum(expected.limits_w))
        ends.append(simulated_figures(served, traffic, result, power_w, bill))

    figures = {}
    for name in dict.fromkeys([*result.figures, *PER_TOKEN]):
        values_at = [end[name] for end in ends if name in end]
        if values_at and name.startswith("ttft") and (traffic.concurrency or calibration):
            values_at += [values_at[0] * math.exp(way * trusted.ttft_spread) for way in (-1, 1)]
        elif values_at and name.startswith("tpot") and traffic.concurrency:
            values_at += [values_at[0] * math.exp(way * trusted.tpot_spread) for way in (-1, 1)]
        # Where an end of the interval accepts no request, a cost for each accepted token has no upper bound.
        known = all(name in end for end in ends)
        figures[name] = beside(result, name, spanning(values_at, trusted.basis) if known else None)
    prediction = PredictionBasis(
        model=expected.plan.model.name,
        fleet=expected.option.describe(),
        preemptions=runs[0].tally.preemptions,
        prefix_hit_share=runs[0].tally.reused_tokens / float(traffic.input_tokens.sum()),
        caveats=trusted.caveats,
        calibration=calibration,
    )
    warnings = list(result.warnings)
    if expected.deployments and not calibration:
        warnings.append(f"no stored calibration is of {expected.subject().describe()}, so none was used")
    return replace(result, figures=figures, prediction=prediction, warnings=tuple(warnings))


def beside(result: Verification, name: str, predicted: Estimate | None) -> Figure:
    measured, bucketed = result.figure(name), result.requests is None and bool(re.search(r"_p\d+_ms$", name))
    if measured is None or predicted is None:
        return Figure(measured, predicted)
    if bucketed and measured.low < measured.high:  # the truth may be anywhere in there, so only the least miss is known
        nearest = min(max(predicted.value, measured.low), measured.high)
        least = None if measured.holds(predicted.value) else predicted.value / nearest - 1
        return Figure(measured, predicted, least, predicted.holds(nearest))
    error = predicted.value / measured.value - 1 if measured.value else None
    return Figure(measured, predicted, error, predicted.holds(measured.value))
