import numpy as np
import pytest
from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.planning.candidates import CandidateBuilder
from wattline.planning.layout import FleetLayout
from wattline.planning.question import Gpu, PlanQuestion
from wattline.planning.search import FleetSearch
from wattline.serving.sim.build import for_decode_pool
from wattline.serving.sim.simulate import Fleet, Pool, Slo, simulate
from wattline.workload.model import load_model
from wattline.workload.traffic_synthetic import parse_lengths, synthetic_traffic


def question(model="deepseek-r1", gpu="gb200", rate=60.0, requests=3000, **fields):
    lengths = parse_lengths("2000+-800", "prompts"), parse_lengths("200+-80", "outputs")
    traffic = synthetic_traffic(*lengths, rate_per_s=rate, requests=requests)
    return PlanQuestion(model=load_model(model), gpus=(Gpu.load(gpu),), traffic=traffic, slo=Slo(2.0, 0.05), **fields)


def tried(**fields):
    return [config for _, config in CandidateBuilder(question(requests=10, **fields)).configs()]


@pytest.mark.parametrize(
    ("model", "gpu", "ranks", "most_tp"),
    [
        ("deepseek-r1", "gb200", {4, 8, 16, 32, 64}, 16),
        ("deepseek-r1", "h200-sxm", {8, 16, 32}, 16),
        ("qwen3-30b-a3b", "h100-sxm", {2, 4, 8}, 8),
        ("qwen3-30b-a3b", "l40s", set(), 8),
        ("llama-3.1-70b", "gb200", set(), 8),
    ],
)
def test_wide_replicas_are_tried_where_they_can_win(model, gpu, ranks, most_tp):
    configs = tried(model=model, gpu=gpu)
    assert {config.dp for config in configs} - {1} == ranks
    assert max(config.tp for config in configs) == most_tp
    assert all(config.ep == config.gpus for config in configs if config.dp > 1)


def test_what_is_stated_is_all_that_is_tried():
    assert {(config.dp, config.tp) for config in tried(dp=(4,), tp=(2,))} == {(4, 2)}
    assert {config.dp for config in [*tried(tp=(8,)), *tried(dp=(1,))]} == {1}
    assert {config.speculation and config.speculation.tokens for config in tried(tp=(8,))} == {None, 1, 3}
    assert not any(config.speculation for config in tried(mtp=False))
    with pytest.raises(UserError, match="no experts"):
        tried(model="llama-3.1-8b", dp=(2,))


@pytest.fixture(scope="module")
def search():
    return FleetSearch(question(dp=(1, 8, 16), mtp=False, pp=(1,)))


def test_pools_are_chosen_unasked_where_they_save_and_hold_when_simulated_whole(search):
    best, *others = search.leaders()
    plain = next(layout for layout in others if not layout.prefill)
    assert best.prefill
    assert best.gpus() <= 0.9 * plain.gpus()
    pools = Pool(for_decode_pool(best.candidate.replica), best.replicas)
    fleet = Fleet(pools, Pool(best.prefill.candidate.replica, best.prefill.replicas))
    served = simulate(fleet, search.question.traffic, slowdown=best.cautious)
    assert search.question.slo.accepted(served).mean() >= 0.95


def test_pools_are_not_chosen_unasked_for_a_small_load_or_against_the_users_word():
    for fields in ({"rate": 2.0}, {"disaggregated": False}):
        found = FleetSearch(question("llama-3.1-8b", "h100-sxm", requests=500, tp=(1,), **fields)).leaders()
        assert not any(layout.prefill for layout in found)


def test_a_part_of_a_disaggregated_fleet_stands_for_the_whole(search):
    by_ranks = {each.config.dp: each for each in search.candidates}
    layout = FleetLayout(by_ranks[16], 1, FleetLayout(by_ranks[8], 5))
    part, whole = search.bench.sketch(layout), search.bench.whole(layout)
    assert (part.scale, whole.scale) == (16 / 3, 1)
    for name in ("ttft_s", "tpot_s"):
        ours, true = (np.median(getattr(trial.served, name)) for trial in (part, whole))
        assert ours == pytest.approx(true, rel=0.1)
    assert part.power_w == pytest.approx(whole.power_w, rel=0.05)


def test_the_first_guess_is_never_more_than_a_simulation_needs(search):
    for start in search._starts():
        if start.replicas > 2 and start.candidate.config.tp < 16:
            assert not search.bench.holds_in_window(replace(start, replicas=start.replicas - 1))
