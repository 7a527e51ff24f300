"""Fleets with prefill and decode on pools of their own: which pairs of pools to try, and the size of the first."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from wattline.planning.candidates import CandidateBuilder, ReplicaCandidate
from wattline.planning.layout import FleetLayout
from wattline.planning.question import Gpu, PlanQuestion
from wattline.planning.trials import MOST_REPLICAS, TrafficBench
from wattline.serving.configuration import Configuration, over_pcie
from wattline.serving.sim.simulate import Floats, Slo


def may_disaggregate(question: PlanQuestion, gpu: Gpu) -> bool:
    """Unasked, only on GPUs with NVLink, whose servers can be expected to have the RDMA network that it needs."""
    if question.disaggregated is not None:
        return question.disaggregated
    unable = question.traffic.concurrency or question.engine == "wattline" or question.routing == "predictive"
    return not (unable or over_pcie(gpu.passport.card.peer_link))


class PoolPairs:
    """Each configuration as a decode pool, behind the cheapest prefill pool of its GPU and precision."""

    def __init__(self, question: PlanQuestion, bench: TrafficBench, work: Floats, computed_share: float) -> None:
        self._bench, self._window_s, self._work, self._computed_share = bench, question.window_s, work, computed_share
        self._prompts: TrafficBench | None = None
        self._families: dict[ReplicaCandidate, list[FleetLayout]] = {}  # of a decode pool, the prefill pools to try
        self._sized: dict[tuple[ReplicaCandidate, float], FleetLayout | None] = {}
        self._best_sizes: dict[tuple[object, ...], tuple[int, int, int]] = {}

    def starts(self, builder: CandidateBuilder, tried: list[tuple[Gpu, Configuration]]) -> Iterator[FleetLayout]:
        """With about the fewest replicas that could keep up."""
        question, families = builder.question, defaultdict(list)
        for gpu, config in tried:
            pool = builder.build_roomy(gpu, config, True) if config.pp == 1 and not config.kv_offload_gib else None
            if pool and self._bench.share_within(pool.replica.max_length) >= question.slo.attainment:
                families[gpu, *_precision(config), config.speculation].append(pool)
        for family in families.values():  # both pools load the drafter, whose cache is sent with the rest
            prefills = sorted((self._least(question, each, "prefill") for each in family), key=FleetLayout.gpus)
            for candidate in family:
                self._families[candidate] = prefills
                yield replace(self._least(question, candidate, "decode"), prefill=prefills[0])

    def with_prefill(self, start: FleetLayout) -> FleetLayout | None:
        """With the fewest GPUs that give first tokens in time."""
        prefills, slowdown = self._families[start.candidate], start.cautious
        if (key := (prefills[0].candidate, slowdown)) not in self._sized:
            # Drafting and margins change how many it takes, and hardly which is best.
            kind = start.candidate.gpu, *_precision(start.candidate.config)
            known = [each for each in prefills if _sizes(each) == self._best_sizes.get(kind)]
            best = self._sized[key] = self._fewest_gpus(known, slowdown) or self._fewest_gpus(prefills, slowdown)
            if best:
                self._best_sizes[kind] = _sizes(best)
        return replace(start, prefill=prefill) if (prefill := self._sized[key]) else None

    def _fewest_gpus(self, starts: list[FleetLayout], slowdown: float) -> FleetLayout | None:
        best = None
        for start in starts:
            most = (best.gpus() - 1) // start.candidate.config.gpus if best else MOST_REPLICAS
            slowed = replace(start, candidate=replace(start.candidate, margin=max(slowdown, start.cautious) - 1))
            if most >= start.replicas and (sized := self._prompt_bench().size(slowed, most)):
                best = replace(start, replicas=sized.replicas)
        return best

    def _least(self, question: PlanQuestion, candidate: ReplicaCandidate, phase: str) -> FleetLayout:
        layout, sample = FleetLayout(candidate, 1, routing=question.routing), self._bench.sample
        if phase == "prefill":
            busy_s = candidate.prefill_s(sample) * self._computed_share
        else:
            busy_s = candidate.decode_s(sample, (question.slo.tpot_s or math.inf) / layout.cautious)
        return replace(layout, replicas=self._bench.least_replicas(busy_s * layout.cautious))

    def _prompt_bench(self) -> TrafficBench:
        """The prefill pool may use half of the misses allowed, and without a TTFT SLO a quarter of the deadline."""
        if self._prompts is None:
            traffic, slo = self._bench.traffic, self._bench.slo
            ttft_s = slo.ttft_s or (slo.deadline_s or self._window_s / 5) / 4
            prompts = replace(traffic, output_tokens=np.ones_like(traffic.output_tokens))
            slo = Slo(ttft_s, attainment=(1 + slo.attainment) / 2)
            self._prompts = TrafficBench(
                prompts, slo, self._work, self._window_s, before_trial=self._bench.before_trial
            )
        return self._prompts


def _precision(config: Configuration) -> tuple[object, ...]:
    """What two pools have in common."""
    return config.weights, config.kv, config.power_limit_w


def _sizes(layout: FleetLayout) -> tuple[int, int, int]:
    config = layout.candidate.config
    return config.dp, config.tp, config.ep
