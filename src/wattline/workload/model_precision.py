"""In which format a checkpoint stores each matrix, from its quantization config."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from fnmatch import translate
from functools import cache
from itertools import product

from msgspec.structs import replace

from wattline.core.text import printable
from wattline.workload.model_checkpoint import ENCODER, CheckpointFacts
from wattline.workload.model_families import ConfigReader
from wattline.workload.model_layers import DecoderLayer
from wattline.workload.model_shape import FORMATS, FP8_BLOCKS, Format, Model, Role, RoleFormat, Weights

_BF16 = FORMATS["bf16"]
_SKIP_KEYS = (
    "ignore",
    "exclude",
    "exclude_modules",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_MOST_PATTERNS = 200  # for one layer


def _names(blocks: str, modules: str) -> tuple[str, ...]:
    return tuple(map(".".join, product(blocks.split(), modules.split())))


# What families call the modules of a layer. One matrix speaks for those that engines fuse with it.
_ATTENTION = "self_attn self_attn.0 attn attention mixer"
_MLP = "mlp mlps.0 ffn feed_forward block_sparse_moe moe mixer"
_MODULES: dict[Role, tuple[str, ...]] = {
    "attention": _names(_ATTENTION, "q_proj q_b_proj qkv_proj query_key_value wq_b"),
    "attention_out": (*_names(_ATTENTION, "o_proj wo_b"), "self_attn.out_proj", "attention.dense"),
    "linear": _names("linear_attn mixer mamba conv", "in_proj in_proj_qkv in_proj_qkvz"),
    "linear_out": _names("linear_attn mixer mamba conv", "out_proj"),
    "indexer": _names("self_attn attn", "indexer.wq_b indexer.q_b_proj indexer.q_proj index_q_proj"),
    "mlp": _names(_MLP, "up_proj gate_up_proj w3"),
    "mlp_out": _names(_MLP, "down_proj w2"),
    "shared": (
        *_names(_MLP, "shared_expert.up_proj shared_experts.up_proj shared_experts.w3 shared_mlp.up_proj"),
        "share_expert.up_proj",
    ),
    "latent": _names(_MLP, "fc1_latent_proj routed_expert_down_proj"),
    "expert": (*_names(_MLP, "experts.0.up_proj experts.0.w3 experts.down_proj"), "moe.up_proj"),
}
_EXPERTS_BESIDE_MLP = _names("experts moe.experts", "0.up_proj down_proj")


class _Rules:
    """Patterns of modules' names, each with a format. The last one that matches holds."""

    def __init__(self, doubts: list[str]) -> None:
        self._doubts, self._added = doubts, 0
        self._by_layer: defaultdict[str, dict[str, tuple[int, Format]]] = defaultdict(dict)  # "": any layer

    def add(self, pattern: object, stored: Format) -> None:
        pattern, layer = str(pattern)[:300], ""
        if pattern.startswith("re:"):
            if not _is_quick_regex(pattern[3:]):
                self._doubts.append(f"its pattern of quantized layers {printable(pattern[:60])} is not read")
                return
        elif ENCODER.search(pattern) or re.search(r"\bmtp\b|norm|\.experts\.[1-9]", pattern):
            return
        elif found := re.fullmatch(r"layers\.(\d+)\.(.+)", pattern := _ROOT.sub("", pattern)):
            layer, pattern = found.groups()
        if len(self._by_layer[layer]) >= _MOST_PATTERNS:
            self._doubts.append("only the start of its list of quantized layers is read")
            return
        self._added += 1
        self._by_layer[layer][pattern] = self._added, stored

    def format_of(self, layer: int | None, modules: tuple[str, ...], default: Format) -> Format:
        """Of the module with one of these names, in a layer or outside all."""
        if not self._added:
            return default
        names = tuple(name if layer is None else f"layers.{layer}.{name}" for name in modules)
        found = [rule for pattern, rule in self._by_layer[""].items() if any(map(_matcher(pattern), names))]
        found += [rule for pattern, rule in self._by_layer[str(layer)].items() if any(map(_matcher(pattern), modules))]
        return max(found)[1] if found else default


