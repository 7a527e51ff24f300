import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from wattline.api.planning_options import parse_current
from wattline.core.errors import UserError
from wattline.core.outputs import write_json
from wattline.operate.verify.expect import Expectation
from wattline.operate.verify.figures import Timings
from wattline.operate.verify.traffic import TrafficSpec, choose
from wattline.passport.record import Faults
from wattline.physics.card import Cooling, Stage
from wattline.planning.layout import FleetLayout
from wattline.planning.plan_record import read_plan
from wattline.planning.planner import make_plan
from wattline.planning.question import Current, Gpu, PlanQuestion, lasting
from wattline.planning.search import FleetSearch
from wattline.planning.trials import fewest
from wattline.report.plan_html import plan_html
from wattline.serving.cases import ServeCase, predict_serve
from wattline.serving.configuration import Speculation
from wattline.serving.prices import owned, rented
from wattline.serving.sim.simulate import Slo, simulate
from wattline.workload.model import load_model
from wattline.workload.traffic import Traffic
from wattline.workload.traffic_synthetic import LengthDistribution, synthetic_traffic

SAMPLE = Path(__file__).parents[1] / "samples" / "plan-v1.json"
CALL = ("plan", "llama-3.1-8b", "--gpu", "h100-sxm", "--tp", "1", "--ttft", "1s", "--tpot", "30ms")


def requests(rate_per_s, count=400):
    return synthetic_traffic(
        LengthDistribution.uniform(500, 3000),
        LengthDistribution.uniform(20, 100),
        rate_per_s=rate_per_s,
        requests=count,
    )


def question(**changes):
    usual = {"model": load_model("llama-3.1-8b"), "gpus": (Gpu.load("h100-sxm"),), "tp": (1, 2)}
    return PlanQuestion(**usual | {"traffic": requests(30), "slo": Slo(1.0, 0.03)} | changes)


@pytest.fixture(scope="module")
def plan():
    return make_plan(question(), curves=True)


