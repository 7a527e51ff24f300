"""How an engine divides a GPU's memory among weights, working space and the KV cache."""

import math

from msgspec import Struct
from msgspec.structs import replace

from wattline.physics.card import Card
from wattline.serving.configuration import Configuration, drafting_config, nodes
from wattline.serving.engines import graph_tokens, is_amd, is_before, policy_of
from wattline.workload.model import Model
from wattline.workload.steps import stage_share, weight_bytes

MIB, GIB = 2**20, 2**30
# From vLLM 0.19's start-up logs on H100s (llm-d-planner's accuracy runs).
_HANDLE_BYTES = 0.25 * GIB  # library handles and workspaces
_COLLECTIVE_BYTES = 1.85 * GIB  # NCCL's and the engine's own buffers, with more than one GPU
_SAMPLER_BYTES = 15.3  # a logit, while the sampler of vLLM's runner V1 sorts a full batch
# From seven models that vLLM 0.26 started on an H200 (benchmarks/vllm).
_CUDA_CONTEXT_BYTES = 0.66 * GIB
_PENALTY_BYTES = 4.3  # a logit: the counts of output tokens that runner V2 keeps for each sequence
_GRAPH_LAYER_BYTES = 0.2 * MIB  # for each layer and each size of graph, and:
_GRAPH_HIDDEN_BYTES = 60.0  # for each unit of the layer's width
_OWN_GRAPH_BYTES = GIB  # of Wattline's engine


class MemoryBudget(Struct, frozen=True):
    """One GPU's memory. The cache is negative when the weights do not fit."""

    fraction: float  # the engine's memory setting
    weights_bytes: float
    cache_bytes: float
    activation_bytes: float  # at their peak, with the experts' and the sampler's workspaces
    graph_bytes: float
    runtime_bytes: float  # the driver's share, the CUDA context, library handles and NCCL's buffers


class WorkingMemory(Struct, frozen=True):
    """What vLLM takes on one GPU besides the weights and the KV cache."""

    buffer_bytes: float  # that it keeps
    peak_bytes: float  # that a trial step adds for a moment
    graph_bytes: float


def divide_memory(model: Model, card: Card, config: Configuration) -> MemoryBudget:
    total, policy = card.memory_bytes - card.reserved_bytes, policy_of(config.engine, config.engine_version)
    weights = weight_bytes(model, weights=config.weights, tp=config.tp, pp=config.pp, ep=config.ep, dp=config.dp)
    weights += 2 * model.max_context * (model.attention[0].rope_dim or model.head_dim) * (not model.learned_positions)
    if speculation := config.speculation:
        drafter = speculation.drafter(model)
        own = drafter if speculation.draft else replace(drafter, vocab=0, encoder_parameters=0)  # a head borrows those
        drafting = drafting_config(drafter, config)
        weights += weight_bytes(own, weights=drafting.weights, tp=config.tp, ep=drafting.ep, dp=config.dp)
    collective = _COLLECTIVE_BYTES * (config.gpus > 1)
    working, runtime = working_memory(model, card, config), card.reserved_bytes + _CUDA_CONTEXT_BYTES + collective
    besides = working.buffer_bytes + working.peak_bytes, working.graph_bytes, runtime + _HANDLE_BYTES
    if config.engine == "sglang":  # its fraction covers the weights and the cache, and leaves the rest for work
        fraction = config.memory_fraction or _sglang_fraction(model, card, config)
        aiter = 0.85 if is_amd(card) and config.max_length > 8192 else 1.0  # it cuts even a stated fraction
        cache = aiter * fraction * (total - _CUDA_CONTEXT_BYTES - collective) - weights
        return MemoryBudget(fraction, weights, cache, *besides)
    fraction = config.memory_fraction or policy.memory_fraction
    if config.engine == "wattline":  # it counts the CUDA context against its fraction
        own_bytes = own_working_bytes(model, config.max_step_tokens, config.max_sequences * config.queries)
        cache = fraction * total - weights - _CUDA_CONTEXT_BYTES - own_bytes
        return MemoryBudget(fraction, weights, cache, own_bytes - _OWN_GRAPH_BYTES, _OWN_GRAPH_BYTES, runtime)
    used = weights + _HANDLE_BYTES + collective + working.buffer_bytes + working.peak_bytes
    if config.engine == "trtllm":  # its fraction is of what is free once the model has run
        return MemoryBudget(fraction, weights, min(fraction * (total - used), total - used), *besides)
    if policy.graph_memory != "ignored" and not (policy.graph_memory == "v1" and _on_runner_v2(model, config)):
        used += working.graph_bytes
    allowed = fraction * total
    if policy.graph_memory == "measured":  # whatever the fraction, it leaves a margin free
        margin = max((2 if is_amd(card) else 1) * GIB, 0.75 * working.peak_bytes)
        allowed = min(allowed, total - _CUDA_CONTEXT_BYTES - margin)
    return MemoryBudget(fraction, weights, allowed - used, *besides)


