"""The coefficients that ship, against measured runs. On a failure, run `python -m wattline.serving.calibration`."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from wattline.passport.datasheets import DATASHEETS
from wattline.passport.store import load_passport
from wattline.serving.calibration import published_runs
from wattline.serving.calibration.accuracy import kind_of_case, trust
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.calibration.refit import CheckedRun, own_engine_runs
from wattline.serving.calibration.replay import log_errors, passport_of
from wattline.serving.calibration.report import run_errors, run_table, with_intervals
from wattline.serving.calibration.vllm_host import measured_host
from wattline.serving.calibration.vllm_runs import VllmResults
from wattline.serving.configuration import Configuration
from wattline.serving.cost.step import ForwardStep, Sequences, StepBatch
from wattline.serving.cost.step_table import Typical
from wattline.serving.kv_layout import start_up_bytes
from wattline.serving.memory import divide_memory
from wattline.serving.sim.build import build_replica, for_decode_pool
from wattline.serving.sim.closed_loop import run_benchmark
from wattline.workload.model import load_model
from wattline.workload.steps import weight_bytes

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
CALIBRATION = VllmResults(BENCHMARKS / "vllm/results/calibration")
HELD_OUT = [VllmResults(folder) for folder in sorted(BENCHMARKS.glob("vllm/results/heldout-*"))]
SERVERS = {name: server for results in HELD_OUT for name, server in results.servers.items()}


def mean_errors(runs):
    return np.nanmean(np.abs(np.expm1(log_errors(runs, coefficients())))[:, : 2 + (runs[0].power_w > 0)], axis=0)


def test_vllms_host_costs_are_those_that_its_timers_give():
    assert astuple(measured_host(CALIBRATION, coefficients())) == pytest.approx(
        astuple(coefficients().hosts["vllm"]), rel=0.02
    )


def test_our_vllm_runs_are_predicted_and_mostly_inside_their_intervals():
    runs = [run for results in (CALIBRATION, *HELD_OUT) for run in results.runs()]
    errors = run_errors("ours", (CheckedRun(run, coefficients()) for run in runs))
    logs = np.array([each.logs for each in errors])
    assert (np.abs(np.expm1(logs)).mean(axis=0) < [0.1, 0.2, 0.06, 0.08]).all()
    spreads = [trust(run.model, passport_of(run.gpu), run.config).tpot_spread for run in runs]
    assert np.mean(np.abs(logs[:, 0]) <= spreads) > 0.85
    for kind, found in with_intervals(coefficients(), errors).spreads.items():
        alike = [kind_of_case(run.model, passport_of(run.gpu), run.config) == kind for run in runs]
        assert np.mean(np.abs(logs[alike]) <= astuple(found), axis=0) == pytest.approx([0.9] * 4, abs=0.06)
    assert f"| ours | {len(runs)} |" in run_table(errors, lambda each: each.source)


@pytest.mark.parametrize(
    ("server", "logged"),
    [
        ("Mistral-Small-24B-w4a16", 743_120),
        ("Qwen1.5-MoE-A2.7B-bf16", 551_472),
        ("ERNIE-4.5-21B-A3B-bf16", 1_584_704),
        ("Gemma-3-27B-w4a16", 209_226),
        ("Phi-4-fp8", 590_736),
    ],
)
def test_the_cache_that_vllm_sized_itself_is_predicted(server, logged):
    model, gpu, config, _ = SERVERS[server]
    cache_bytes = divide_memory(model, passport_of(gpu).card, config).cache_bytes
    assert config.max_length * cache_bytes / start_up_bytes(model, config, config.max_length) == pytest.approx(
        logged, rel=0.025
    )


def test_fp8_gemms_pay_for_the_rows_that_their_last_tiles_lack():
    """In vLLM, steps of 1,793 and 1,688 tokens of Qwen2.5-7B took 35.7 and 26.3 ms."""

    def ratio(name):
        model, gpu, config, _ = CALIBRATION.servers[name]
        seconds = build_replica(model, passport_of(gpu).card, config, Typical(1000, 1100)).seconds
        return seconds.mixed(0, 0, 0, 1793, 0) / seconds.mixed(0, 0, 0, 1688, 0)

    assert ratio("Qwen2.5-7B-fp8") == pytest.approx(35.7 / 26.3, rel=0.15)
    assert ratio("Qwen3-8B-bf16") < 1.08


def test_decodes_take_longer_over_their_context_beside_a_prefill():
    """A regression on 788 of Phi-4's prefill steps in vLLM gives a factor of 1.4."""
    model, gpu, config, _ = SERVERS["Phi-4-fp8"]

    def factor(gpu, config):
        seconds = build_replica(model, passport_of(gpu).card, config, Typical(1000, 1100)).seconds
        more_s = seconds.mixed(72, 2e5, 72, 800, 0) - seconds.mixed(72, 1e5, 72, 800, 0)
        return more_s / (1e5 * seconds.context[72])

    assert factor(gpu, config) == pytest.approx(1.4, abs=0.15)
    assert [factor("b200", config), factor(gpu, replace(config, engine="trtllm"))] == pytest.approx([1, 1])


def test_a_request_that_joins_a_decode_pool_costs_no_prefill_step():
    model, gpu, config, _ = SERVERS["Phi-4-fp8"]
    replica = for_decode_pool(build_replica(model, passport_of(gpu).card, config, Typical(1000, 1100)))
    for cost in (replica.seconds, replica.joules):
        assert cost.mixed(600, 6e5, 600, 1, 0) == pytest.approx(cost.decoding(600, 1000), rel=0.02)


def test_prefills_between_lulls_take_more_energy_than_at_the_power_limit():
    run = next(run for run in CALIBRATION.runs() if (run.model.name, run.traffic.source) == ("Gemma-3-4B", "open"))
    replica = build_replica(run.model, passport_of(run.gpu).card, run.config, Typical(1000, 1100))
    boosted_w, held_w = (run_benchmark(each, run.traffic).power_w for each in (replica, replace(replica, boost=0.0)))
    assert held_w < 0.95 * run.power_w < boosted_w < 1.05 * run.power_w


def test_our_own_engines_runs_are_predicted():
    assert (mean_errors(own_engine_runs(BENCHMARKS / "results")) < [0.09, 0.2, 0.08]).all()


def test_published_runs_are_predicted(shared):
    assert mean_errors(published_runs.case_table(shared, "dense.csv")[::16])[0] < 0.15
    assert mean_errors(published_runs.silicon_sample(shared)[::40])[0] < 0.2
    assert mean_errors(published_runs.amd_runs(shared)[::16])[0] < 0.25


@pytest.mark.parametrize("gpu", DATASHEETS)
def test_on_every_gpu_a_step_grows_with_its_batch_and_cannot_outrun_the_memory(gpu):
    card, model, batch = load_passport(gpu).card, load_model("llama-3.1-8b"), 4.0 ** np.arange(6)
    for engine, weights in (("vllm", "bf16"), ("sglang", "fp8"), ("trtllm", "w4a16")):
        step = ForwardStep(model, card, Configuration(engine, weights=weights), coefficients().costs(card, engine))
        outcome = step.run(StepBatch(batch, batch, Sequences(batch, 1, 512)))
        read_bytes = weight_bytes(model, weights=weights) - 2 * model.vocab * model.hidden
        assert (np.diff(outcome.time_ms) > 0).all()
        assert outcome.time_ms[0] > read_bytes / DATASHEETS[gpu].bandwidth_gb_s / 1e6
        assert (outcome.power_w <= card.power_limit_w).all()
