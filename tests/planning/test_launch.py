"""A plan's commands are those of the release that it predicts, within the limits that the engine starts with."""

import json
import shlex

import pytest
from msgspec.structs import replace

from tests.serving.layouts import HYBRID, SLIDING
from wattline.core.errors import UserError
from wattline.passport.store import load_passport
from wattline.planning.candidates import CandidateBuilder
from wattline.planning.launch import launch_lines
from wattline.planning.question import Gpu, PlanQuestion
from wattline.planning.samples.cost import Sampler
from wattline.planning.throughput import full_pace
from wattline.serving.cases import MemoryCase, ServeCase, predict_memory, predict_serve
from wattline.serving.configuration import Configuration, Speculation
from wattline.serving.cost.step_table import Typical
from wattline.serving.kv_layout import start_up_bytes
from wattline.serving.memory import divide_memory
from wattline.serving.routing.heat import build_machine
from wattline.serving.sim.simulate import Slo
from wattline.workload.model import load_model
from wattline.workload.traffic_synthetic import synthetic_traffic

LLAMA = load_model("llama-3.1-8b")


def lines(model, config, gpu="h100-sxm"):
    return launch_lines(model, load_passport(gpu).card, [(config, 1)], "round-robin")


def builder(model, gpu="h100-sxm", **changes):
    usual = {"traffic": synthetic_traffic(100, 50, rate_per_s=2, requests=20), "slo": Slo(1.0), "tp": (1,), "pp": (1,)}
    return CandidateBuilder(PlanQuestion(model=model, gpus=(Gpu.load(gpu),), **usual | changes))


def candidate(model, gpu="h100-sxm", **changes):
    built = builder(model, gpu, **changes)
    return built.build_roomy(*next(built.configs()))


@pytest.mark.parametrize(
    ("engine", "version", "head"),
    [
        ("vllm", None, "vLLM 0.36.0"),
        ("vllm", "0.26.0", "vLLM 0.26.0"),
        ("vllm", "nightly", "vLLM 0.36.0"),
        ("vllm", "0.26.0\nreboot", "vLLM 0.26.0"),
        ("sglang", None, "SGLang 1.0.1"),
    ],
)
def test_the_version_printed_is_the_version_predicted(engine, version, head):
    config = builder(LLAMA, engine=engine, engine_version=version).base_config(Gpu.load("h100-sxm"))
    assert lines(LLAMA, config)[:-1] == [f"# {head}: run on 1 GPU"]


@pytest.mark.parametrize("version", ["0.8.5", "0.37.0"])
def test_a_release_that_was_not_checked_is_said_to_be(version):
    assert "0.13.0 to 0.36.0 only" in lines(LLAMA, Configuration(engine_version=version))[1]


@pytest.mark.parametrize(("version", "flag"), [("0.5.13", "--cuda-graph-max-bs"), ("", "--cuda-graph-max-bs-decode")])
def test_sglangs_line_has_its_releases_flags_and_turns_metrics_on(version, flag):
    assert {flag, "--enable-metrics"} <= set(shlex.split(lines(LLAMA, Configuration("sglang", version))[-1]))


def test_each_vendors_tool_sets_the_power_limit():
    capped = Configuration(power_limit_w=500)
    assert lines(LLAMA, capped)[-2] == "sudo nvidia-smi --power-limit=500"
    assert lines(LLAMA, capped, "mi300x")[-2] == "sudo amd-smi set --gpu all --power-cap 500"


@pytest.mark.parametrize(
    ("engine", "version", "flag"),
    [("vllm", "0.29.0", None), ("vllm", "0.30.0", "--hf-overrides"), ("sglang", "", "--json-model-override-args")],
)
def test_a_length_that_needs_yarn_is_written_into_the_config_where_the_engine_would_refuse_it(engine, version, flag):
    model = replace(LLAMA, unscaled_context=32768)
    within, beyond = (lines(model, Configuration(engine, version, max_length=n))[-1] for n in (32768, 50000))
    assert "max_position_embeddings" not in within
    assert (f"""{flag} '{{"max_position_embeddings":131072}}'""" in beyond) == bool(flag)


def test_a_checkpoints_fp8_cache_is_planned_for_and_can_be_overruled():
    model = replace(LLAMA, kv="fp8")
    assert candidate(model).config.kv == "fp8"
    assert "--kv-cache-dtype bfloat16" in lines(model, candidate(model, kv=("bf16",)).config)[-1]
    with pytest.raises(UserError, match="--kv bf16"):
        candidate(model, "t4")