def with_precision(
    model: Model,
    layers: list[DecoderLayer],
    whole: ConfigReader,
    text: ConfigReader,
    checkpoint: CheckpointFacts,
    doubts: list[str],
) -> Model:
    """`model` with the formats that its config, or else ModelOpt's file beside it, gives its matrices."""
    keys = ("quantization_config", "compression_config")
    beside = ConfigReader(checkpoint.quantization, whole.where)
    scheme = beside.changed(beside.part("quantization").data | (whole.part(*keys).data or text.part(*keys).data))
    if not scheme.data:
        return model
    rules = _Rules(doubts)
    default = _read_rules(scheme, rules, doubts)
    routed = default
    # DeepSeek-V4's quantization config speaks of all but its experts.
    stated = text.data.get("expert_dtype", scheme.data.get("expert_dtype"))
    if default == FP8_BLOCKS and (stated == "fp4" or (stated is None and text.data.get("model_type") == "deepseek_v4")):
        routed = FORMATS["mxfp4"]
    elif scheme.data.get("quant_method") == "mxfp4" and model.experts:  # which engines apply to experts only
        default = _BF16
    for module in checkpoint.unquantized_modules():
        rules.add(module, _BF16)
    modules = _MODULES | ({"expert": _EXPERTS_BESIDE_MLP} if text.flag("enable_moe_block") else {})
    if any(attn.channel_decay for attn in model.attention):  # KDA is named like any other attention
        modules |= {"linear": modules["attention"], "linear_out": modules["attention_out"]}
    counts: defaultdict[Role, Counter[Format]] = defaultdict(Counter)
    for index, layer in enumerate(layers):
        for role in _roles(layer):
            counts[role][rules.format_of(index, modules[role], routed if role == "expert" else default)] += 1
    if not model.tied:
        counts["head"][rules.format_of(None, ("lm_head", "head"), default if scheme.flag("lm_head") else _BF16)] = 1
    stored = [RoleFormat(role, each, n / found.total()) for role, found in counts.items() for each, n in found.items()]
    quantized: defaultdict[Weights, float] = defaultdict(float)
    for matrix, each in product(model.matrices(), stored):
        if each.role == matrix.role and each.format != _BF16:
            quantized[each.format.scheme] += matrix.elements * each.share
    if not quantized and scheme.part("config_groups").data:
        doubts.append("its quantization config names none of the usual modules, so all are taken to be in 16 bits")
    cache_type, static = str(scheme.data.get("kv_cache_quant_algo")).lower(), _stores_scales(scheme)
    model = replace(
        model,
        weights=max(quantized, key=quantized.__getitem__, default="bf16"),
        fp8_blocks=any(each.format == FP8_BLOCKS for each in stored),
        int8_static=static and any(each.format == FORMATS["w8a8"] for each in stored),
        fp8_static=static and any(each.format == FORMATS["fp8"] for each in stored),
        kv="fp8" if cache_type == "fp8" or scheme.part("kv_cache_scheme").data.get("num_bits") == 8 else "bf16",
    )
    unusual = (each for each in stored if each != RoleFormat(each.role, model.usual_format(each.role, model.weights)))
    return replace(model, stored=tuple(unusual))


def _stores_scales(scheme: ConfigReader) -> bool:
    """How transformers, ModelOpt, Quark and compressed-tensors each say that activations are scaled statically."""
    groups = scheme.part("config_groups")
    return (
        scheme.data.get("activation_scheme") == "static"
        or str(scheme.data.get("quant_algo")).lower() in ("fp8", "mixed_precision")
        or scheme.part("global_quant_config").part("input_tensors").data.get("is_dynamic") is False
        or any(groups.part(name).part("input_activations").data.get("dynamic") is False for name in groups.data)
    )


def _roles(layer: DecoderLayer) -> list[Role]:
    roles: list[Role] = ["mlp", "mlp_out"] if layer.mlps else []
    for attn in layer.attention:
        roles += ["linear", "linear_out"] if attn.kind == "linear" else ["attention", "attention_out"]
        roles += ["indexer"] if attn.indexer else []
    if experts := layer.experts:
        widths: dict[Role, int] = {"expert": experts.ffn, "shared": experts.shared_ffn, "latent": experts.latent}
        roles += [role for role, width in widths.items() if width]
    return roles


