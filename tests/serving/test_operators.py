"""An engine's kernels, against timings of vLLM and the rules in its source."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from wattline.passport.store import load_passport
from wattline.physics.run import settle, stacked
from wattline.serving.calibration.coefficients import coefficients
from wattline.serving.calibration.fit_kernels import time_ratios
from wattline.serving.calibration.side_by_side import vllm_experts
from wattline.serving.calibration.vllm_runs import VllmResults
from wattline.serving.configuration import Configuration
from wattline.serving.cost.kernels import kernel_demand
from wattline.serving.cost.step import ForwardStep, Sequences, StepBatch
from wattline.serving.cost.step_table import Typical
from wattline.serving.sim.build import build_replica
from wattline.workload.model import load_model
from wattline.workload.steps import gemm

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CALIBRATION, SECOND_ROUND = (VllmResults(BENCHMARKS / "vllm/results" / name) for name in ("calibration", "heldout-2"))
H200 = load_passport("h200-sxm").card
QWEN = load_model("qwen3-30b-a3b")


def step_of(model, gpu="h200-sxm", **settings):
    card, config = load_passport(gpu).card, Configuration(**settings)
    return ForwardStep(model, card, config, replace(coefficients().costs(card, config.engine), expert_skew=0.0))


def kernel_us(gpu, op, engine="vllm"):
    card = load_passport(gpu).card
    asked = kernel_demand(card, op, coefficients().costs(card, engine).kernels[op.kernel])
    return 1e3 * float(settle(card, stacked([asked])).burst_ms) / op.count


def gemms(step, tokens, prefix=""):
    return [op for op in step.operators(StepBatch(tokens, 1.0))[0]["gemms"] if op.kernel.startswith(prefix)]


def experts_us(step, tokens):
    return sum(kernel_us("h200-sxm", op) for op in gemms(step, tokens, "experts"))


@pytest.mark.parametrize("library", ["fp8", "int8"])
def test_cutlass_is_followed_over_the_batches_that_fall_between_its_tiles(library):
    timings = next(CALIBRATION.gemms(library))
    ratios = time_ratios(timings, coefficients().costs(H200, "vllm").kernels[timings.kernel])
    between = (timings.ops[0].m > 128) & (timings.ops[0].m < 512)
    assert np.abs(ratios[between] - 1).mean() < 0.12
    assert ratios[between].min() > 0.75


def test_a_decode_step_jumps_where_it_needs_a_taller_tile():
    """One of Qwen3-32B's GEMMs took 79 us with 128 rows, 146 with 160 and 114 with 256."""
    replica = build_replica(load_model("qwen3-32b"), H200, Configuration(weights="fp8"), Typical(16, 16))
    before, after, full = (replica.decode_s(sequences, 16) for sequences in (128, 129, 256))
    assert after > 1.3 * before
    assert after > 0.9 * full


@pytest.mark.parametrize("gpu", ["mi300x", "mi355x", "b200", "l40s"])
def test_only_hopper_has_those_tiles(gpu):
    assert not any(fit.cutlass for fit in coefficients().costs(load_passport(gpu).card, "vllm").kernels.values())


def test_four_bit_weights_wait_for_the_sms_where_memory_is_fast():
    op = gemm(1.0, 51200.0, 5120.0, "w4a16")
    assert kernel_us("h200-sxm", op) == pytest.approx(64, rel=0.1)  # Machete, as measured
    assert kernel_us("h200-sxm", op, "sglang") == pytest.approx(51, rel=0.1)  # and Marlin
    assert kernel_us("h100-sxm", op) < 1.1 * kernel_us("h200-sxm", op)
    assert kernel_us("b200", op) > 0.7 * 51
    for gpu in ("l4", "rtx-4090", "l40s"):
        read_us = op.bytes / load_passport(gpu).card.bandwidth_gb_s / 1e3
        assert kernel_us(gpu, op) == pytest.approx(read_us, rel=0.1)


def test_layers_of_experts_take_what_we_measured():
    fits = coefficients().costs(H200, "vllm").kernels
    for timings in vllm_experts(BENCHMARKS / "results/against-vllm-h200.jsonl"):
        assert np.abs(time_ratios(timings, fits[timings.kernel]) - 1).mean() < 0.1


