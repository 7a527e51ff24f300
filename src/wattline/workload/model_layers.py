"""What each layer of a config holds. The `layers` of every record made here is one."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from wattline.workload.model_families import ConfigReader
from wattline.workload.model_shape import AttentionLayers, Experts, Indexer

_MAX_LAYERS = 4096
_ORDINARY = ("full_attention", "attention", "sliding_attention", "chunked_attention")
_SPARSE = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")
_POOLED = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}  # tokens in an entry
_NEMOTRON_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_STATE_SPACE_KEYS = ("hybrid_override_pattern", "attn_layer_period", "mamba_d_state", "ssm_state_size", "state_size")


class DecoderLayer(NamedTuple):
    attention: AttentionLayers | None
    ffn: int  # of its ordinary MLP; 0: it has none
    experts: Experts | None


class _LayerKind(NamedTuple):
    """What sets a layer apart from the others of its config."""

    attention: str
    sparse: bool  # it has experts
    borrows_cache: bool
    has_indexer: bool


def read_layers(config: ConfigReader, doubts: list[str]) -> list[DecoderLayer]:
    if config.family not in ("nemotron_h", "granitemoehybrid") and any(key in config.data for key in _STATE_SPACE_KEYS):
        raise config.error(f"the state-space layers of {config.family[:40]} are not modelled")
    types = _layer_types(config)
    count = len(types)
    owners = count - config.size("num_kv_shared_layers", default=0)
    borrowing = [index >= owners for index in range(count)]
    kinds = map(_LayerKind, types, _expert_layers(config, types), borrowing, _indexer_layers(config, count))
    changes = _changes(config, count, doubts)
    known: dict[tuple[_LayerKind, str], DecoderLayer] = {}
    layers = []
    for kind, own in zip(kinds, changes, strict=True):
        if (key := (kind, repr(own))) not in known:
            known[key] = _layer(config.changed(own), kind, doubts)
        layers.append(known[key])
    return layers


def _layer_types(config: ConfigReader) -> list[str]:
    size = config.size
    listed = config.listed("layer_types", "layers_block_type")
    if config.family == "nemotron_h":  # its list alone says how many layers it has
        pattern = str(config.data.get("hybrid_override_pattern") or "")
        listed = listed or [_NEMOTRON_BLOCKS.get(mark, mark) for mark in pattern]
        count = len(listed) or size("hybrid_override_pattern")
    else:
        count = size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if count > _MAX_LAYERS:
        raise config.error(f"it has {count} layers, and the limit is {_MAX_LAYERS}")

    def marked(marks: list[Any], kind: str) -> list[str]:
        return [kind if mark else "full_attention" for mark in marks[:count]]

    def but_every(interval: int, kind: str) -> list[str]:
        return marked([(index + 1) % interval for index in range(count)], kind)

    if listed:  # such lists may go on to the layers of multi-token prediction
        if len(listed) < count:
            raise config.error(f"layer_types must list each of the {count} layers")
        return [str(kind) for kind in listed[:count]]
    if ratios := config.listed("compress_ratios", layers=count):
        names = {0: "sliding_attention"} | {tokens: name for name, tokens in _POOLED.items()}
        return [next((names[n] for n in names if n == ratio), f"{ratio}-fold compressed") for ratio in ratios[:count]]
    if marks := config.listed("hybrid_layer_pattern", layers=count):
        return marked(marks, "sliding_attention")
    if marks := config.part("sparse_attention_config").listed("sparse_attention_freq", layers=count):
        return marked(marks, "indexed_attention")
    if delta := config.part("linear_attn_config").listed("kda_layers"):
        return marked([index + 1 in delta for index in range(count)], "linear_attention")
    if size("index_topk", default=0):
        return ["indexed_attention"] * count
    if size("attention_chunk_size", default=0):
        marks = config.listed("no_rope_layers", layers=count)
        every = size("no_rope_layer_interval", default=count + 1)
        return marked(marks, "chunked_attention") or but_every(every, "chunked_attention")
    if every := size("full_attention_interval", default=0):
        return but_every(every, "linear_attention")
    if config.data.get("use_sliding_window") is False or not size("sliding_window", default=0):
        return ["full_attention"] * count
    if every := size("_sliding_window_pattern", "sliding_window_pattern", default=0):
        return but_every(every, "sliding_attention")
    full = size("max_window_layers", default=0)
    return marked([index >= full for index in range(count)], "sliding_attention")


def _expert_layers(config: ConfigReader, types: list[str]) -> list[bool]:
    count = len(types)
    if _expert_count(config) <= 1 or config.data.get("enable_moe_block") is False:
        return [False] * count
    if config.family == "nemotron_h":
        return [kind == "moe" for kind in types]
    if marks := config.listed("mlp_layer_types", "moe_layer_freq", layers=count):
        return [mark not in ("dense", 0) for mark in marks[:count]]
    if sparse := config.listed("moe_layers"):
        return [index in sparse for index in range(count)]
    first = config.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    steps = "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "moe_layer_interval"
    every, dense = config.size(*steps, default=1), config.listed("mlp_only_layers")
    return [index >= first and (index + 1) % every == 0 and index not in dense for index in range(count)]


def _indexer_layers(config: ConfigReader, count: int) -> list[bool]:
    """Which layers, if they are sparse, choose their own tokens."""
    pattern = config.data.get("index_topk_pattern")
    spelled = config.changed({"index_topk_pattern": list(pattern)}) if isinstance(pattern, str) else config
    if marks := spelled.listed("indexer_types", "index_topk_pattern", layers=count):
        return [mark in ("full", "F") for mark in marks[:count]]
    every, first = config.size("index_topk_freq", default=1), config.size("index_skip_topk_offset", default=2)
    return [index < first or (index + 1 - first) % every == 0 for index in range(count)]


def _changes(config: ConfigReader, count: int, doubts: list[str]) -> list[dict[str, Any]]:
    """Each layer's own values of the config's keys."""
    if blocks := config.listed("block_configs", layers=count):
        return [
            _searched_block(config, config.changed({"block": each}).part("block"), doubts) for each in blocks[:count]
        ]
    per_layer = config.part("per_layer_config")
    own = {key.lstrip("0"): per_layer.part(key).data for key in per_layer.data}
    if any(changes.get("skip") for changes in own.values()):
        doubts.append("the parts that its layers skip are counted")
    return [own.get(str(index).lstrip("0"), {}) for index in range(count)]


def _searched_block(config: ConfigReader, block: ConfigReader, doubts: list[str]) -> dict[str, Any]:
    """A layer of a model that architecture search has thinned (Llama-Nemotron)."""
    attention, ffn = block.part("attention"), block.part("ffn")
    if attention.flag("replace_with_linear") or ffn.flag("replace_with_linear") or attention.data.get("window_length"):
        doubts.append("its windows, and the matrices that stand in for whole blocks, are left out")
    changes: dict[str, Any] = {"lacks_attention": attention.flag("no_op", "replace_with_linear")}
    if not changes["lacks_attention"]:
        changes["num_key_value_heads"] = config.size("num_attention_heads") // attention.size("n_heads_in_group")
    if ffn.flag("no_op", "replace_with_linear"):
        return changes | {"lacks_mlp": True}
    if isinstance(times := ffn.data.get("ffn_mult"), int | float) and 0 < times < 1000:
        return changes | {"intermediate_size": -(-int(2 * times * config.size("hidden_size") / 3) // 256) * 256}
    return changes | {"intermediate_size": ffn.size("intermediate_size")}


def _layer(config: ConfigReader, kind: _LayerKind, doubts: list[str]) -> DecoderLayer:
    size = config.size
    hidden = size("hidden_size", "n_embd", "d_model")
    one_block = config.family == "nemotron_h"
    attends = not config.flag("lacks_attention") and not (one_block and kind.attention in ("mlp", "moe"))
    attention = _attention(config, kind, hidden) if attends else None
    width = size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=0)
    experts = _experts(config, width) if kind.sparse else None
    # Gemma 4 runs its ordinary MLP beside the experts; other families run one or the other.
    if config.flag("lacks_mlp") or (one_block and attends) or (experts and not config.flag("enable_moe_block")):
        return DecoderLayer(attention, 0, experts)
    if config.family == "granitemoehybrid":
        width = size("shared_intermediate_size")
    ffn = size("intermediate_size_mlp", "dense_intermediate_size", default=width)
    if not ffn and not config.flag("has_plain_mlp"):
        doubts.append("it states no MLP width, so four times the hidden size is assumed")
    doubled = kind.borrows_cache and config.flag("use_double_wide_mlp")
    return DecoderLayer(attention, (ffn or 4 * hidden) * (1 + doubled), experts)


def _attention(config: ConfigReader, kind: _LayerKind, hidden: int) -> AttentionLayers:
    size, name = config.size, kind.attention
    if name == "linear_attention" or (name == "mamba" and config.family in ("nemotron_h", "granitemoehybrid")):
        return _linear(config)
    if name not in (*_ORDINARY, *_SPARSE, *_POOLED):
        raise config.error(f"its {name[:40]} layers are not modelled")
    heads = size("num_attention_heads", "n_head", "n_heads")
    if config.family == "deepseek_v4" or name in _POOLED:
        found = AttentionLayers(
            *(1, heads, 1, size("head_dim"), size("head_dim"), "compressed", size("sliding_window")),
            query_rank=size("q_lora_rank"),
            rope_dim=size("qk_rope_head_dim", default=64),
            pooling=config.part("compress_rates").size(name, default=_POOLED.get(name, 0)),
            output_groups=size("o_groups"),
            output_rank=size("o_lora_rank"),
        )
    elif kv_rank := size("kv_lora_rank", default=0):
        rope = size("qk_rope_head_dim")
        found = AttentionLayers(
            *(1, heads, heads, size("qk_nope_head_dim") + rope, size("v_head_dim"), "latent"),
            output_gate=config.flag("mla_use_output_gate"),
            query_rank=size("q_lora_rank", default=0),
            kv_rank=kv_rank,
            rope_dim=rope,
        )
    else:
        found = _ordinary(config, kind, heads, hidden)
    if name not in (*_SPARSE, "compressed_sparse_attention"):
        return found
    size = config.changed(config.part("sparse_attention_config").data).size
    blocks = size("index_topk_blocks", "sparse_topk_blocks", default=0)
    indexer = Indexer(size("index_n_heads", "sparse_num_index_heads"), size("index_head_dim", "sparse_index_dim"))
    top_k = blocks * size("index_block_size", "sparse_block_size") if blocks else size("index_topk")
    return replace(found, top_k=top_k, indexer=indexer if kind.has_indexer else None)


def _ordinary(config: ConfigReader, kind: _LayerKind, heads: int, hidden: int) -> AttentionLayers:
    size, chunked = config.size, kind.attention == "chunked_attention"
    kv_heads = size("num_key_value_heads", "num_kv_heads", default=1 if config.flag("multi_query") else heads)
    head_dim = size("head_dim", "attention_head_dim", default=max(hidden // heads, 1))
    value_dim, window = size("v_head_dim", default=0), size("attention_chunk_size") if chunked else None
    if kind.attention == "sliding_attention":
        window = size("sliding_window")
        heads = size("swa_num_attention_heads", default=heads)
        kv_heads = size("swa_num_key_value_heads", default=kv_heads * (1 + (config.family == "mimo_v2_flash")))
        head_dim, value_dim = size("swa_head_dim", default=head_dim), size("swa_v_head_dim", default=value_dim)
    elif not config.part("per_layer_config").data:  # which takes the place of these keys
        kv_heads = size("num_global_key_value_heads", default=kv_heads)
        head_dim = size("global_head_dim", default=head_dim)
    if heads % kv_heads:
        raise config.error(f"its {heads} attention heads are not a multiple of its {kv_heads} key-value heads")
    return AttentionLayers(
        *(1, heads, kv_heads, head_dim, value_dim or head_dim),
        window=window,
        chunked=chunked,
        output_gate=config.flag("attn_output_gate", "attention_output_gate", "has_output_gate"),
        keys_are_values=config.flag("attention_k_eq_v") and window is None,
        borrows_cache=kind.borrows_cache,
    )


def _linear(config: ConfigReader) -> AttentionLayers:
    size = config.size
    if state := size("ssm_state_size", "mamba_d_state", default=0):  # Mamba-2: its B and C are keys and queries
        heads = (size("mamba_num_heads", "mamba_n_heads"), size("n_groups", "mamba_n_groups"))
        width, conv_width = size("mamba_head_dim", "mamba_d_head"), size("conv_kernel", "mamba_d_conv", default=4)
        return AttentionLayers(1, *heads, state, width, "linear", conv_width=conv_width, head_gates=1)
    if (delta := config.part("linear_attn_config")).data:
        heads, dims = (delta.size("num_heads"),) * 2, (delta.size("head_dim"),) * 2
    else:
        heads = (size("linear_num_value_heads", default=32), size("linear_num_key_heads", default=16))
        dims = (size("linear_key_head_dim", default=128), size("linear_value_head_dim", default=128))
    return AttentionLayers(1, *heads, *dims, "linear", conv_width=size("linear_conv_kernel_dim", default=4))


def _expert_count(config: ConfigReader) -> int:
    return config.size("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)


def _experts(config: ConfigReader, ffn: int) -> Experts:
    size, count = config.size, _expert_count(config)
    active = size(
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_k", "moe_topk", "moe_top_k"),
    )
    if active > count:
        raise config.error(f"it sends each token to {active} experts, and has only {count}")
    width = size("moe_intermediate_size", "expert_intermediate_size", default=ffn or None)
    shared = size(
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
        default=width
        * size(
            "n_shared_experts",
            "num_shared_experts",
            "moe_num_shared_experts",
            default=int(config.flag("has_shared_expert")),
        ),
    )
    return Experts(1, count, active, width, shared, size("moe_latent_size", "routed_expert_hidden_size", default=0))
