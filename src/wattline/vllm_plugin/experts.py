"""Takes over a layer of experts once vLLM's own method has loaded its weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from wattline.core.plugin import DETERMINISTIC, setting
from wattline.kernels import grouped
from wattline.kernels.dispatch import HALVES, mix
from wattline.kernels.experts import MOST_EXPERTS, PackedExperts, pack_experts
from wattline.kernels.packing import Packed
from wattline.kernels.records import QuantizedWeight
from wattline.kernels.schemes import FP8_BLOCK
from wattline.kernels.search import TOKEN_COUNTS
from wattline.kernels.variants import GemmProblem
from wattline.vllm_plugin.reasons import FIXED_SCALE, kind_of, say
from wattline.vllm_plugin.weights import awq, block_fp8, eight_bit, four_bit

_FP8 = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod")
_COMPRESSED_INT4 = ("weight_packed", "weight_scale", "weight_zero_point")
# The names of the values, scales and zero points.
_INT4 = {
    "CompressedTensorsWNA16MarlinMoEMethod": _COMPRESSED_INT4,
    "CompressedTensorsWNA16MoEMethod": _COMPRESSED_INT4,
    "AutoAWQMoEMethod": ("qweight", "scales", "qzeros"),
    "AutoGPTQMoEMethod": ("qweight", "scales", None),
}
_WISHES = ("_defer_moe_finalize", "require_partial_expert_execution", "qat_activation_key")  # of later releases
_BATCH_VALUES = 2**27  # packed at a time
_STACKS = ("w13", "w2")


def take_over(method: Any, declined: str | None, layer: Any) -> None:
    kind, name = kind_of(layer.layer_name), type(method).__name__
    if why := declined or _unsupported_layer(layer) or _unsupported_weights(method, layer):
        say(f"{kind} keeps vLLM's {name}: {why}.")
        type(method).process_weights_after_loading(method, layer)
        return
    experts = pack_experts(_batches(layer, _read_fp8 if name in _FP8 else functools.partial(_read_int4, method)))
    for loaded in [each for each, _ in layer.named_parameters(recurse=False) if each.startswith(_STACKS)]:
        delattr(layer, loaded)
    for stack, packed in zip(_STACKS, (experts.gate_up, experts.down), strict=True):
        layer.register_parameter(f"{stack}_weight", torch.nn.Parameter(packed.blocks, requires_grad=False))
        layer.register_parameter(f"{stack}_scales", torch.nn.Parameter(packed.channels, requires_grad=False))
    ordered = setting() == DETERMINISTIC
    layer._replace_quant_method(WattlineExperts(layer.moe_config, experts, ordered))
    if experts.down.blocks.is_cuda:
        problems = grouped.problems_of(1, layer.top_k, experts, ordered)
        _compile(*problems, layer.params_dtype, experts.down.blocks.device.index)
    say(f"{kind} runs on Wattline's {experts.down.operands} kernel, as {experts.size} experts on this GPU.")


class WattlineExperts(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM still routes the tokens, runs any shared experts, and adds up across GPUs."""

    def __init__(self, moe: Any, experts: PackedExperts, ordered: bool) -> None:
        super().__init__(moe)
        self._size, self._stacks = experts.size, (experts.gate_up[:5], experts.down[:5])
        self._ordered = ordered

    def create_weights(self, *_: Any, **__: Any) -> None:
        """vLLM's own method made them, before this one took its place."""
        raise RuntimeError("Wattline's experts are packed, and cannot be loaded again; restart the server")

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "w13_scales"):  # a reload has put the checkpoint's parameters back
            self.create_weights()

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # vLLM is to quantize nothing for us

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        gate_up = Packed(*self._stacks[0], layer.w13_weight, layer.w13_scales)
        down = Packed(*self._stacks[1], layer.w2_weight, layer.w2_scales)
        return mix(x, PackedExperts(self._size, gate_up, down), topk_ids, topk_weights, self._ordered)


