"""What a plan warns of."""

import numpy as np
from msgspec.structs import replace

from wattline.core.quantities import format_duration
from wattline.planning.layout import FleetLayout
from wattline.planning.plan_record import Bottleneck, FleetOption
from wattline.planning.question import PlanQuestion
from wattline.planning.trials import TrafficBench

_LONGEST_WAIT_S = 30.0
_FEW_REQUESTS = 100


def with_bounded_wait(question: PlanQuestion) -> tuple[PlanQuestion, list[str]]:
    """One replica meets any TPOT SLO at any load, if it may keep requests waiting for ever."""
    if question.slo.ttft_s or question.slo.deadline_s:
        return question, []
    note = f"with no --ttft or --deadline, first tokens are taken to be due within {_LONGEST_WAIT_S:g} s"
    return replace(question, slo=replace(question.slo, ttft_s=_LONGEST_WAIT_S)), [note]


def _longer_than(question: PlanQuestion, tokens: int) -> int:
    return int(np.sum(question.traffic.input_tokens + question.traffic.output_tokens > tokens))


def too_few(question: PlanQuestion) -> list[str]:
    if len(question.traffic) < _FEW_REQUESTS:
        return ["a trace this short says little of rare long requests and bursts; a longer one gives a surer plan"]
    return []


def too_long(question: PlanQuestion) -> list[str]:
    allowed = question.max_length or question.model.max_context
    if count := _longer_than(question, allowed):
        whose = "--max-length" if question.max_length else f"the context of {question.model.name}"
        return [f"requests longer than {whose} ({allowed:,} tokens) count as missed: there are {count:,}"]
    return []


def common_start(bench: TrafficBench, layout: FleetLayout, bottleneck: Bottleneck) -> list[str]:
    """What it does to the plan that a closed loop's first requests all come at once."""
    clients, trial = bench.traffic.concurrency or 1, bench.whole(layout)
    if not 1 < clients < len(bench.traffic):
        return []
    share, first_s = clients / len(bench.traffic), trial.served.ttft_s[: trial.traffic.concurrency]
    first = f"the clients' first requests come at once, and are {share:.1%} of this loop"
    if share > 1 - bench.slo.attainment:
        sizes = f"{first}, so the fleet is sized for that burst; for users who stay longer, raise --requests"
        return [sizes] * (bottleneck.target == "TTFT")
    if (longest_s := first_s.max(where=np.isfinite(first_s), initial=0.0)) > (bench.slo.ttft_s or np.inf):
        return [
            f"{first}. They wait up to {format_duration(longest_s)} for a first token, which the attainment allows; "
            f"to size for that burst, give --requests {clients}"
        ]
    return []


def uncalibrated(question: PlanQuestion, layout: FleetLayout) -> list[str]:
    if question.deployments and not question.deployment(layout.candidate.gpu, layout.candidate.config):
        measured = "; ".join(dict.fromkeys(each.subject.describe() for each in question.deployments[:3]))
        return [f"this configuration is predicted without a calibration: those given are of {measured}"]
    return []


def beyond_cache(question: PlanQuestion, best: FleetOption) -> list[str]:
    if (count := best.refused - _longer_than(question, question.max_length or question.model.max_context)) > 0:
        return [f"requests too long for this configuration's KV cache count as missed: there are {count:,}"]
    return []
