import contextlib
import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.workload.model import BUNDLED, load_model
from wattline.workload.model_config import model_from_config
from wattline.workload.model_families import FAMILIES, SIZE_KEYS
from wattline.workload.ops import Attention
from wattline.workload.steps import attention_ops, elementwise_ops, kv_bytes, layer_caches, matmul_ops, weight_bytes

SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "max_position_embeddings": 4096,
}
LINEAR = {
    "full_attention_interval": 3,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
COMPRESSED = {"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 4, 128, 128, 0], "head_dim": 512}
COMPRESSED |= {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
COMPRESSED |= {"index_topk": 512, "index_n_heads": 4, "index_head_dim": 128}
MAMBA = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M-M-", "ssm_state_size": 16}
MAMBA |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1}
GEMMA_E = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
GEMMA_E |= {"use_double_wide_mlp": True, "vocab_size_per_layer_input": 100}
# What each checkpoint stores beyond the language model's distinct parameters.
ALSO_STORED = {
    "Qwen--Qwen3-0.6B.json": 151936 * 1024,  # the tied embedding, again
    "openai-community--gpt2.json": 12 * 1024 * 1024,  # masks
    "openai--gpt-oss-20b.json": 24 * 32 * 3 * 2880 * 2880 // 32,  # a scale for each 32 of the experts' weights
    "openai--gpt-oss-120b.json": 36 * 128 * 3 * 2880 * 2880 // 32,
    "google--gemma-4-26B-A4B.json": 262144 * 2816,
}


def small(**changes):
    return model_from_config(SMALL | changes, "small")


def test_parameter_counts_match_the_checkpoints(shared):
    with (shared / "models/parameter_counts.csv").open() as file:
        for row in csv.DictReader(file):
            model = load_model(shared / "models" / row["config"])
            counted = model.parameters + model.encoder_parameters + ALSO_STORED.get(row["config"], 0)
            # Whole checkpoints also hold multi-token heads and a vision tower's projections.
            slack = 0.02 if "whole" in row["caveat"] else 1e-6
            assert counted == pytest.approx(int(row["stored_elements"]), rel=slack), row["config"]
            assert not model.approximate


def test_bundled_models_are_their_configs(shared):
    bundled = {replace(model, name="", source="") for model in BUNDLED.values()}
    for path in (shared / "models").glob("*.json"):
        assert replace(load_model(path), name="", source="") in bundled or "GLM" in path.name, path.name


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen3-14b", 14.8), ("gemma-3-4b", 4.3), ("gemma-3-27b", 27.4), ("gemma-4-31b", 31.3)]
)
def test_bundled_models_have_their_published_sizes(name, billions):
    assert round((BUNDLED[name].parameters + BUNDLED[name].encoder_parameters) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
        ),
        ("qwen2_moe", {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 48}),
        ("qwen3_next", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("gemma2", {}),
        ("gemma3_text", {}),
        ("phi3", {"pad_token_id": 0}),
        ("olmo2", {}),
        ("granite", {}),
        ("starcoder2", {}),
        ("gpt_neox", {"num_key_value_heads": 4}),
        ("deepseek_v3", {"n_routed_experts": 8, "num_key_value_heads": 4}),
        ("glm4_moe", {"n_routed_experts": 8}),
        ("glm4_moe_lite", {"n_routed_experts": 8, "num_key_value_heads": 4}),
        ("glm_moe_dsa", {"n_routed_experts": 8, "num_key_value_heads": 4, "index_topk_freq": 3}),
        ("deepseek_v4", {"n_routed_experts": 8, "num_key_value_heads": 1, "o_groups": 2}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
        ("gemma4_text", GEMMA_E),
        ("mimo_v2_flash", {"n_routed_experts": 8}),
        ("minimax_m3_vl_text", {"layer_types": ["full_attention", "minimax_m3_sparse"] * 3}),
        ("nemotron_h", {"hybrid_override_pattern": "M*M-ME", "moe_latent_size": 32}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 3, "mamba_n_heads": 4}),
        ("granitemoe", {}),
        ("ernie4_5_moe", {"moe_num_experts": 8}),
        ("ministral3", {}),
        ("olmo3", {}),
    ],
)
def test_parameter_counts_match_transformers(family, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**SMALL | {"model_type": family} | changes)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)
    model = model_from_config(json.loads(config.to_json_string(use_diff=False)), family)
    assert model.parameters == pytest.approx(real.num_parameters(), rel=0.005)
    assert not model.approximate


def test_the_families_defaults_are_those_of_transformers():
    configs = pytest.importorskip("transformers").CONFIG_MAPPING
    for family, defaults in FAMILIES.items():
        if sizes := defaults.get("sizes"):
            real = configs[f"{family}_text" if f"{family}_text" in configs else family]().to_dict()
            ours = defaults | {key: size for key, size in zip(SIZE_KEYS, sizes, strict=True) if size}
            assert {key: real[key] for key in ours if key in real}.items() <= ours.items(), family