def _unsupported_layer(layer: Any) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    clamps = (getattr(layer, f"swiglu_{name}", None) for name in ("limit", "alpha", "beta"))
    reasons = {
        f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
        "its experts or tokens are spread over GPUs": parallel.use_ep or parallel.dp_size > 1 or parallel.pcp_size > 1,
        "its activation is not plain SwiGLU": layer.activation.value != "silu" or any(c is not None for c in clamps),
        "it has biases": moe.has_bias or getattr(layer, "_loaded_expert_biases", None),
        "its model needs more than the experts' sum": any(getattr(moe, wish, None) for wish in _WISHES),
        "LoRA is on": moe.is_lora_enabled,
        "its router scales the inputs": layer.apply_router_weight_on_input,
        f"it has over {MOST_EXPERTS} experts": layer.local_num_experts > MOST_EXPERTS,
        f"the model runs in {layer.params_dtype}": layer.params_dtype not in HALVES,
    }
    return next((why for why, holds in reasons.items() if holds), None)


def _unsupported_weights(method: Any, layer: Any) -> str | None:
    if type(method).__name__ in _FP8:
        if getattr(layer, "w13_input_scale", None) is not None:
            return FIXED_SCALE
        # Later releases cut blocks finer where a shard would end inside one.
        block = getattr(method, "moe_block_shape", None) or getattr(layer, "weight_block_size", None)
        return f"its blocks are {tuple(block)}" if block and list(block) != [FP8_BLOCK] * 2 else None
    if type(method).__name__ not in _INT4:
        return "Wattline has no experts of this kind"
    config = getattr(method, "weight_quant", None) or method.quant_config
    if (bits := getattr(config, "num_bits", None) or config.weight_bits) != 4:
        return f"its weights have {bits} bits"
    if getattr(config, "desc_act", False) or getattr(config, "actorder", None) in ("group", "dynamic"):
        return "its groups are reordered"
    if not getattr(config, "is_sym", True):
        return "it is GPTQ with zero points"
    size, widths = config.group_size or -1, (layer.hidden_size, layer.intermediate_size_per_partition)
    whole = all(width % (32 if size == -1 else size) == 0 for width in widths) and (size == -1 or size % 32 == 0)
    return None if whole else f"its groups of {size} are no multiple of 32, or do not divide its widths"


def _batches(
    layer: Any, read: Callable[[Any, str, slice, int, int], QuantizedWeight]
) -> Iterator[tuple[QuantizedWeight, QuantizedWeight]]:
    width, inner = layer.hidden_size, layer.intermediate_size_per_partition
    count = max(1, _BATCH_VALUES // (2 * inner * width))
    for first in range(0, layer.local_num_experts, count):
        some = slice(first, first + count)
        yield read(layer, "w13", some, 2 * inner, width), read(layer, "w2", some, width, inner)


def _read_fp8(layer: Any, stack: str, some: slice, n: int, k: int) -> QuantizedWeight:
    scales = getattr(layer, f"{stack}_weight_scale_inv", None)
    scales = getattr(layer, f"{stack}_weight_scale") if scales is None else scales
    values, scales = getattr(layer, f"{stack}_weight").data[some], scales.data[some]
    if getattr(layer, "weight_block_size", None):
        parts = 2 if stack == "w13" else 1
        return block_fp8(*(each.unflatten(1, (parts, -1)).flatten(0, 1) for each in (values, scales)))
    sharing = len(values) * n // scales.numel()
    return eight_bit("fp8", values.flatten(0, 1), scales, [sharing] * scales.numel())


def _read_int4(method: Any, layer: Any, stack: str, some: slice, n: int, k: int) -> QuantizedWeight:
    parameters = [getattr(layer, f"{stack}_{name}", None) if name else None for name in _INT4[type(method).__name__]]
    transposed = getattr(parameters[0], "is_transposed", False)
    packed, scales, *zeros = (
        (each.data[some].mT if transposed else each.data[some]).flatten(0, 1) for each in parameters if each is not None
    )
    read = awq if type(method).__name__ == "AutoAWQMoEMethod" else four_bit
    return read(packed, scales, zeros[0] if zeros else None, len(scales), k, k // scales.shape[1])


@functools.cache
def _compile(first: GemmProblem, second: GemmProblem, dtype: torch.dtype, device: int) -> None:
    """Now, so that no request waits for it. The problems are those of one token."""
    counts = [first.m * tokens for tokens in (*range(1, 64), *range(64, 256, 8), *TOKEN_COUNTS)]
    grouped.compile_ahead(((replace(first, m=m), replace(second, m=m)) for m in counts), dtype, device)
