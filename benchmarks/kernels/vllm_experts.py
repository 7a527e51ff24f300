"""vLLM's own layer of experts, outside a server."""

import itertools

import torch
from vllm.model_executor.layers.fused_moe import layer as moe
from vllm.model_executor.layers.quantization import get_quantization_config

PREFIXES = {
    "w1": "w13",
    "w3": "w13",
    "w2": "w2",
}  # vLLM's names for the gate, up and down projections, and their stacks
_NUMBERS = itertools.count()  # vLLM wants each layer's name once


def load_experts(method, config, experts, top, width, inner, **options):
    """`experts` has, for each, the three projections' tensors by their names in a checkpoint."""
    build = getattr(moe, "FusedMoEFactory", None) or moe.FusedMoE
    options = {"dp_size": 1, "pcp_size": 1, "prefix": f"layers.{next(_NUMBERS)}.mlp.experts"} | options
    quantization = get_quantization_config(method).from_config(config)
    layer = build(len(experts), top, width, inner, params_dtype=torch.bfloat16, quant_config=quantization, **options)
    layer = layer.routed_experts
    for number, projections in enumerate(experts):
        for (shard, stack), tensors in zip(PREFIXES.items(), projections, strict=True):
            for name, tensor in tensors.items():
                if (parameter := getattr(layer, f"{stack}_{name}", None)) is not None:
                    parameter.weight_loader(parameter, tensor, f"{stack}_{name}", shard, number)
    layer.quant_method.process_weights_after_loading(layer)
    return layer