@pytest.fixture
def trace(tmp_path):
    traffic = requests(20, 250)
    rows = list(zip(traffic.arrival_s.round(3), traffic.input_tokens, traffic.output_tokens, strict=True))
    lines = [f"2025-03-14 12:00:{s:06.3f},{i},{o}" for s, i, o in rows]
    (tmp_path / "trace.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]) + "\n")
    return tmp_path / "trace.csv"


@given(st.integers(1, 300), st.integers(1, 400), st.integers(1, 200))
def test_fewest_finds_the_threshold_from_any_guess(needed, guess, most):
    assert fewest(lambda count: count >= needed, guess, most) == (needed if needed <= most else None)


def test_the_best_holds_at_the_cautious_end_and_no_untuned_fleet_is_cheaper(plan):
    assert min(plan.best.attainment.low, plan.best.window_attainment.low) >= 0.95
    assert plan.gpus_as_predicted <= plan.best.gpus <= min(option.gpus for option in plan.runners_up)
    search = FleetSearch(question())
    cheaper = [
        FleetLayout(s, n)
        for s in search.candidates
        for n in range(1, plan.best.gpus)
        if n * s.config.gpus < plan.best.gpus
    ]
    assert cheaper
    assert not any(map(search.bench.holds, cheaper))


def test_costs_and_energy_add_up(plan):
    best, traffic = plan.best, requests(30)
    tokens_per_s = best.attainment.value * traffic.output_tokens.sum() / traffic.duration_s
    assert best.usd_per_hour.value == 3.0 * best.gpus
    assert best.usd_per_million_accepted_tokens.value == pytest.approx(1e6 * best.gpus * 3 / 3600 / tokens_per_s, 0.02)
    assert best.joules_per_accepted_token.value == pytest.approx(best.power_w.value / tokens_per_s, 0.02)
    assert 120 * best.gpus < best.power_w.low < best.power_w.high <= best.power_limit_w
    assert owned(35064, 4, 0.1, 1.5).usd(2, 3600, 3.6e6) == pytest.approx(2 * 1.0 + 0.15)


def test_service_falls_off_at_the_cliff(plan):
    cliff = plan.cliff.load
    assert 1 <= cliff.low < cliff.value < cliff.high
    assert all(p.attainment.value >= 0.95 for p in plan.load_curve if p.load < 0.9 * cliff.value)
    assert all(p.attainment.value < 0.95 for p in plan.load_curve if p.load > 1.1 * cliff.value)
    assert any("fp8" in relief.change for relief in plan.binding.reliefs)


@pytest.mark.parametrize(
    ("model", "lengths", "slo", "changes", "limits"),
    [
        ("llama-3.1-8b", (4000, 10), Slo(1.0), {}, ("compute", "power")),
        ("llama-3.1-8b", (50, 500), Slo(tpot_s=0.012), {}, ("bandwidth",)),
        ("qwen3-32b", (2000, 1000), Slo(5.0), {}, ("capacity",)),
        ("llama-3.1-8b", (50, 500), Slo(2.0), {"max_sequences": 8}, ("concurrency",)),
    ],
)
def test_the_binding_limit_follows_the_load(model, lengths, slo, changes, limits):
    traffic = synthetic_traffic(*lengths, rate_per_s=1, requests=250)
    found = make_plan(question(model=load_model(model), traffic=traffic, slo=slo, tp=(1,), **changes))
    assert found.binding.limit in limits


def test_a_fleet_is_sized_for_the_busy_minute_not_the_average():
    quiet, busy = requests(2, 6000), requests(30, 250)
    arrival_s = np.concatenate([quiet.arrival_s, quiet.duration_s + busy.arrival_s])
    lengths = (np.concatenate([getattr(t, side) for t in (quiet, busy)]) for side in ("input_tokens", "output_tokens"))
    found = make_plan(question(traffic=Traffic(arrival_s, *lengths), tp=(1,), window_s=10.0))
    assert found.window.start_s > quiet.duration_s - 10
    assert found.best.gpus > 1  # though one would serve 96% of all requests in time


@pytest.mark.parametrize("slo", [Slo(deadline_s=3600.0), Slo(tpot_s=0.2)], ids=["lenient", "TPOT alone"])
def test_a_fleet_keeps_up_with_a_steady_rate_however_long_requests_may_wait(slo):
    traffic = synthetic_traffic(8000, 10, rate_per_s=7)
    found = make_plan(question(traffic=traffic, slo=slo, tp=(1,)))
    prompt_s = (
        FleetSearch(question(traffic=traffic, tp=(1,))).candidates[0].replica.seconds.mixed(0, 0, 0, 8000, 8000**2 / 2)
    )
    assert 7 * prompt_s < found.best.gpus <= 2 * 7 * prompt_s
    assert found.cliff.rate_per_s.value == pytest.approx(found.best.gpus / prompt_s, rel=0.15)
    assert found.binding.target == "throughput"
    assert any("due within 30 s" in warning for warning in found.warnings) == (slo.deadline_s is None)


def test_long_outputs_are_simulated_until_the_cache_has_filled():
    traffic = synthetic_traffic(100, 8000, rate_per_s=1)
    found = make_plan(question(traffic=traffic, slo=Slo(2.0, 0.05), tp=(1,)))
    response_s, best = found.best.total_ms.p50.value / 1e3, found.best
    assert traffic.duration_s > 10 * response_s
    assert found.binding.limit == "capacity"
    assert best.power_w.value == pytest.approx(8000 * best.joules_per_accepted_token.value, rel=0.01)


def test_an_slo_that_no_number_of_clients_breaks_has_no_cliff():
    traffic = synthetic_traffic(10, 2, concurrency=500)
    assert make_plan(question(traffic=traffic, slo=Slo(deadline_s=1e6), tp=(1,))).cliff is None


def test_the_cheaper_gpu_wins_and_precision_is_never_lowered_unasked(plan):
    gpus = Gpu.load("h100-sxm", rented(9.0)), Gpu.load("h200-sxm", rented(1.0))
    assert make_plan(question(gpus=gpus, tp=(1,))).best.gpu == "h200-sxm"
    assert {(option.setup.weights, option.setup.kv) for option in (plan.best, *plan.runners_up)} == {("bf16", "bf16")}
    quantized = make_plan(question(weights=("bf16", "fp8"), tp=(1,)))
    assert quantized.best.setup.weights == "fp8"
    assert quantized.best.gpus <= plan.best.gpus


def test_a_badly_cooled_card_is_slower_draws_what_it_can_shed_and_says_so(plan):
    sound = Gpu.load("h100-sxm")
    card = replace(sound.passport.card, die=Cooling(27.0, (Stage(0.15, 100.0),), 87.0), memory=None)  # sheds 400 W
    faults = Faults(values_checked=100, wrong_values=1)
    clogged = replace(sound, passport=replace(sound.passport, card=card, faults=faults))
    found = make_plan(question(gpus=(clogged,), tp=(1,)))
    assert found.cliff.rate_per_s.value / found.best.gpus < 0.9 * plan.cliff.rate_per_s.value / plan.best.gpus
    assert found.best.power_w.high <= 400.001 * found.best.gpus
    assert (found.binding.limit, found.best.trust.basis) == ("thermal", "extrapolated")
    assert any("cooling" in relief.change for relief in found.binding.reliefs)
    assert "failed its assessment" in found.warnings[0]
    assert "heat slows this card" in found.warnings[1]
    assert not plan.warnings


def test_a_card_that_failed_its_assessment_is_not_chosen_over_a_sound_one():
    sound = Gpu.load("h100-sxm")
    failed = Gpu("cheap", replace(sound.passport, faults=Faults(values_checked=100, wrong_values=1)), rented(0.5))
    found = make_plan(question(gpus=(failed, sound), tp=(1,), traffic=requests(1, 100)))
    assert found.best.gpu == "h100-sxm"
    assert "cheap failed its assessment" in found.warnings[0]


def test_objectives_budgets_and_spares(plan):
    frugal = make_plan(question(objective="energy", tp=(1,))).best
    assert frugal.joules_per_accepted_token.value <= 1.02 * plan.best.joules_per_accepted_token.value
    full = make_plan(question(objective="throughput", max_gpus=8, spares=1, tp=(1,)))
    assert (full.best.gpus, full.best.replicas) == (8, 7)
    assert full.cliff.load.value > 1.5 * plan.cliff.load.value
    budget_w = plan.best.power_limit_w - 100
    capped = make_plan(question(power_budget_w=budget_w, tp=(1,))).best
    assert capped.power_limit_w <= budget_w
    assert capped.trust.basis == "extrapolated"


def test_a_fleet_far_larger_than_its_traffic_has_its_cliff_in_proportion():
    search = FleetSearch(question(tp=(1,)))
    few, many = (search.bench.cliff(FleetLayout(search.candidates[0], replicas)) for replicas in (4, 400))
    assert many == pytest.approx(100 * few, rel=0.2)


def test_disaggregation_wins_a_tight_tpot_beside_long_prompts():
    traffic = synthetic_traffic(8000, LengthDistribution.uniform(20, 60), rate_per_s=4, requests=250)
    found = make_plan(question(traffic=traffic, slo=Slo(3.0, 0.02), tp=(1,), engine="sglang", disaggregated=True))
    assert found.best.prefill
    assert found.best.gpus == found.best.replicas + found.best.prefill.replicas
    assert [line.partition("disaggregation-mode ")[2][:7] for line in found.launch if "model-path" in line] == [
        "prefill",
        "decode ",
    ]


LOOP = ("--concurrency", 40, "--input-tokens", 1000, "--output-tokens", 100)


def test_a_closed_loop_has_the_percentiles_that_predict_and_verify_give_it(wattline, tmp_path):
    call = (*CALL, "--ttft", "1h", "--tpot", "1s", *LOOP, "--requests", 120, "--out", tmp_path, "--json")
    best = wattline(*call).json["best"]
    case = ServeCase(gpu="h100-sxm", model="llama-3.1-8b", concurrency=40, input_tokens=1000, output_tokens=100)
    predicted = predict_serve(replace(case, engine_version=best["setup"]["engine_version"], requests=120))
    expected = Expectation.load(tmp_path)
    sent = choose(TrafficSpec(), expected)
    assert (len(sent), sent.concurrency) == (120, 40)
    verified = Timings.simulated(simulate(expected.fleet(sent, 40)[0], sent), sent, Slo()).latencies()
    for name, percent in itertools.product(("ttft", "tpot"), ("p50", "p95", "p99")):
        planned = best[f"{name}_ms"][percent]["value"]
        assert planned == pytest.approx(predicted.percentiles_ms[f"{name}_{percent}"].value, rel=1e-3)
        assert planned == pytest.approx(verified[f"{name}_{percent}_ms"], rel=1e-3)
    assert best["ttft_ms"]["p99"]["value"] > 1.2 * best["ttft_ms"]["p50"]["value"]
    assert best["joules_per_accepted_token"]["value"] == pytest.approx(predicted.joules_per_token.value, rel=1e-3)


def test_users_who_stay_are_not_sized_by_their_first_burst_unless_the_loop_is_short(wattline):
    staying, short = (
        wattline(*CALL, "--ttft", "600ms", *LOOP, *more, "--json").json for more in ((), ("--requests", 80))
    )
    best, cliff = staying["best"], staying["cliff"]
    assert (staying["requests"], best["gpus"]) == (1600, 1)
    assert 0.95 <= best["attainment"]["low"] < 1
    assert best["ttft_ms"]["p95"]["value"] < 600 < best["ttft_ms"]["p99"]["value"]
    assert "give --requests 40" in staying["warnings"][0]
    assert cliff["rate_per_s"] is None
    assert cliff["clients"]["low"] >= 40
    assert short["best"]["gpus"] > 1
    assert any("sized for that burst" in warning for warning in short["warnings"])


def test_clients_with_nothing_to_send_are_not_counted(wattline):
    assert wattline(*CALL, *LOOP, "--requests", 7, "--json").json["traffic"]["concurrency"] == 7


def test_a_loops_cliff_is_where_a_loop_of_as_many_rounds_fails():
    def loop(clients):
        return question(traffic=synthetic_traffic(1000, 100, concurrency=clients, requests=10 * clients), tp=(1,))

    search = FleetSearch(loop(8))
    layout = FleetLayout(search.candidates[0], 1)
    edge = 8 * search.bench.cliff(layout)
    below, above = (FleetSearch(loop(round(share * edge))).bench.whole(layout) for share in (0.85, 1.15))
    assert below.attainment >= 0.95 > above.attainment


@pytest.mark.parametrize(("attainment", "rounds"), [(0.5, 8), (0.95, 40), (0.99, 200), (1.0, 200)])
def test_a_stricter_attainment_gets_a_longer_loop(attainment, rounds):
    assert len(lasting(synthetic_traffic(10, 10, concurrency=50), attainment)) == 50 * rounds


@pytest.mark.parametrize(
    ("changes", "why", "remedy"),
    [
        ({"slo": Slo(0.001)}, "a replica to each request", "Set --ttft above"),
        ({"model": load_model("llama-3.1-70b"), "tp": (1,), "pp": (1,)}, "does not fit", "--tp 8"),
        ({"max_length": 1000}, "longer than the 1,000 tokens", "lower --attainment"),
        ({"max_gpus": 1}, "smallest fleet", "Raise --max-gpus"),
        ({"power_budget_w": 300.0, "tp": (1,)}, "least power", "Raise --power-budget"),
    ],
)
def test_no_plan_says_why_and_what_would_help(changes, why, remedy):
    found = make_plan(question(**changes))
    assert found.best is None
    assert why in found.why_not[0]
    assert remedy in found.would_help[0]
    assert "Nothing meets the SLO" in plan_html(found)


@pytest.mark.parametrize(
    ("replicas", "switch_usd", "verdict"),
    [(1, None, "Switch: at the cautious end"), (9, None, "Switch: saving"), (9, 1e6, "Stay: saving")],
)
def test_a_change_is_weighed_against_its_cost(replicas, switch_usd, verdict):
    found = make_plan(question(current=Current(replicas=replicas), switch_usd=switch_usd, tp=(1,)))
    assert found.switch.verdict.startswith(verdict)
    assert found.switch.saving_usd_per_hour == pytest.approx(3.0 * (replicas - found.best.gpus))


def test_a_stale_passport_is_warned_of():
    stale = Gpu.load(str(SAMPLE.with_name("passport-v1-in-service.json")))
    found = make_plan(question(gpus=(stale,), tp=(1,), traffic=requests(1, 50)))
    assert any("has drifted from its passport" in warning for warning in found.warnings)


def test_our_engine_is_planned_on_one_gpu_a_replica():
    asked = question(model=load_model("llama-3.1-70b"), engine="wattline", tp=(), traffic=requests(1, 100))
    none = make_plan(asked)
    assert (none.best, none.would_help) == (None, ("It fits with --weights w4a16.",))
    assert make_plan(replace(asked, weights=("w4a16",), slo=Slo(5.0, 0.1))).best.setup.gpus == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": load_model("qwen3-235b-a22b")}, "built like Llama"),  # and too large besides
        ({"model": replace(load_model("llama-3.1-8b"), gated=False)}, "built like Llama"),
        ({"speculation": Speculation(3, 0.7, replace(load_model("llama-3.1-8b"), name="d", norms=4))}, "d is not one"),
        ({"gpus": (Gpu.load("a100"),), "kv": ("fp8",)}, "a100 has no FP8"),
    ],
)
def test_what_our_engine_would_not_start_is_refused_with_the_real_cause(changes, cause):
    with pytest.raises(UserError, match=cause):
        FleetSearch(question(engine="wattline", tp=(), **changes))