def test_the_memory_fraction_leaves_room_for_what_the_release_does_not_count():
    assert "--gpu-memory-utilization" not in lines(LLAMA, candidate(LLAMA, "l4").config)[-1]
    older = [candidate(LLAMA, gpu, engine_version="0.26.0").config.memory_fraction for gpu in ("l4", "h100-sxm")]
    assert older == [0.88, 0.92]
    built = builder(LLAMA)
    assert built.build(*next(built.configs()), disaggregated=True).config.memory_fraction == 0.92


def test_no_split_cuts_a_quantization_group():
    def splits(model):
        return {(config.tp, config.ep) for _, config in builder(model, tp=()).configs() if config.dp == 1}

    assert splits(replace(LLAMA, ffn=231 * 128, weights="w4a16")) == {(1, 1)}
    assert splits(replace(LLAMA, ffn=231 * 128)) == {(1, 1), (2, 1), (4, 1), (8, 1)}
    blocks = splits(replace(load_model("qwen3-235b-a22b"), weights="fp8", fp8_blocks=True))  # experts of 12 blocks
    assert blocks == {(1, 1), (2, 1), (2, 2), (4, 1), (4, 4), (8, 8), (16, 16)}


@pytest.mark.parametrize(("model", "least"), [(replace(LLAMA, media_tokens=2496), 2496), (HYBRID, 784)])
def test_a_step_holds_a_whole_image_and_a_whole_mamba_block(model, least):
    built = builder(model)
    gpu, config = next(built.configs())
    assert built.build(gpu, replace(config, max_sequences=8, max_step_tokens=256)).config.max_step_tokens == least


def test_vllm_gets_no_more_sequences_than_it_has_mamba_blocks():
    built = candidate(HYBRID, max_sequences=1024)
    blocks = divide_memory(HYBRID, built.card, built.config).cache_bytes / (16 * 784 * 4096)
    assert blocks / 4 <= built.config.max_sequences < blocks < 1024  # a request takes four


def test_the_maximum_length_passes_vllms_check_of_sliding_layers():
    model, traffic = replace(SLIDING, ffn=30000), synthetic_traffic(2000, 50, rate_per_s=2, requests=20)
    built = candidate(model, "l4", max_length=100_000, max_sequences=32, traffic=traffic)
    cache_bytes = divide_memory(model, built.card, built.config).cache_bytes
    assert 0.8 < start_up_bytes(SLIDING, built.config, built.config.max_length) / cache_bytes <= 0.9


def test_a_hybrid_model_counts_on_a_prefix_cache_only_where_it_gets_one():
    assert [candidate(HYBRID, engine_version=v).config.prefix_cache for v in ("0.27.1", "0.28.0")] == [False, True]
    unshared = candidate(HYBRID, engine="sglang").config
    assert "--disable-radix-cache" in lines(HYBRID, unshared)[-1]
    traffic = synthetic_traffic(100, 50, rate_per_s=2, requests=20, shared_prefix_tokens=64)
    built = builder(HYBRID, engine="sglang", traffic=traffic)
    off, on = (built.build_roomy(*each).config for each in built.configs())
    assert (off.prefix_cache, on.prefix_cache) == (False, True)
    assert on.max_sequences < 16 < 64 < off.max_sequences


def test_a_draft_from_a_lone_config_gets_a_placeholder():
    drafted = Speculation(3, 0.7, replace(load_model("qwen3-0.6b"), source=""))
    for engine in ("vllm", "sglang", "wattline"):
        *_, note, line = lines(load_model("qwen3-8b"), Configuration(engine, speculation=drafted))
        assert "DRAFT_MODEL" in note
        assert "DRAFT_MODEL" in line


def test_launch_lines_set_what_decides_whether_an_engine_starts():
    model = replace(load_model("qwen3-235b-a22b"), source="my models/qwen; rm")
    config = Configuration(weights="fp8", kv="fp8", tp=4, ep=4, max_sequences=64, max_length=4096, memory_fraction=0.9)
    assert shlex.split(lines(model, config)[-1]) == [
        *("vllm", "serve", "my models/qwen; rm", "--tensor-parallel-size", "4", "--enable-expert-parallel"),
        *("--max-model-len", "4096", "--gpu-memory-utilization", "0.9", "--max-num-seqs", "64"),
        *("--max-num-batched-tokens", "8192", "--quantization", "fp8", "--kv-cache-dtype", "fp8"),
    ]
    drafted = replace(config, weights="w4a16", speculation=Speculation(3, 0.7, load_model("qwen3-0.6b")))
    words = shlex.split(lines(model, drafted)[-1])
    assert words[2] == "W4A16_CHECKPOINT"
    assert json.loads(words[-1]) == {"method": "draft_model", "model": "Qwen/Qwen3-0.6B", "num_speculative_tokens": 3}


