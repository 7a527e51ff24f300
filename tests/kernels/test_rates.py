from pathlib import Path

import pytest
from msgspec.structs import replace

from wattline.kernels import table
from wattline.kernels.rates import rates_of, with_rates
from wattline.passport.build import make_passport
from wattline.passport.record import KernelRate
from wattline.passport.store import BUNDLED_FOLDER, load_passport, save_passport
from wattline.passport.succession import continued
from wattline.physics.run import OperatingChoice, settle, stacked
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.cases import ServeCase, predict_serve
from wattline.serving.configuration import Configuration
from wattline.serving.cost.step import ForwardStep, StepBatch
from wattline.telemetry.reader import read_recording
from wattline.workload.model import load_model

H100 = load_passport("h100-sxm")
TUNING = Path(__file__).parents[2] / "benchmarks" / "results" / "tuning"


def tuned(passport):
    return table.read_choices(table.table_path(passport.name, TUNING))


def slower(scheme, reading=1.0, arithmetic=1.0):
    rate = H100.kernel_rates[scheme]
    return with_rates(H100, {scheme: KernelRate(rate.tflops.scaled(1 / arithmetic), rate.gb_s.scaled(1 / reading))})


def predicted(gpu, engine="wattline", weights="w8a8"):
    lengths = {"concurrency": 1, "input_tokens": 4096, "output_tokens": 16}
    return predict_serve(ServeCase(gpu=str(gpu), model="llama-3.1-8b", engine=engine, weights=weights, **lengths))


@pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])
def test_a_bundled_passport_has_the_rates_that_tune_measured(gpu):
    passport = load_passport(gpu)
    assert set(passport.kernel_rates) == {"w8a8", "fp8", "w4a16"}
    assert with_rates(passport, rates_of(tuned(passport))) == passport


@pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("tokens", [1, 16, 32, 256, 4096])
def test_two_rates_predict_a_layer_of_other_shapes_and_sizes(gpu, scheme, tokens):
    passport, model = load_passport(gpu), load_model("llama-3.1-8b")
    costs = coefficients().costs(passport.card, "wattline")
    costs = replace(costs, host=replace(costs.host, kernel_us=0.0))  # as the tuner times them: one kernel at a time
    step = ForwardStep(model, passport.card, Configuration(engine="wattline", weights=scheme), costs)
    *layers, _head = step.demands(StepBatch(tokens, 1))["gemms"]
    layer_us = 1e3 * float(settle(passport.card, stacked(layers), OperatingChoice()).time_ms) / model.layers
    tuned_us = sum(choice.time_us for choice in tuned(passport) if (choice.scheme, choice.m) == (scheme, tokens))
    assert layer_us == pytest.approx(tuned_us, rel=0.13)


def test_a_cards_own_rates_move_its_predictions_for_our_engine_and_scheme_alone(tmp_path):
    usual = predicted("h100-sxm")
    save_passport(path := tmp_path / "passport.json", slower("w8a8", arithmetic=2))
    assert 1.5 < predicted(path).ttft_ms.value / usual.ttft_ms.value < 2
    assert 1 <= predicted(path).tpot_ms.value / usual.tpot_ms.value < 1.05  # SM time overlaps reading, but not wholly
    save_passport(path, slower("w8a8", reading=2))
    assert 1.5 < predicted(path).tpot_ms.value / usual.tpot_ms.value < 2
    assert predicted(path, engine="vllm") == predicted("h100-sxm", engine="vllm")
    assert predicted(path, weights="fp8").ttft_ms.value == pytest.approx(
        predicted("h100-sxm", weights="fp8").ttft_ms.value, rel=0.01
    )


def test_an_assessment_borrows_its_kinds_rates_until_the_card_is_tuned():
    fresh = make_passport(read_recording(BUNDLED_FOLDER / "h100-sxm" / "recording"))
    assert (fresh.kernel_rates, fresh.card.own_kernels) == ({}, H100.card.own_kernels)
    tuned = slower("w4a16", reading=2)
    reading = H100.card.own_kernels["w4a16"].reading
    assert continued(tuned, fresh).card.own_kernels["w4a16"].reading == pytest.approx(2 * reading, rel=0.01)
    untuned = replace(tuned, kernel_rates={})
    assert continued(untuned, fresh).card.own_kernels == H100.card.own_kernels


def test_a_card_without_rates_gets_a_note_and_a_wider_interval():
    known, unknown = predicted("h100-sxm"), predicted("a100-sxm")
    assert known.notes == ()
    assert any("no rates of Wattline's kernels" in note for note in unknown.notes)
    assert known.tpot_ms.high / known.tpot_ms.value < 1.25 < unknown.tpot_ms.high / unknown.tpot_ms.value
    assert any("has Wattline's engine on the" in note for note in unknown.notes)
    assert predicted("h200-sxm").notes == ()