def _read_rules(scheme: ConfigReader, rules: _Rules, doubts: list[str]) -> Format:
    """Adds the config's rules, and returns the format of a layer's matrices that none of them names."""
    method = str(scheme.data.get("quant_algo") or scheme.data.get("quant_method")).lower()
    if (listed := scheme.part("quantized_layers")).data:  # ModelOpt leaves any other as its source had it
        for pattern in listed.data:
            each = listed.part(pattern)
            rules.add(pattern, _format(str(each.data.get("quant_algo")).lower(), each, doubts))
        return _format("fp8", scheme, doubts) if scheme.data.get("quant_method") == "fp8" else _BF16
    groups = scheme.part("config_groups")
    if groups.data and "quant_algo" not in scheme.data:
        default = _BF16
        for group in map(groups.part, groups.data):
            stored = _group_format(group, doubts)
            for target in group.listed("targets") or ["Linear"]:
                default = stored if target == "Linear" else default
                rules.add(target, stored)
    else:
        quark = scheme.part("global_quant_config").part("weight")
        method = str(quark.data.get("dtype", method)).replace("fp4", "mxfp4") if quark.data else method
        default = _format(method, scheme, doubts)
        if quark.data.get("qscheme") == "per_block" and default == FORMATS["fp8"]:
            default = FP8_BLOCKS
    for pattern in (pattern for key in _SKIP_KEYS for pattern in scheme.listed(key)):
        rules.add(pattern, _BF16)
    dynamic, extra = scheme.part("dynamic"), scheme.part("extra_config")  # GPTQModel's, and AutoRound's
    for pattern in dynamic.data:
        own = _BF16 if pattern.startswith("-:") else _format(method, scheme.changed(dynamic.part(pattern).data), doubts)
        rules.add("re:" + re.sub(r"^[+-]:", "", pattern), own)
    for pattern in extra.data:
        own = _format(method, scheme.changed(extra.part(pattern).data), doubts)
        rules.add(f"re:{pattern}" if ".*" in pattern else pattern, own)
    return default


def _group_format(group: ConfigReader, doubts: list[str]) -> Format:
    """Of one of compressed-tensors' groups."""
    weights, weight_only = group.part("weights"), not group.part("input_activations").data
    bits = weights.size("num_bits", default=16)
    if weights.data.get("type") == "float" and bits in (4, 8):
        micro = "mx" if weights.data.get("group_size") == 32 else ""
        blocks = "_pb" if weights.data.get("strategy") == "block" else ""
        stored = _format(f"{micro}fp{bits}{blocks}", weights, doubts)
        return replace(stored, weight_only=weight_only and stored.scheme != "mxfp4")
    if bits == 8 and not weight_only:
        return FORMATS["w8a8"]
    return _integer_format(bits, weights, doubts, zero_points=not weights.flag("symmetric"))


def _format(method: str, scheme: ConfigReader, doubts: list[str]) -> Format:
    """Of a method or one of ModelOpt's algorithms, with its settings."""
    if "mxfp4" in method:
        return FORMATS["mxfp4"]
    if "fp4" in method:
        return replace(FORMATS["nvfp4"], weight_only="a16" in method)
    if "mxfp8" in method:
        return Format("fp8", 1 + 1 / 32, 32)
    if method.startswith(("w4a", "int4")) or scheme.flag("load_in_4bit"):
        return _integer_format(4, scheme, doubts)
    if "fp8" in method:
        return FP8_BLOCKS if "_pb" in method or scheme.data.get("weight_block_size") else FORMATS["fp8"]
    if method.startswith(("w8a8", "int8")):
        return FORMATS["w8a8"]
    if bits := scheme.size("bits", "w_bit", default=0):
        return _integer_format(bits, scheme, doubts)
    nearest: Weights = "w8a8" if scheme.flag("load_in_8bit") else "bf16"
    doubts.append(f"its quantization ({printable(method[:40])}) is not modelled, so {nearest} stands in for it")
    return FORMATS[nearest]


def _integer_format(bits: int, scheme: ConfigReader, doubts: list[str], zero_points: bool = True) -> Format:
    """Integers that a kernel dequantizes. Each group has a 16-bit scale."""
    if bits >= 16:
        return _BF16
    if bits not in (4, 8):
        doubts.append(f"its {bits}-bit weights are timed in the kernels of 4-bit and 8-bit ones")
    by_row = scheme.data.get("group_size") == -1 or scheme.data.get("strategy") == "channel"
    group = 0 if by_row else scheme.size("group_size", "q_group_size", default=128)
    stored = bits / 8 + ((2 + zero_points * bits / 8) / group if group else 0)
    return Format("w8a8", stored, group, weight_only=True) if bits > 4 else Format("w4a16", stored, group)


@cache
def _matcher(pattern: str) -> Callable[[str], bool]:
    """A regular expression matches from the start of a whole name; a glob, any run of its dotted parts."""
    if pattern.startswith("re:"):
        regex = re.compile(pattern[3:])
        return lambda name: any(regex.match(root + name) for root in _ROOTS)
    if not re.search(r"[*?\[]", pattern):
        return lambda name: f".{pattern}." in f".{name}."
    glob = re.compile(translate(f"*.{pattern}.*"))
    return lambda name: bool(glob.match(f".{name}."))


def _is_quick_regex(pattern: str) -> bool:
    """Whether it is valid, and without the nested or many repeats that make matching take exponential time."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    open_ended = len(re.findall(r"(?<!\\d)[*+{]", pattern))
    return open_ended <= 3 and len(re.findall(r"[*+?{(]", pattern)) <= 10 and not re.search(r"\)[*+{]", pattern)
