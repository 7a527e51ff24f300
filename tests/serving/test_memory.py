"""Each release's defaults and memory rules, and what vLLM 0.26 did as it started on an H200."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.serving.layouts import HYBRID, SLIDING
from wattline.passport.store import load_passport
from wattline.serving.calibration.vllm_runs import VllmResults
from wattline.serving.configuration import Configuration
from wattline.serving.engines import as_served, default_limits, graph_tokens, policy_of
from wattline.serving.kv_layout import kv_pool, most_sequences, start_up_bytes
from wattline.serving.memory import GIB, divide_memory, working_memory
from wattline.serving.sim.kv import PrefixCache
from wattline.serving.sim.scheduler import Request, Scheduler, SchedulerConfig
from wattline.workload.model import load_model
from wattline.workload.model_config import model_from_config
from wattline.workload.steps import layer_caches

RESULTS = Path(__file__).parents[2] / "benchmarks/vllm/results/calibration"
STARTS = [json.loads(line) for line in (RESULTS / "servers.jsonl").read_text().splitlines()]
LLAMA = load_model("llama-3.1-8b")


def card(name="h100-sxm"):
    return load_passport(name).card


@pytest.mark.parametrize("start", STARTS, ids=lambda start: start["server"])
def test_memory_is_what_vllm_took_as_it_started(start):
    server, stages = VllmResults(RESULTS).servers[start["server"]], start["memory_bytes"]
    model, gpu = replace(server.model, encoder_parameters=0), card(server.gpu)  # they ran without a vision tower
    policy = policy_of("vllm", "0.26.0")
    config = replace(server.config, prefix_cache=policy.hybrid_prefix_cache or not model.has_state)
    assert (config.prefix_cache, policy.overlaps) == (start["prefix_caching"], start["async_scheduling"])
    assert default_limits("vllm", "0.26.0", gpu) == (start["max_num_seqs"], start["max_num_batched_tokens"])
    assert graph_tokens(model, gpu, config) == max(start["capture_sizes"])
    assert divide_memory(model, gpu, config).weights_bytes == pytest.approx(start["weights_bytes"], rel=0.02)

    working = working_memory(model, gpu, config)
    peak = stages["profile_run"]["peak_allocated"] - stages["device"]["allocated"] - start["weights_bytes"]
    assert working.buffer_bytes + working.peak_bytes == pytest.approx(peak, abs=0.15 * GIB)
    graphs = stages["graphs"]["process"] - stages["before_graphs"]["process"]
    assert working.graph_bytes == pytest.approx(graphs, abs=0.2 * GIB)
    sequences = server.cache_bytes / start_up_bytes(model, config, 8192)
    assert 8192 * sequences == pytest.approx(start["kv_tokens"], rel=0.001)


@pytest.mark.parametrize("folder", sorted(RESULTS.parent.glob("heldout-*")), ids=lambda folder: folder.name)
def test_the_cache_is_what_vllm_sized_for_itself(folder):
    for start in map(json.loads, (folder / "servers.jsonl").read_text().splitlines()):
        model, gpu, config, _ = VllmResults(folder).servers[start["server"]]
        model = replace(model, encoder_parameters=0)
        sequences = divide_memory(model, card(gpu), config).cache_bytes / start_up_bytes(model, config, 8192)
        assert 0.98 < 8192 * sequences / start["kv_tokens"] <= 1, start["server"]


def test_graphs_count_against_the_fraction_in_the_releases_that_size_them():
    def lost_bytes(model, version):
        config = Configuration(engine_version=version, memory_fraction=0.9)
        memory, working = divide_memory(model, card(), config), working_memory(model, card(), config)
        rest = 0.9 * (card().memory_bytes - card().reserved_bytes) - memory.weights_bytes - memory.cache_bytes
        return rest - working.buffer_bytes - working.peak_bytes

    versions = ("0.19.0", "0.20.0", "0.26.0", "0.29.0", "0.36.0")
    assert [lost_bytes(LLAMA, each) > 0.5 * GIB for each in versions] == [False, True, False, True, True]
    assert [lost_bytes(HYBRID, each) > 0.5 * GIB for each in versions] == [False, True, True, True, True]
    early = replace(HYBRID, vllm_runner_v2="0.28")
    assert [lost_bytes(early, each) > 0.5 * GIB for each in ("0.27.1", "0.28.0", "0.29.0")] == [True, False, True]


def test_the_newest_vllm_takes_all_free_memory_but_a_margin():
    config = Configuration()
    memory, working = divide_memory(LLAMA, card(), config), working_memory(LLAMA, card(), config)
    taken = memory.weights_bytes + memory.cache_bytes + working.buffer_bytes + working.peak_bytes + working.graph_bytes
    assert memory.fraction == 1
    assert 2 * GIB < card().memory_bytes - taken < 2.5 * GIB


@pytest.mark.parametrize(
    ("engine", "version", "gpu", "step", "graph"),
    [
        ("vllm", "0.27.1", "b200", 8192, 512),
        ("vllm", "0.28.0", "b200", 16384, 1024),
        ("vllm", "", "b200", 16384, 8192),
        ("vllm", "", "a100-sxm", 2048, 512),
        ("vllm", "", "l4", 2048, 512),
        ("sglang", "0.5.9", "l4", 2048, 0),
        ("sglang", "v0.5.10.post1", "h100-sxm", 8192, 8192),
        ("sglang", "", "l4", 4096, 4096),
        ("sglang", "", "mi300x", 16384, 0),
    ],
)
def test_default_steps_and_graphs_follow_the_release_and_the_gpu(engine, version, gpu, step, graph):
    sequences, tokens = default_limits(engine, version, card(gpu))
    config = Configuration(engine, version, max_sequences=sequences, max_step_tokens=tokens)
    assert (tokens, graph_tokens(LLAMA, card(gpu), config)) == (step, graph)


def test_a_hybrid_request_holds_three_state_blocks_and_reuses_only_whole_blocks():
    pool = kv_pool(HYBRID, Configuration(), 100 * 16 * 784 * 4096, 100)
    assert (pool.capacity_tokens, 100 + pool.sequence_tokens) == (100 * 784, 4 * 784)
    scheduler = Scheduler(SchedulerConfig(8, 8192, pool), PrefixCache(1000, 16))
    scheduler.waiting.extend(Request(number, 2000, 1, range(blocks)) for number, blocks in enumerate((100, 100, 40)))
    assert [tokens for _, tokens in scheduler.schedule()] == [2000, 2000 - 2 * 784, 2000]


def test_sglangs_state_pool_holds_a_few_requests_unless_its_radix_cache_is_off():
    def most(version, **changes):
        return most_sequences(HYBRID, Configuration("sglang", version, **changes), 15 * GIB, 1000)

    assert (most("1.0.1"), most("0.5.9")) == (9, 16)  # 48 states of 147 MiB, at five or three a request
    running = most("1.0.1", prefix_cache=False)
    pool = kv_pool(HYBRID, Configuration("sglang", max_sequences=running, prefix_cache=False), 15 * GIB, 1000)
    assert 60 < running <= pool.capacity_tokens / 1000


def test_sglangs_sliding_pool_saves_little_on_long_sequences():
    def held(engine):
        pool = kv_pool(SLIDING, Configuration(engine), 50 * GIB, 32000)
        return pool.capacity_tokens / (32000 + pool.sequence_tokens)

    assert held("sglang") == pytest.approx(50 * GIB / (32000 * 4096 * (5 + 0.8 * 29)), rel=0.01)
    assert held("vllm") == pytest.approx(50 * GIB / (4096 * (5 * 32000 + 30 * 1040)), rel=0.01)


@pytest.mark.parametrize(
    ("keys", "engine", "element_bytes"),
    [
        ({"model_type": "qwen3_next"}, "vllm", 2),
        ({"model_type": "qwen3_next"}, "sglang", 4),
        ({"model_type": "qwen3_next", "mamba_ssm_dtype": "float32"}, "vllm", 4),
        ({"model_type": "qwen3_5"}, "vllm", 4),
    ],
)
def test_vllm_keeps_a_state_in_16_bits_unless_the_model_asks_for_32(keys, engine, element_bytes):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 16, "vocab_size": 151936}
    sizes |= {"num_key_value_heads": 2, "head_dim": 256, "intermediate_size": 5120, "max_position_embeddings": 8192}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = model_from_config(sizes | keys, "hybrid")
    *_, state = layer_caches(as_served(model, engine))
    assert state.bytes == element_bytes * 32 * 128 * 128 + 2 * 3 * 8192
    if engine == "vllm":  # whose block holds one state: its log gives 544 tokens for Qwen3-Next
        assert kv_pool(model, Configuration(), 10 * GIB, 1000).hit_tokens == {2: 544, 4: 1056}[element_bytes]
