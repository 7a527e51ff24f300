"""The contestants of against_vllm.py. Each is a name, a call on an input and a weight, and that weight."""

import contextlib
from unittest import mock

import torch
from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils
from vllm.scalar_type import scalar_types
from vllm.utils import deep_gemm
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks.kernels.shards import shard
from benchmarks.kernels.vllm_experts import load_experts
from wattline.kernels import Activations, QuantizedWeight, QuantLinear
from wattline.kernels import compressed_tensors as layout
from wattline.kernels.dispatch import mix
from wattline.kernels.experts import pack_experts
from wattline.kernels.rounding import quantize_weight

OURS, BF16, INT4 = "Wattline", torch.bfloat16, scalar_types.uint4b8
ROUNDINGS = {
    "w8a8": ("w8a8", {}),
    "fp8": ("fp8", {}),
    "fp8_block": ("fp8", {"per": "block"}),
    "w4a16": ("w4a16", {"symmetric": True}),
}


def rounded(weight, scheme):
    name, options = ROUNDINGS[scheme]
    return quantize_weight(weight, name, **options)


def linears(weight, scheme):
    made = rounded(weight, scheme)
    yield OURS, lambda x, layer: layer(x), QuantLinear(made)
    yield from {"w4a16": _four_bit, "fp8_block": _block}.get(scheme, _eight_bit)(made)


def _eight_bit(made):
    def cutlass(x, values):
        if made.scheme == "w8a8":
            rows, scales, _ = ops.scaled_int8_quant(x)
        else:
            rows, scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_scaled_mm(rows, values.T, scales, made.scales, BF16)

    yield "CUTLASS", cutlass, made.values


def _block(made):
    blocks = made.scales[::128].contiguous()

    def quantized(x, **options):
        return fp8_utils.per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=False, **options)

    def cutlass(x, values):
        rows, scales = quantized(x)
        return ops.cutlass_scaled_mm(rows, values.T, scales, blocks.T, BF16)

    def deep(x, values):
        out = x.new_empty(len(x), len(values))
        deep_gemm.fp8_gemm_nt(
            quantized(x, tma_aligned_scales=True), (values, blocks), out, is_deep_gemm_e8m0_used=False
        )
        return out

    yield "CUTLASS", cutlass, made.values
    yield "DeepGEMM", deep, made.values


def _four_bit(made):
    (n, k), scales = made.values.shape, made.scales.T.to(BF16).contiguous()
    nibbles = (made.values + 8).to(torch.uint8)
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32).T  # [k / 8, n]
    none, workspace = words.new_empty(0), marlin_utils.marlin_make_workspace_new(words.device)
    permuted = marlin_utils.marlin_permute_scales(scales, k, n, 128)

    def machete(x, packed):
        return ops.machete_mm(x, packed, INT4, b_group_scales=scales, b_group_size=128)

    def marlin(x, packed):
        unused = None, None, none, none, none
        return ops.marlin_gemm(
            x, None, packed, None, permuted, *unused, workspace, INT4, len(x), n, k, True, False, True
        )

    yield "Machete", machete, ops.machete_prepack_B(words, BF16, INT4, BF16)
    yield "Marlin", marlin, ops.gptq_marlin_repack(words.contiguous(), none, k, n, 4)


@contextlib.contextmanager
def vllm_settings():
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = 8192
    config.model_config = mock.Mock(dtype=BF16)
    init_workspace_manager(torch.device("cuda"))
    with set_current_vllm_config(config), shard():
        yield


def expert_layers(weights, scheme, count, top):
    """Of so many copies of one expert's gate, up and down. vLLM chooses its kernels, as in a server."""
    gate, up, down = (rounded(weight, scheme) for weight in weights)
    values, scales = torch.cat([gate.values, up.values]), torch.cat([gate.scales, up.scales])
    gate_up = QuantizedWeight(gate.scheme, values, scales, None, gate.group_size)
    ours = pack_experts([(gate_up, down)] * count)
    yield OURS, lambda x, shares, ids: mix(x, ours, ids, shares)

    stored = [layout.Layer(each, None if scheme == "w4a16" else Activations()) for each in (gate, up, down)]
    config = layout.describe({"all": layout.group_for(stored[0])}, [])
    tensors = [layout.encode(each, BF16, False) for each in stored]
    with torch.device(down.values.device):
        theirs = load_experts("compressed-tensors", config, [tensors] * count, top, *down.values.shape)
    theirs._ensure_moe_quant_config_init()
    yield type(theirs.quant_method.moe_kernel.fused_experts).__name__, theirs.forward_modular