@pytest.mark.parametrize(
    ("settings", "usd", "warned"),
    [("gpu=h100", 1.0, False), ("gpu=h200", 3.8, True), ("gpu=h200,price=2.5", 2.5, False), ("price=2", 2.0, False)],
)
def test_the_price_of_the_current_fleet(settings, usd, warned):
    gpus, current = (Gpu.load("h100-sxm", rented(1.0)),), parse_current(f"replicas=1,{settings}")
    burst = Traffic(np.zeros(4), np.full(4, 100), np.full(4, 10))
    found = make_plan(question(gpus=gpus, current=current, tp=(1,), traffic=burst))
    assert found.switch.current.usd_per_hour.value == pytest.approx(usd)
    assert any("add price=USD" in warning for warning in found.warnings) == warned


def test_a_plan_as_the_current_fleet_keeps_its_speculation(tmp_path):
    burst = Traffic(np.zeros(4), np.full(4, 100), np.full(4, 100))
    asked = question(tp=(1,), traffic=burst, speculation=Speculation(4, 0.9), slo=Slo(1.0, 0.005))
    write_json(tmp_path / "plan.json", make_plan(asked))
    assert make_plan(replace(asked, current=parse_current(str(tmp_path)))).switch.verdict.startswith("Stay")


def test_the_report_has_its_charts_and_keeps_names_as_text(plan):
    page = plan_html(replace(plan, model=replace(plan.model, name="<script>$x$")))
    assert page.count("<svg") == 3
    assert "<script>" not in page
    assert sum(point.best for point in plan.frontier) == 1