def test_experts_that_are_scaled_by_row_start_slower_in_vllm():
    """One token took 55 us in CUTLASS, and 26 in Triton with blocks."""
    by_row, by_block = (replace(QWEN, weights="fp8", fp8_blocks=blocks) for blocks in (False, True))
    slow, fast, on_load = (experts_us(step_of(each, weights="fp8"), 1.0) for each in (by_row, by_block, QWEN))
    assert slow - fast == pytest.approx(29, abs=10)
    assert on_load == pytest.approx(fast, rel=0.01)


def test_whole_experts_still_pay_for_the_rows_of_the_other_gpus():
    """NVIDIA timed 8,192 tokens with eight such GPUs at a good deal more than an eighth of one GPU's time."""
    model = load_model("qwen3-235b-a22b")
    alone, among_eight = (experts_us(step_of(model, tp=gpus, ep=gpus), 8192.0) for gpus in (1, 8))
    assert 1.6 < 8 * among_eight / alone < 2.8
    # Between servers, each token is sent to its experts' GPUs alone.
    (dispatched, _), (gathered, _) = (gemms(step_of(model, dp=dp, ep=dp), 64.0, "experts") for dp in (16, 8))
    assert dispatched.routed == pytest.approx(dispatched.m * dispatched.groups)
    assert gathered.routed == 8 * 64 * model.experts.active
    in_rack, _ = gemms(step_of(model, "gb200", engine="trtllm", dp=32, ep=32), 64.0, "experts")
    assert in_rack.routed == 16 * 64 * model.experts.active


@pytest.mark.parametrize(
    ("results", "name"), [(CALIBRATION, "Qwen3-30B-A3B-fp8_block"), (SECOND_ROUND, "ERNIE-4.5-21B-A3B-bf16")]
)
def test_decode_steps_of_a_few_sequences_of_a_mixture_take_what_vllm_timed(results, name):
    model, gpu, config, _ = results.servers[name]
    steps = results.table("steps")
    step = replace(step_of(model, gpu), config=config)
    for sequences, tolerance in ((1, 0.15), (2, 0.08), (8, 0.08)):
        rows = (steps["server"] == name) & (steps["graph"] == "FULL") & (steps["decodes"] == sequences)
        context = np.median(steps["decode_context"][rows]) / sequences
        measured_ms = np.median(steps["gpu_forward_us"][rows] + steps["gpu_sample_us"][rows]) / 1e3
        batch = StepBatch(sequences, sequences, Sequences(sequences, 1.0, context))
        assert step.run(batch).time_ms == pytest.approx(measured_ms, rel=tolerance)


@pytest.mark.parametrize(("gpu", "tokens", "hidden"), [("h200-sxm", 256, 3), ("h200-sxm", 257, 0), ("mi300x", 1, 0)])
def test_shared_experts_start_beside_the_routed_ones_in_small_steps(gpu, tokens, hidden):
    demands = step_of(load_model("deepseek-r1"), gpu, weights="fp8", tp=8).demands(StepBatch(1.0 * tokens, 1.0))
    assert sum(each.fixed_s == 0 for part in ("gemms", "elementwise") for each in demands[part]) == hidden


@pytest.mark.parametrize(
    ("model", "gpu", "engine", "version", "in_fp32"),
    [
        ("minimax-m2.5", "h200-sxm", "vllm", "0.33.0", True),
        ("minimax-m2.5", "h200-sxm", "vllm", "0.34.0", False),
        ("minimax-m2.5", "mi300x", "vllm", "0.34.0", True),
        ("minimax-m2.5", "b200", "sglang", "1.0.1", True),
        ("qwen3-30b-a3b", "h200-sxm", "vllm", "0.20.0", False),
    ],
)
def test_a_router_misses_the_tensor_cores_where_the_source_says_so(model, gpu, engine, version, in_fp32):
    step = step_of(load_model(model), gpu, engine=engine, engine_version=version)
    (router,) = (op for op in gemms(step, 4096.0) if op.n == step.model.experts.count)
    assert (router.dtype == "fp32") == in_fp32