def test_a_nested_config_takes_its_familys_sizes():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    model = model_from_config({"text_config": text | {"sliding_window": 1024}, "vision_config": {"depth": 1}}, "")
    assert (model.parameters, model.media_tokens) == (BUNDLED["gemma-3-4b"].parameters, 256)
    assert round(model_from_config({"text_config": {"model_type": "llama"}}, "").parameters / 1e9, 2) == 6.74


def test_layers_own_configs_take_the_place_of_the_global_keys():
    gemma = {"model_type": "gemma4_text", "head_dim": 16}
    published = small(**gemma, global_head_dim=32, num_global_key_value_heads=1)
    assert published == small(**gemma, per_layer_config={"05": {"head_dim": 32, "num_key_value_heads": 1}})
    assert layer_caches(published) == [("full", 1, 128, np.inf), ("sliding", 5, 128, 512)]


def test_searched_layers_may_lack_attention_and_differ_in_width():
    whole = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 12}}
    thinned = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1}}
    model = small(model_type="nemotron-nas", block_configs=[whole, thinned, thinned] * 2)
    assert (model.layers, model.blocks, model.mlps) == (6, 8, [(512, 2), (256, 4)])
    assert model.parameters == 2 * 64 * 192 + 3 * 64 * (2 * 512 + 4 * 256) + 2 * 6400 + 9 * 64
    assert model.cut(1).layers == 1


def test_yarn_stretches_the_context_but_not_the_native_one():
    model = small(rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048})
    assert (model.native_context, model.max_context, small().native_context) == (4096, 8192, 4096)


def test_sparse_attention_reads_only_its_top_k_but_scores_every_token():
    sparse, dense = BUNDLED["deepseek-v3.2"], BUNDLED["deepseek-v3"]
    assert (kv_bytes(sparse, 1), kv_bytes(sparse, 1, kv="fp8")) == (61 * (1152 + 132), 61 * (656 + 132))
    attending, scoring, _ = attention_ops(sparse, 1, 1, np.array([2048.0, 131072.0]), packed=True)
    assert list(attending.bytes) == 2 * [attention_ops(dense, 1, 1, 2048, packed=True)[0].bytes]
    assert list(scoring.bytes) == [61 * 132 * 2048, 61 * 132 * 131072]


def test_a_compressed_cache_grows_by_an_entry_for_every_so_many_tokens():
    model = small(**COMPRESSED)
    assert kv_bytes(model, 2048) - kv_bytes(model, 1024) == 2 * 256 * (1024 + 132) + 3 * 8 * 1024
    ops = attention_ops(model, 1, 1, 12800, packed=True)
    assert [op.keys for op in ops if isinstance(op, Attention)] == [128, 128 + 512, 128 + 100]


def test_chunked_layers_hold_a_chunk_and_read_half_of_one():
    model = small(model_type="llama4_text", head_dim=16, attention_chunk_size=1000)
    assert kv_bytes(model, 9000) == 128 * (9000 + 5 * 1000)
    assert list(attention_ops(model, 1, 1, np.array([800.0, 9000.0]), packed=True)[1].keys_seen) == [800, 500]


@settings(max_examples=50)
@given(st.data())
def test_any_wrong_value_is_refused_or_gives_a_model_with_finite_costs(data):
    config = SMALL | data.draw(st.sampled_from([LINEAR, COMPRESSED, MAMBA]))
    key = data.draw(st.sampled_from([*config, "per_layer_config", "block_configs", "moe_layer_freq", "index_topk"]))
    wrong = data.draw(st.sampled_from([None, 0, 1, -1, 0.5, "", "x", True, [], [[]] * 6, [1] * 6, {}, {"1": 2}]))
    with contextlib.suppress(UserError):
        model = model_from_config(config | {key: wrong}, "")
        ops = [*matmul_ops(model, 8, 1), *attention_ops(model, 1, 8, 8, packed=False), *elementwise_ops(model, 8)]
        assert 0 < sum(op.bytes for op in ops) + weight_bytes(model) + kv_bytes(model, 8) < np.inf


def test_a_config_may_hold_pythons_infinity(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | MAMBA | {"time_step_limit": [0, np.inf]}))
    model = load_model(tmp_path)
    assert (model.blocks, layer_caches(model)[1][:3]) == (6, ("state", 3, 4 * 4 * 16 * 8 + 2 * 3 * 64))


@pytest.mark.parametrize(
    ("name", "context", "expected"),
    [
        ("meta-llama--Meta-Llama-3.1-8B", 1, 32 * 8 * 128 * 4),
        ("Qwen--Qwen3-0.6B", 1, 28 * 8 * 128 * 4),  # head_dim is not hidden / heads
        ("Qwen--Qwen2.5-7B-Instruct", 200_000, 200_000 * 28 * 4 * 128 * 4),  # its sliding window is switched off
        ("deepseek-ai--DeepSeek-V3", 1, 61 * 576 * 2),
        ("openai--gpt-oss-20b", 1000, 12 * (1000 + 128) * 8 * 64 * 4),
        ("google--gemma-4-26B-A4B", 5000, 4 * (5 * 5000 * 2 * 512 + 25 * 1024 * 8 * 256)),
        ("Qwen--Qwen3.5-27B", 1000, 16 * 1000 * 4 * 256 * 4 + 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)),
    ],
)
def test_kv_bytes(shared, name, context, expected):
    assert kv_bytes(load_model(shared / f"models/{name}.json"), context) == expected