def test_the_maximum_length_is_one_that_the_cache_holds():
    lengths = np.array([100] * 99 + [40_000])
    traffic = Traffic(np.arange(100.0), lengths, np.full(100, 10))
    asked = question(model=load_model("qwen3-32b"), traffic=traffic, slo=Slo(5.0), tp=(1,), pp=(1,))
    found = make_plan(replace(asked, engine_version="0.26.0"))
    assert found.best.setup.max_length < 40_000
    assert found.best.attainment.high == 0.99
    assert "KV cache count as missed" in found.warnings[0]


def test_the_command_writes_a_plan_that_reads_back_and_serves_as_the_current_one(wattline, trace, tmp_path):
    done = wattline(*CALL, "--traffic", trace, "--out", tmp_path / "out", "--price", "h100=$2.50")
    assert done.status == 0
    assert "vllm serve" in done.out
    stored = read_plan(tmp_path / "out")
    assert stored.best.usd_per_hour.value == 2.5 * stored.best.gpus
    again = wattline(*CALL, "--traffic", trace, "--current", tmp_path / "out/plan.json", "--json").json
    assert again["switch"]["verdict"].startswith("Stay")
    assert read_plan(SAMPLE).best.setup.engine == "vllm"


def test_a_trace_as_a_spreadsheet_saves_it_gives_the_same_plan(wattline, trace, tmp_path):
    header, *lines = (
        trace.read_text().replace(",", ";").replace(".", ",").replace("2025-03-14", "14.03.2025").splitlines()
    )
    (tmp_path / "saved.csv").write_text("\r\n".join(["Requests in March;;", header, *reversed(lines)]))
    clean, saved = (wattline(*CALL, "--traffic", file, "--json").json for file in (trace, tmp_path / "saved.csv"))
    assert saved["requests"] == 250
    assert (saved["best"], saved["cliff"]) == (clean["best"], clean["cliff"])


