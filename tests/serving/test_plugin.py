"""Predictions and plans that count on the vLLM plug-in."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import wattline
from wattline.core.errors import UserError
from wattline.passport.store import load_passport
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.calibration.fit_kernels import time_ratios
from wattline.serving.calibration.side_by_side import plugin_kernels
from wattline.serving.configuration import Configuration
from wattline.serving.cost.step import ForwardStep, StepBatch
from wattline.workload.model import load_model
from wattline.workload.steps import elementwise_ops

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LOOP = {"gpu": "h100", "concurrency": 1, "requests": 2, "input_tokens": 64, "output_tokens": 64, "kv": "bf16"}


def test_its_kernels_take_what_we_measured():
    fits = coefficients().plugin
    for timings in plugin_kernels(BENCHMARKS / "results/against-vllm-h100.jsonl"):
        assert np.abs(time_ratios(timings, fits[timings.kernel]) - 1).mean() < 0.08


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize("kernel", ["gemm_int8", "gemm_fp8", "gemm_fp8_block"])
def test_quantizing_costs_by_the_input_so_deep_and_wide_weights_are_predicted_alike(card, kernel):
    every = plugin_kernels(BENCHMARKS / f"results/against-vllm-{card}.jsonl")
    bursts = next(each for each in every if each.kernel == kernel)
    ratios, (op,) = time_ratios(bursts, coefficients().plugin[kernel]), bursts.ops
    deep, wide = (ratios[(op.m >= 512) & chosen].mean() for chosen in (op.k > 2 * op.n, op.n > 2 * op.k))
    assert deep == pytest.approx(wide, rel=0.05)


@pytest.mark.parametrize("results", ["plugin-h100", "plugin-h200"])
def test_servers_that_are_in_no_fit_run_inside_their_intervals(results, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "vllm")
    rows = list(importlib.import_module("benchmarks.vllm.plugin").compared(BENCHMARKS / "vllm/results" / results))
    assert len(rows) == 18
    for _, _, (_, measured), _, (stock, ours), ceiling in rows:
        assert ours.tokens_per_s.low < measured < min(ours.tokens_per_s.high, ceiling)
        assert ours.tokens_per_s.value > stock.tokens_per_s.value


@pytest.mark.parametrize(
    ("model", "tp", "launches"),
    [("llama-3.1-8b", 1, 96), ("llama-3.1-8b", 2, 32), ("qwen3-30b-a3b", 1, 48), ("gemma-3-27b", 1, 0)],
)
def test_only_the_norms_and_activations_that_it_can_fuse_lose_their_launch(model, tp, launches):
    ops = elementwise_ops(load_model(model), 8.0, tp=tp, fused=True)
    assert sum(op.count for op in ops if op.fused) == launches
    assert sum(op.count for op in ops) == sum(op.count for op in elementwise_ops(load_model(model), 8.0, tp=tp))


@pytest.mark.parametrize(
    ("weights", "ep", "taken"), [("w4a16", 1, True), ("w4a16", 2, False), ("w8a8", 1, False), ("fp8", 1, False)]
)
def test_vllm_keeps_experts_that_are_spread_over_gpus_in_int8_or_rounded_as_they_load(weights, ep, taken):
    card, config = load_passport("h100").card, Configuration(weights=weights, tp=2, ep=ep, plugin=True)
    costs = coefficients().costs(card, "vllm")
    parts, fits = ForwardStep(load_model("mixtral-8x7b"), card, config, costs).operators(StepBatch(1.0, 1.0))
    ours = {op.kernel.partition("_")[0] for op in parts["gemms"] if fits[op.kernel] != costs.kernels[op.kernel]}
    assert ours == ({"gemm", "experts"} if taken else {"gemm"})


@pytest.mark.parametrize("kind", ["int", "float"])
@pytest.mark.parametrize(("inputs", "need"), [(None, "8-bit activations"), ({"dynamic": False}, "as they come")])
def test_8_bit_checkpoints_that_it_leaves_alone_are_refused(kind, inputs, need, tmp_path):
    width = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {"targets": ["Linear"], "weights": width | {"strategy": "channel"}}
    group["input_activations"] = inputs and width | inputs | {"strategy": "tensor"}
    quantization = {"quant_method": "compressed-tensors", "ignore": ["lm_head"], "config_groups": {"all": group}}
    dimensions = json.loads((BENCHMARKS / "vllm/models.json").read_text())["Qwen3-8B"]
    (tmp_path / "config.json").write_text(json.dumps(dimensions | {"quantization_config": quantization}))
    with pytest.raises(UserError, match=need):
        wattline.predict_performance(str(tmp_path), plugin=True, **LOOP)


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