def safe_fraction(model: Model, card: Card, config: Configuration) -> float:
    """The engine's default, or less on a small card, where the rest would not hold the CUDA context and graphs."""
    policy = policy_of(config.engine, config.engine_version)
    if config.engine == "sglang":
        return _sglang_fraction(model, card, config)
    if policy.graph_memory == "measured":
        return policy.memory_fraction
    return min(policy.memory_fraction, math.floor(100 - 100 * 2.5 * GIB / card.memory_bytes) / 100)


def working_memory(model: Model, card: Card, config: Configuration) -> WorkingMemory:
    """The peak is a layer's activations on a full chunk, or else runner V1's sampler on a full batch.

    Under runner V2 it was never less than the embedding.
    """
    experts, logits = model.experts, config.max_sequences * model.vocab
    dense = 2.0 * (4 * model.hidden + 3 * model.ffn * bool(model.dense_layers) / config.tp)  # a token
    routed = 2.0 * experts.active * (model.hidden + max(model.hidden, 2 * experts.ffn / config.tp)) if experts else 0.0
    routed += 4.0 * model.hidden * config.dp * (config.dp > 1)  # room for every rank's tokens, and for their results
    buffers, peak = routed * config.max_step_tokens, dense * config.max_step_tokens  # the experts keep a workspace
    if _on_runner_v2(model, config):
        buffers, peak = buffers + _PENALTY_BYTES * logits, max(peak, 2 * model.vocab * model.hidden / config.tp)
    else:
        peak = max(peak, _SAMPLER_BYTES * logits)
    tokens = graph_tokens(model, card, config)
    stepped = tokens if config.graph_tokens else min(tokens, 1024)  # by default, larger graphs are few
    sizes = 3 + min(tokens, 256) / 8 + max(stepped - 256, 0) / 16
    layers = model.layers * stage_share(model, config.pp)
    graphs = sizes * layers * (_GRAPH_LAYER_BYTES + _GRAPH_HIDDEN_BYTES * model.hidden)
    return WorkingMemory(buffers, peak, graphs + tokens * (dense + 2 * model.vocab * (tokens <= 1024)))


def own_working_bytes(model: Model, step_tokens: int, decoding_rows: int) -> int:
    """What Wattline's engine keeps out of its cache.

    A step's activations, in a graph and outside one; logits in every graph, and sorted for top-p; the graphs.
    """
    activations = 4 * (step_tokens + decoding_rows) * (6 * model.hidden + 4 * model.ffn)
    return activations + 40 * decoding_rows * model.vocab + _OWN_GRAPH_BYTES


def _on_runner_v2(model: Model, config: Configuration) -> bool:
    served = policy_of(config.engine, config.engine_version).runner_v2
    if config.engine == "vllm" and model.vllm_runner_v2:
        return not is_before(config.engine_version, model.vllm_runner_v2)
    return served == "all" or (served == "dense" and model.is_plain)


def _sglang_fraction(model: Model, card: Card, config: Configuration) -> float:
    """What SGLang itself would choose for these batch limits."""
    total_mib = card.memory_bytes / MIB
    reserved_mib = 512 + 1.5 * max(config.dp * config.max_step_tokens, 2048) + 128 * config.gpus
    padding = config.dp * (config.dp > 1) * (4.5 if config.max_sequences > 300 else 3)
    reserved_mib += (2 + padding) * min(config.max_sequences, 512)  # the decode graphs
    if tokens := graph_tokens(model, card, config):
        reserved_mib += 1536 if model.attention[0].kind == "latent" else 8 * (42 + tokens / 512)
    reserved_mib = max(reserved_mib, 10240 * (total_mib > 61440))
    reserved_mib += 2048 * (config.dp > 1 and nodes(card, config) > 1)  # DeepEP's buffers
    if config.speculation and is_before(config.engine_version, "0.5.14"):
        reserved_mib += 6144 if config.speculation.draft else 4096
    vision = 0.91 if model.encoder_parameters else 1.0  # for the usual tower, of 27 layers of 1,152
    return max(round(vision * (1 - reserved_mib / total_mib), 3), 0.01)
