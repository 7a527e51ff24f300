"""A Hugging Face config.json as a `Model`."""

import math
from collections import Counter

from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.workload.model_checkpoint import CheckpointFacts, with_true_bytes
from wattline.workload.model_families import FAMILIES, LARGEST, ConfigReader, text_config
from wattline.workload.model_layers import read_layers
from wattline.workload.model_precision import with_precision
from wattline.workload.model_refusals import check_family, check_layers
from wattline.workload.model_shape import AttentionLayers, Model

_GATED_TOWERS = ("gemma4_vision", "glm5_next_vision", "pixtral", "qwen2_5_vl")
_GEMMA4_VIDEO_TOKENS = 32 * 78  # vLLM takes 32 frames, each of 70 tokens with 8 of markers and time stamp


def model_from_config(
    data: object, name: str, source: str = "", where: object = "the config", checkpoint: CheckpointFacts | None = None
) -> Model:
    """The model that a parsed config.json describes. What had to be assumed is listed in `approximate`."""
    if not isinstance(data, dict):
        raise UserError(f"{where} is not a model's config.json: it does not hold a JSON object")
    whole, checkpoint = ConfigReader(data, where), checkpoint or CheckpointFacts()
    text = text_config(whole)
    check_family(text, whole)
    doubts = []
    if text.family not in FAMILIES:
        doubts.append(
            f"the architecture {text.family[:40] or '(unnamed)'} is unknown, so it is taken to be like Llama in all "
            "that its config does not state"
        )
    elif doubt := FAMILIES[text.family].get("approximate"):
        doubts.append(doubt)
    if whole.size("backbone_hidden_size", default=0):
        doubts.append("it drafts for another model, and the matrices that join the two are left out")
    if text.listed("ple_layer_ids"):
        doubts.append("its n-gram embeddings are left out: vLLM keeps them in the host's memory")
    hidden = text.size("hidden_size")
    layers = read_layers(text, doubts)
    check_layers(text, layers)
    kinds = Counter(attn for layer in layers for attn in layer.attention)
    attention = [replace(attn, layers=count) for attn, count in kinds.items()]
    widths = sorted(Counter(width for layer in layers for width in layer.mlps).items(), reverse=True)
    sparse = Counter(layer.experts for layer in layers if layer.experts)
    if len(sparse) > 1:
        doubts.append("its layers' experts differ, and the commonest kind stands in for all")
    experts = replace(sparse.most_common()[0][0], layers=sparse.total()) if sparse else None
    stated_context, max_context = _contexts(text, doubts)
    model = Model(
        name=name,
        hidden=hidden,
        ffn=widths[0][0] if widths else experts.ffn if experts else 0,
        vocab=text.size("vocab_size", default=whole.size("vocab_size", default=0) or None),
        max_context=max_context,
        attention=tuple(sorted(attention, key=lambda attn: (attn.kind == "linear", attn.window is not None))),
        dense_layers=sum(count for _, count in widths),
        experts=experts,
        gated=not text.flag("has_plain_mlp"),
        tied=_tied(whole, text, checkpoint),
        norms=4 if text.flag("has_output_norms", "use_sandwich_norm", "use_post_norm") else 2,
        qk_norm=text.flag("has_qk_norm", "use_qk_norm"),
        qk_norm_spans_heads=text.data.get("qk_norm_type") == "per_layer",
        bias="all" if text.flag("has_biases") else "qkv" if text.flag("has_qkv_bias", "attention_bias") else "none",
        learned_positions=text.flag("has_learned_positions"),
        encoder_parameters=_vision_parameters(whole, hidden) + _audio_parameters(whole.part("audio_config")),
        own_code="auto_map" in data,
        source=source,
        unscaled_context=stated_context * (stated_context < max_context),
        media_tokens=_media_tokens(whole, text.family),
        narrow_mlps=tuple(widths[1:]),
        layer_embedding=text.size("hidden_size_per_layer_input", default=0),
        streams=text.size("hc_mult", default=1),
        stream_rank=text.size("hc_lowrank", default=0),
        mtp_layers=text.size("num_nextn_predict_layers", default=0),
        fp32_router=text.flag("has_fp32_router"),
        fp32_state=_asks_for_fp32_state(text, attention),
        last_vllm=FAMILIES.get(text.family, {}).get("last_vllm", ""),
        vllm_runner_v2=FAMILIES.get(text.family, {}).get("vllm_runner_v2", ""),
    )
    model = with_precision(model, layers, whole, text, checkpoint, doubts)
    model = with_true_bytes(model, len(layers), whole, checkpoint, doubts)
    return replace(model, approximate=tuple(dict.fromkeys(doubts)))