def test_our_engines_launch_line_is_one_that_its_command_takes(wattline, monkeypatch):
    pytest.importorskip("torch")
    drafted = Speculation(3, 0.7, load_model("qwen3-0.6b"))
    config = Configuration(
        "wattline", weights="w4a16", kv="fp8", max_sequences=64, max_length=4096, memory_fraction=0.8
    )
    *notes, line = lines(load_model("qwen3-8b"), replace(config, speculation=drafted))
    assert "wattline quantize" in notes[-1]

    def load(spec, settings):
        raise UserError(f"{spec} {settings.weights} {settings.kv} {settings.max_sequences} {settings.draft_tokens}")

    monkeypatch.setattr("wattline.engine.decoding.load.load", load)
    assert "Qwen/Qwen3-8B w4a16 fp8 64 3" in wattline(*shlex.split(line)[1:]).err


@pytest.mark.parametrize(
    ("gpu", "last", "version"),
    [("t4", "", "0.36.0"), ("v100", "", "0.19.0"), ("h100-sxm", "0.28", "0.28.0"), ("v100", "0.28", "0.19.0")],
)
def test_the_default_release_is_the_newest_that_serves_the_model_on_the_gpu(gpu, last, version):
    model = replace(load_model("qwen3-0.6b"), last_vllm=last)
    config = candidate(model, gpu).config
    printed = "\n".join(lines(model, config, gpu))
    assert (config.engine_version, f"vLLM {version}" in printed, "--engine-version" in printed) == (
        version,
        True,
        False,
    )


@pytest.mark.parametrize("load", [{}, {"concurrency": 32, "input_tokens": 4000, "output_tokens": 16}])
def test_a_prediction_takes_the_same_release_as_a_plan(load):
    kind, predict = (ServeCase, predict_serve) if load else (MemoryCase, predict_memory)
    default, last, newest = (
        predict(kind(gpu="v100", model="qwen3-8b", engine_version=version, **load)) for version in ("", "0.19", "0.36")
    )
    assert default == last != newest


@pytest.mark.parametrize(
    "outcome",
    [
        lambda model, gpu, config: full_pace(model, gpu.card, config, 4000, 400),
        lambda model, gpu, config: Sampler(model, gpu, config, 4000, 400).spend(64),
        lambda model, gpu, config: build_machine(model, gpu.card, config, Typical(500, 600)).replica.limits,
    ],
    ids=["jobs and capacity", "samples", "gateway"],
)
def test_every_other_replica_takes_that_release_too(outcome):
    default, last, newest = (
        outcome(LLAMA, load_passport("v100"), Configuration(engine_version=version)) for version in ("", "0.19", "0.36")
    )
    assert default == last != newest


@pytest.mark.parametrize(
    ("engine", "gpu", "need"),
    [
        ("trtllm", "mi300x", "NVIDIA"),
        ("trtllm", "t4", "Ampere"),
        ("sglang", "t4", "Ampere"),
        ("wattline", "v100", "Ampere"),
    ],
)
def test_an_engine_is_refused_on_a_gpu_that_it_does_not_start_on(wattline, engine, gpu, need):
    lengths = ["--input-tokens", 100, "--output-tokens", 10]
    for command in (
        ["plan", "qwen3-0.6b", "--rate", 1, "--ttft", "1s"],
        ["predict", "qwen3-0.6b", "--concurrency", 1],
        *[["job", "qwen3-0.6b", "--requests", 100]] * (engine != "wattline"),
    ):
        run = wattline(*command, *lengths, "--gpu", gpu, "--engine", engine)
        assert (run.status, need in run.err) == (2, True), run.err


@pytest.mark.parametrize(
    ("engine", "gpu", "weights"),
    [("vllm", "b200", "w8a8"), ("vllm", "v100", "fp8"), ("trtllm", "h100-sxm", "nvfp4"), ("wattline", "a100", "fp8")],
)
def test_weights_that_the_engine_has_no_kernels_for_are_refused_or_left_out(engine, gpu, weights):
    with pytest.raises(UserError, match=f"no kernels for {weights}"):
        candidate(LLAMA, gpu, engine=engine, weights=(weights,))
    built = builder(LLAMA, gpu, engine=engine, weights=(weights, "bf16"))
    [(card, config)] = built.configs()
    assert built.build(card, config).config.weights == "bf16"
    assert built.build(card, replace(config, weights=weights)) is None  # so it is never offered as a relief


def test_a_release_of_sglang_from_before_the_checked_ones_may_take_turing():
    assert candidate(load_model("qwen3-0.6b"), "t4", engine="sglang", engine_version="0.4.3")
