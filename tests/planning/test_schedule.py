import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wattline
from benchmarks.planning.replay import fresh_arrivals, hourly_attainment, scheduled
from wattline.api.schedule_options import schedule_terms
from wattline.core.errors import UserError
from wattline.planning.plan_folder import plan_traffic
from wattline.planning.plan_record import read_plan
from wattline.planning.question import Gpu
from wattline.planning.schedule.bills import Meter, Tariff, bills, tariff_of
from wattline.planning.schedule.break_even import break_even
from wattline.planning.schedule.terms import ScheduleTerms
from wattline.serving.prices import HOURS_A_MONTH, ApiPrice, owned
from wattline.workload.traffic_files import load_traffic

LENGTHS = {"input_tokens": "12000+-3000", "output_tokens": "20-60"}
QUESTION = {"gpu": "h100", "price": 2, "tp": 1, "split_pools": False, "ttft": "3s", "charts": False, **LENGTHS}
API = {"input": 0.1, "output": 0.4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four hours from 06:00, of which the first has a spike of three minutes."""
    folder, rates = tmp_path_factory.mktemp("day"), np.repeat([0.3, 2.5, 5.0, 0.3], 60)
    rates[30:33] = 3.0
    rows = (f"{6 + minute // 60:02}:{minute % 60:02},{rate}" for minute, rate in enumerate(rates))
    (folder / "day.csv").write_text("\n".join(["time,rps", *rows]))
    return folder


@pytest.fixture(scope="module")
def plan(folder):
    return wattline.plan_serving("llama-3.1-8b", traffic=folder / "day.csv", api_price=API, out=folder, **QUESTION)


def test_the_schedule_meets_the_slo_in_every_hour_of_fresh_arrivals(plan, folder):
    traffic = fresh_arrivals(load_traffic([folder / "day.csv"], **LENGTHS).curve, seed=7)
    hours = hourly_attainment(plan, traffic, slowdown=1 + plan.margin)
    assert len(hours) == 4
    assert hours.min() >= 0.95
    halved = np.maximum(scheduled(plan, traffic.start_s + traffic.arrival_s) // 2, 1)
    assert hourly_attainment(plan, traffic, halved, 1 + plan.margin, simulated=1)[:3].max() < 0.95


def test_the_steps_follow_the_curve_and_its_spike(plan):
    spike, rising, peak, quiet = plan.schedule.steps
    assert (quiet.replicas, peak.replicas) == (1, plan.best.replicas)
    assert quiet.replicas < rising.replicas <= spike.replicas < peak.replicas
    assert (spike.rate_per_s, spike.peak_rate_per_s) == pytest.approx((0.435, 3))
    assert all(step.capacity_per_s >= step.peak_rate_per_s for step in plan.schedule.steps)
    assert plan.schedule.label(peak.start_s) == "day 1 08:00"
    assert plan.schedule.autoscaling.rate_per_replica_per_s < peak.capacity_per_s / peak.replicas
    assert any("start replicas by the clock" in warning for warning in plan.warnings)


def test_costs_are_of_the_whole_curve(plan):
    fixed, autoscaled, reserved = plan.schedule.bills
    assert plan.requests == round(3600 * (0.435 + 2.5 + 5 + 0.3))
    assert fixed.usd_per_month == plan.best.usd_per_month.value == 2 * plan.best.gpus * HOURS_A_MONTH
    tokens_an_hour = 40 * plan.requests / 4
    for usd in (fixed.usd_per_million_tokens, plan.best.usd_per_million_accepted_tokens.value):
        assert usd == pytest.approx(1e6 * 2 * plan.best.gpus / tokens_an_hour, rel=0.03)
    ready_usd = 2 * HOURS_A_MONTH * np.mean([step.gpus for step in plan.schedule.steps])
    assert ready_usd < autoscaled.usd_per_month < fixed.usd_per_month
    assert plan.break_even.self_usd_per_month == reserved.usd_per_month < autoscaled.usd_per_month
    api_usd = HOURS_A_MONTH * plan.requests / 4 * (12000 * 0.1 + 40 * 0.4) / 1e6
    assert plan.break_even.api_usd_per_month == pytest.approx(api_usd, rel=0.01)


def test_it_is_stored_and_shown(plan, folder):
    assert msgspec.to_builtins(read_plan(folder).schedule) == msgspec.to_builtins(plan.schedule)
    traffic, start_s = plan_traffic(folder, plan)
    assert start_s <= plan.window.start_s < start_s + traffic.duration_s
    for view in (str(plan), (folder / "report.html").read_text()):
        assert f"${plan.schedule.cheapest.usd_per_month:,.0f}" in view
        assert plan.break_even.verdict in " ".join(view.split())


def test_an_api_is_compared_with_traffic_that_is_no_curve():
    plan = wattline.plan_serving("llama-3.1-8b", rate=0.05, api_price="input=0.5,output=2", **QUESTION)
    assert plan.schedule is None
    assert plan.break_even.verdict.startswith("The API is cheaper")
    # One GPU at $2 an hour is paid for by so many requests of $0.00608.
    assert plan.break_even.break_even_rate_per_s == pytest.approx(2 / 3600 / 0.00608, rel=0.01)


def test_an_hour_of_requests_that_no_replica_serves_in_time_is_named(tmp_path):
    rows = ["00:00,0.01,500,2", "01:00,0.001,200000,2", "02:00,0.01,500,2"]
    (path := tmp_path / "day.csv").write_text("\n".join(["time,rps,input_tokens,output_tokens", *rows]))
    question = QUESTION | dict.fromkeys(LENGTHS) | {"attainment": "90%"}
    plan = wattline.plan_serving("llama-3.1-8b", traffic=path, **question)
    assert any("from day 1 01:00, an idle one serves only 0.0%" in warning for warning in plan.warnings)


def test_the_break_even_lies_past_the_last_replica_that_the_api_beats():
    traffic, month_s = load_traffic(rate_per_s=1, input_tokens=1000, output_tokens=1), 3600 * HOURS_A_MONTH

    def even(usd_a_replica, spares):
        """The API asks $1 a month for each request a second, of which a replica holds ten."""
        price = ApiPrice(1000 / month_s, 0, 0)
        return break_even(price, traffic, 1.0, lambda load: usd_a_replica * (max(np.ceil(load / 10), 1) + spares))

    assert even(4, 0).break_even_rate_per_s == pytest.approx(4)
    assert even(8, 0).break_even_rate_per_s == pytest.approx(32)  # it first wins at 8, and loses again at 10, 20 and 30
    assert even(4, 2).break_even_rate_per_s == pytest.approx(16)
    assert even(11, 0).break_even_rate_per_s is None


def test_cached_input_is_billed_at_its_own_price():
    traffic = load_traffic(rate_per_s=1, input_tokens=1000, output_tokens=100, shared_prefix_tokens=800)
    found = break_even(ApiPrice(1.0, 4.0, 0.1), traffic, 1.0, lambda load: 1.0)
    assert found.api_usd_per_month == pytest.approx(3600 * HOURS_A_MONTH * (200 + 80 + 400) / 1e6, rel=0.001)


def test_replicas_are_paid_for_from_their_start_until_they_have_drained():
    meter = Meter(3600.0 * np.arange(5), startup_s=900, drain_s=360)
    assert meter.paid(np.array([3, 1, 1, 2])) @ meter.shares == pytest.approx((7 + 0.1 * 2 + 0.25 * 2) / 4)
    slow = Meter(600.0 * np.arange(7), startup_s=900, drain_s=60)
    assert slow.kept(np.array([4, 1, 4, 1, 1, 1])).tolist() == [4, 4, 4, 1, 1, 4]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=24), st.floats(0.05, 1))
def test_the_reserved_base_is_the_cheapest(gpus, reserved):
    paid, shares = np.array(gpus), np.full(len(gpus), 1 / len(gpus))
    found = bills(Tariff(1.0, reserved, 0.0, 1.0, ("", "", "")), paid, shares, max(gpus), 1e6)
    least = min(base * reserved + np.maximum(paid - base, 0).mean() for base in range(1, 31))
    expected = [max(gpus), paid.mean(), least]
    assert [bill.usd_per_month / HOURS_A_MONTH for bill in found] == pytest.approx(expected)


def test_owned_gpus_pay_for_electricity_and_their_peaks_for_rent():
    gpu = Gpu.load("h100", owned(8766, years=1, usd_per_kwh=0.1, pue=1))
    tariff = tariff_of(gpu, ScheduleTerms(on_demand_usd_per_hour=3), idle_w=100, fixed_w=300, scaled_w=600)
    found = bills(tariff, np.array([2, 2, 2, 6]), np.full(4, 0.25), 6, 1e6)
    assert [bill.usd_per_month / HOURS_A_MONTH for bill in found] == pytest.approx([6 * 1.03, 9, 2 * 1.06 + 3])


@pytest.mark.parametrize(
    ("step", "api_price", "cause"),
    [
        ("7m", (), "divide a day"),
        ("1h", ["0.15,0.60"], "as in input=0.15,output=0.60"),
        ("1h", ["input=1", "input=2", "output=3"], "once each"),
        ("1h", ["input=1.5e-07,output=6e-07"], "one token's"),
        ("1h", ["input=3,output=15,cached=3.75"], "not of writing it"),
    ],
)
def test_terms_that_cannot_be_meant(step, api_price, cause):
    with pytest.raises(UserError, match=cause):
        schedule_terms("10m", step, "5%", None, None, api_price)