def _tied(whole: ConfigReader, text: ConfigReader, checkpoint: CheckpointFacts) -> bool:
    """Engines follow the outer config. Where the inner one contradicts it, the checkpoint shows which is right."""
    inner, outer = text.flag("tie_word_embeddings"), whole.data.get("tie_word_embeddings")
    if not isinstance(outer, bool) or outer == inner:
        return inner
    return not any(name.endswith("lm_head.weight") for name in checkpoint.tensors) if checkpoint.tensors else outer


def _asks_for_fp32_state(text: ConfigReader, attention: list[AttentionLayers]) -> bool:
    """KDA's kernels need one, and Nemotron-H has one unless its config says otherwise."""
    stated = text.data.get("mamba_ssm_cache_dtype", text.data.get("mamba_ssm_dtype"))
    usual = text.family == "nemotron_h" or any(attn.channel_decay for attn in attention)
    return stated == "float32" if stated else usual


def _contexts(config: ConfigReader, doubts: list[str]) -> tuple[int, int]:
    """The length that it states, and that to which YaRN stretches it."""
    stated = config.size("max_position_embeddings", default=0)
    if not stated:
        doubts.append("it states no context length, so 2,048 tokens are assumed, as vLLM does")
        return 2048, 2048
    rope = config.part("rope_scaling", "rope_parameters")
    factor = rope.data.get("factor")
    if rope.data.get("rope_type", rope.data.get("type")) == "yarn" and isinstance(factor, int | float):
        extended = rope.size("original_max_position_embeddings", default=stated) * factor
        return stated, math.floor(extended) if stated < extended < LARGEST else stated
    return stated, stated


def _vision_parameters(whole: ConfigReader, text_hidden: int) -> int:
    """A vision tower's transformer blocks and the MLPs that merge its patches, which are nearly all of it."""
    vision = whole.part("vision_config")
    size = vision.size
    hidden = size("embed_dim", "hidden_size", "vt_hidden_size", "width", default=0)
    kind, ratio = str(vision.data.get("model_type", whole.data.get("model_type"))), vision.data.get("mlp_ratio")
    ratio = ratio if isinstance(ratio, int | float) and 0 < ratio < 100 else 4
    ffn = size("intermediate_size", "vt_intermediate_size", default=round(ratio * hidden))
    matrices = 3 if kind in _GATED_TOWERS else 2
    if kind.startswith("glm4v"):  # whose intermediate_size is that of its merger
        ffn, matrices = size("out_hidden_size", default=ffn), 3
    depth = size("depth", "num_hidden_layers", "vt_num_hidden_layers", "layers", default=0)
    merged = hidden * size("spatial_merge_size", default=2 * ("merge_kernel_size" in vision.data)) ** 2
    mergers = 1 + len(vision.listed("deepstack_visual_indexes"))
    positions = hidden * (2 * size("position_embedding_size", default=0) + size("num_position_embeddings", default=0))
    return depth * hidden * (4 * hidden + matrices * ffn) + mergers * merged * (merged + text_hidden) + positions


def _audio_parameters(audio: ConfigReader) -> int:
    """A conformer's block has 24 times the square of its width, and a transformer's 12."""
    blocks = audio.size("num_hidden_layers", "conf_num_hidden_layers", "encoder_layers", default=0)
    conformer = str(audio.data.get("model_type")).startswith("gemma")
    return blocks * (24 if conformer else 12) * audio.size("hidden_size", "d_model", default=0) ** 2


def _media_tokens(whole: ConfigReader, family: str) -> int:
    if not whole.part("vision_config").data:
        return 0
    image = whole.size("mm_tokens_per_image", "vision_soft_tokens_per_image", default=256)
    return {"gemma3": image, "gemma4": max(image, _GEMMA4_VIDEO_TOKENS)}.get(family, 0)