def test_gpus_share_kv_heads_only_down_to_one_and_a_latent_cache_not_at_all():
    qwen, deepseek = load_model("qwen3-235b-a22b"), load_model("deepseek-v3")
    assert kv_bytes(qwen, 1) == 4 * kv_bytes(qwen, 1, tp=4) == 8 * kv_bytes(qwen, 1, tp=8, kv="fp8")
    assert kv_bytes(deepseek, 1, tp=8) == kv_bytes(deepseek, 1)


def test_all_experts_take_memory_and_only_those_in_use_take_time():
    model = load_model("mixtral-8x7b")
    assert weight_bytes(model) == 2 * model.parameters
    assert round(model.active_parameters / 1e9, 1) == 12.9
    moved = sum(op.bytes for op in matmul_ops(model, np.array([1.0, 64.0]), 1))
    assert moved == pytest.approx([2 * model.active_parameters, 2 * model.parameters], rel=0.02)


@given(st.sampled_from(sorted(BUNDLED)), st.integers(1, 10_000))
def test_arithmetic_is_twice_the_active_matrices_for_each_token(name, tokens):
    model = BUNDLED[name]
    matrices = model.active_parameters - model.vector_parameters - (not model.tied) * model.vocab * model.hidden
    assert sum(op.flops for op in matmul_ops(model, tokens, tokens)) == pytest.approx(2 * tokens * matrices)
    ops = [*attention_ops(model, 2, 1, tokens, packed=True), *elementwise_ops(model, tokens)]
    assert all(0 < op.bytes < np.inf for op in ops)
    assert model.cut(2).layers == 2


def test_a_card_without_a_type_multiplies_in_bf16_and_still_reads_quantized_weights():
    qkv = matmul_ops(load_model("llama-3.1-8b"), 1, 1, weights="fp8", native={"bf16"})[0]
    assert (qkv.dtype, qkv.weight_bytes) == ("bf16", 1.0)


@pytest.mark.parametrize("key", ["model_max_length", "max_sequence_length", "seq_len"])
def test_a_context_length_under_another_of_vllms_names_is_read(key):
    model = small(max_position_embeddings=None, **{key: 32768})
    assert (model.max_context, model.approximate) == (32768, ())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"head_dim": 32}, 6 * 1000 * 2 * 64 * 2),
        ({"sliding_window": 100, "use_sliding_window": False}, 6 * 1000 * 2 * 32 * 2),
        ({"model_type": "gemma3_text", "sliding_window": 100}, (1000 + 5 * 100) * 2 * 512 * 2),
        ({"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}, 6 * 1000 * 32 * 2),
        (LINEAR, 2 * 1000 * 2 * 32 * 2 + 4 * (4 * 8 * 8 * 4 + 3 * 64 * 2)),
    ],
    ids=["head_dim", "window off", "sliding", "latent", "linear"],
)
def test_kv_bytes_of_each_kind_of_attention_in_a_multimodal_config(tmp_path, changes, expected):
    vision = {"hidden_size": 8, "intermediate_size": 16, "depth": 2}
    config = {"text_config": SMALL | changes, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-16")
    model = load_model(tmp_path)
    assert (kv_bytes(model, 1000), model.encoder_parameters) == (expected, 2 * (4 * 8 * 8 + 2 * 8 * 16))


def test_a_token_in_the_hubs_error_is_not_shown(monkeypatch):
    def refuse(*_):
        raise OSError(f"{'.' * 170} bad token hf_{'a1B2' * 8}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match="cannot fetch") as caught:
        load_model("someone/gated")
    assert "a1B2" not in str(caught.value)


def test_an_unknown_architecture_is_marked_approximate():
    assert "the architecture novel is unknown" in small(model_type="novel").approximate[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "not a decoder-only"),
        ({"hybrid_override_pattern": "M-M*"}, "state-space"),
        ({"mamba_d_state": 16}, "state-space"),
        ({"layer_types": ["mamba"] * 6}, "mamba layers are not modelled"),
        ({"layer_types": ["full_attention"]}, "each of the 6 layers"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": -4}, "positive whole number"),
        ({"hidden_size": "wide"}, "positive whole number"),
        ({"num_hidden_layers": 10**8}, "the limit is"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_local_experts": 2, "num_experts_per_tok": 3}, "has only 2"),
    ],
)
def test_configs_that_cannot_be_modelled_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        small(**changes)


def test_a_model_is_found_by_file_folder_name_or_id(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    assert load_model(tmp_path) == load_model(tmp_path / "config.json")
    assert load_model("Llama-3.1-8B") is load_model("meta-llama/Llama-3.1-8B-Instruct")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, file: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_model("someone/small").source == "someone/small"
    for spec, message in (
        ("lama-3.1-8b", "did you mean llama-3.1-8b"),
        (tmp_path.parent, "no config.json"),
        ("", "no model"),
    ):
        with pytest.raises(UserError, match=message):
            load_model(spec)
