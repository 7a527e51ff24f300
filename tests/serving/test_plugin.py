"""Predictions and plans that count on the vLLM plug-in."""

import pytest

import wattline
from wattline.core.errors import UserError

LOOP = {"gpu": "h100", "concurrency": 1, "requests": 2, "input_tokens": 64, "output_tokens": 64, "kv": "bf16"}


def gain(model, **options):
    stock, ours = (wattline.predict_performance(model, plugin=on, **LOOP | options) for on in (False, True))
    return stock.tpot_ms.value / ours.tpot_ms.value


@pytest.mark.parametrize("weights", ["fp8", "w8a8", "w4a16"])
def test_a_step_gains_less_than_its_gemms(weights):
    assert 1.05 < gain("llama-3.1-8b", weights=weights) < 1.29


def test_each_card_gains_what_was_measured_on_its_kind():
    """vLLM's 8-bit kernels come nearer to an H100's bandwidth than to an H200's."""
    h100, h200 = (gain("llama-3.1-8b", weights="fp8", gpu=gpu) for gpu in ("h100", "h200"))
    assert h100 < h200 - 0.01


def test_experts_that_vllm_keeps_gain_nothing():
    spread, whole = (gain("mixtral-8x7b", weights="w4a16", tp=2, ep=ep) for ep in (2, 1))
    assert 1 < spread < 1.06 < whole


@pytest.mark.parametrize(
    ("options", "need"),
    [
        ({"weights": "bf16"}, "fp8, w8a8 or w4a16 weights"),
        ({"gpu": "b200"}, "an H100 or H200"),
        ({"engine": "sglang"}, "vLLM 0.26 to 0.36"),
    ],
)
def test_where_it_would_take_no_layer_it_is_refused(options, need):
    with pytest.raises(UserError, match=f"needs {need}"):
        wattline.predict_performance("llama-3.1-8b", plugin=True, **LOOP | {"weights": "fp8"} | options)


def test_a_plan_takes_it_for_an_slo_that_stock_vllm_misses_and_says_how_to_start_it(tmp_path):
    stock = wattline.predict_performance("llama-3.1-8b", weights="w4a16", **LOOP).tpot_ms.value
    question = {"gpu": "h100", "weights": "w4a16", "tp": 1, "pp": 1, "concurrency": 1, "margin": "0%", "charts": False}
    question |= {"input_tokens": 64, "output_tokens": 64, "tpot": f"{0.95 * stock:.3f}ms"}
    assert wattline.plan_serving("llama-3.1-8b", **question).best is None
    plan = wattline.plan_serving("llama-3.1-8b", plugin=True, out=tmp_path, **question)
    assert plan.launch[-1].startswith("WATTLINE_KERNELS=1 vllm serve")
    assert "vllm/vllm-openai" not in (tmp_path / "deploy/kubernetes.yaml").read_text()  # which lacks Wattline
    with pytest.raises(UserError, match=r"needs vLLM 0\.26 to 0\.36"):
        wattline.plan_serving("llama-3.1-8b", plugin=True, engine_version="0.25.1", **question)


def test_a_current_fleet_cannot_claim_it_on_another_gpu():
    question = {"gpu": "b200", "weights": "fp8", "tp": 1, "pp": 1, "rate": 1, "input_tokens": 64, "output_tokens": 8}
    with pytest.raises(UserError, match="needs an H100 or H200"):
        wattline.plan_serving(
            "llama-3.1-8b", ttft="1s", charts=False, current="replicas=1,plugin=true,weights=fp8", **question
        )