def test_an_over_long_request_is_counted_missed_and_warned_of(wattline, trace):
    trace.write_text(trace.read_text() + "2025-03-14 12:00:05.000,200000,10\n")
    answer = wattline(*CALL, "--traffic", trace, "--json").json
    assert (answer["requests"], answer["best"]["refused"]) == (251, 1)
    assert answer["best"]["attainment"]["high"] == pytest.approx(250 / 251)
    assert "count as missed" in answer["warnings"][0]


def test_gpus_may_be_listed_with_commas(wattline, trace):
    answer = wattline(*CALL, "--gpu", "h200,l4", "--price", "h200=0.01", "--traffic", trace, "--json").json
    assert answer["best"]["gpu"] == "h200"


def test_a_single_request_gets_one_gpu_and_an_impossible_slo_exits_1(wattline, tmp_path):
    (tmp_path / "one.jsonl").write_text('{"timestamp": 0, "input_length": 10, "output_length": 1}\n')
    assert wattline(*CALL, "--traffic", tmp_path / "one.jsonl", "--out", tmp_path, "--json").json["best"]["gpus"] == 1
    done = wattline(*CALL, "--traffic", tmp_path / "one.jsonl", "--ttft", "1ms", "--json")
    assert (done.status, done.json["best"]) == (1, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--ttft", "500"), "with a unit"),
        (("--attainment", "0"), "--attainment must be"),
        (("--weights", "int3"), "not one of bf16"),
        (("--tp", "3"), "use a tp of"),
        (("--tp", "two"), "--tp 'two'"),
        (("--price", "nan"), "hourly price"),
        (("--price", "l4=1"), "not among the --gpu"),
        (("--price", "2", "--capital", "30000"), "twice"),
        (("--capital", "30000", "--pue", "0.5"), "PUE"),
        (("--power-limit", "20"), "outside this GPU's range"),
        (("--power-budget", "nan"), "--power-budget must be"),
        (("--requests", "100"), "loop with --concurrency"),
        (("--concurrency", "4", "--requests", "0"), "from 1 to"),
        (("--spares", "-1"), "--spares must be"),
        (("--current", "replicas=0"), "replicas of --current"),
        (("--current", "replicas=1,colour=red"), "unknown field"),
        (("--current", "replicas=1,replicas=2"), "a setting twice"),
        (("--power-limit", "1,200"), "--power-limit must be"),
        (("--deployment", "eu"), "needs --calibration"),
        (("--current", "missing.json"), "cannot read"),
        (("--draft", "qwen3-0.6b"), "needs --speculate"),
        (("--speculate", "3", "--draft", "qwen3-0.6b"), "vocabulary"),
        (("--speculate", "3", "--pp", "2"), "pipeline"),
    ],
)
def test_bad_options_get_a_message(wattline, trace, options, message):
    done = wattline(*CALL, "--traffic", trace, *options)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
