"""Single predictions about a serving engine: its latency under a closed loop of clients, and its memory."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.core.estimate import Estimate
from wattline.passport.store import load_passport
from wattline.physics.card import Card
from wattline.serving.calibration.accuracy import trust
from wattline.serving.configuration import Configuration, Engine, check_config, cuts_groups, own_drafts, tp_sizes
from wattline.serving.cost.cooling import most_power_w
from wattline.serving.cost.plugin import plugin_refusal, why_no_plugin
from wattline.serving.cost.step import EngineCosts
from wattline.serving.cost.step_table import Typical
from wattline.serving.engines import default_limits, policy_of
from wattline.serving.kv_layout import kv_pool, least_step_tokens, most_sequences
from wattline.serving.memory import GIB, MemoryBudget, divide_memory
from wattline.serving.sim.build import build_replica
from wattline.serving.sim.closed_loop import loop_traffic, run_benchmark
from wattline.serving.sim.kv import PAGE_TOKENS
from wattline.serving.sim.replica import Replica
from wattline.serving.support import check_gpu, default_version, with_version
from wattline.workload.model import KvType, Model, Weights, load_model
from wattline.workload.traffic import MAX_REQUESTS

Gpus = Annotated[int, Meta(ge=1, le=128)]
Tokens = Annotated[int, Meta(ge=1, le=100_000_000)]
_TRTLLM_WAIT_STEPS = 60  # `timeout_iters` in its recipes for data-parallel attention
_WEIGHTS_SPREAD = 0.01
_WORKING_MARGIN_BYTES = 0.6 * GIB  # the start-up logs are all within this; other engines get three times as much


class ServeCase(Struct, frozen=True, kw_only=True, tag_field="kind", tag="serve", forbid_unknown_fields=True):
    """`concurrency` clients, each sending its next request as soon as its last one ends, to one replica."""

    gpu: str
    model: str
    concurrency: Annotated[int, Meta(ge=1, le=1_000_000)]
    input_tokens: Tokens
    output_tokens: Tokens
    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] | None = None  # in all; none: see `loop_traffic`
    engine: Engine = "vllm"
    engine_version: str = ""
    weights: Weights | None = None  # none: as the model is published
    kv: KvType | None = None  # none: see `usual_kv`
    tp: Gpus = 1
    dp: Gpus = 1  # ranks of data-parallel attention, each of `tp` GPUs
    ep: Gpus | None = None  # none: see `_usual_ep`
    mtp: Annotated[int, Meta(ge=0, le=16)] = 0  # tokens a step that the model's own multi-token prediction drafts
    acceptance: Annotated[float, Meta(ge=0, le=1)] | None = None  # of each; none: see `own_drafts`
    power_limit_w: float | None = None
    plugin: bool = False  # vLLM runs on Wattline's kernels


class MemoryCase(Struct, frozen=True, kw_only=True, tag_field="kind", tag="memory", forbid_unknown_fields=True):
    gpu: str
    model: str
    engine: Engine = "vllm"
    engine_version: str = ""
    weights: Weights | None = None
    kv: KvType = "bf16"
    tp: Gpus = 1
    dp: Gpus = 1
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_length: Tokens = 8192


class ServePrediction(Struct, frozen=True):
    ttft_ms: Estimate  # the mean over the requests, as is the next
    tpot_ms: Estimate
    percentiles_ms: dict[str, Estimate]  # ttft_p50, ttft_p95, ttft_p99, and the same of TPOT
    power_w: Estimate  # a GPU
    tokens_per_s: Estimate  # generated, by the replica
    joules_per_token: Estimate  # of the replica's GPUs
    running: float  # requests that the cache holds at once; the others queue, which is in the TTFT
    weights: Weights
    kv: KvType
    measured_runs: int  # of this engine on this kind of GPU
    notes: tuple[str, ...]


class MemoryPrediction(Struct, frozen=True):
    weights_gib: Estimate  # a GPU
    kv_gib: Estimate  # a GPU
    kv_tokens: Estimate  # of all ranks, in sequences of the maximum length
    memory_fraction: float
    notes: tuple[str, ...]


def usual_kv(engine: Engine, weights: Weights) -> KvType:
    """The cache that published runs use: FP8 beside FP8 or NVFP4 weights, except with SGLang; otherwise 16 bits."""
    return "fp8" if weights in ("fp8", "nvfp4") and engine in ("vllm", "trtllm") else "bf16"


def predict_serve(case: ServeCase) -> ServePrediction:
    model, passport = load_model(case.model), load_passport(case.gpu)
    config = serve_config(case, model, passport.card)
    check_gpu(passport.name, passport.card, config)
    replica = fitting_replica(model, passport.card, config, case.input_tokens, case.output_tokens)
    traffic = loop_traffic(case.concurrency, case.input_tokens, case.output_tokens, case.requests)
    loop, known = run_benchmark(replica, traffic), trust(model, passport, config)
    context = (
        config.max_length
        if policy_of(config.engine, config.engine_version).reserve
        else case.input_tokens + case.output_tokens / 2
    )
    pool, clients = replica.limits.pool, min(case.concurrency, case.requests or case.concurrency)
    running = min(
        clients, replica.limits.max_sequences, max(pool.capacity_tokens / (context + pool.sequence_tokens), 1.0)
    )
    notes = list(known.caveats)
    if running < clients:
        notes.append(f"the engine runs about {running:.0f} of these requests at once, and the others wait their turn")
    latencies = {"ttft": (loop.ttft_ms, known.ttft_spread), "tpot": (loop.tpot_ms, known.tpot_spread)}
    power = Estimate.around(loop.power_w, known.power_spread, known.basis)
    return ServePrediction(
        ttft_ms=Estimate.around(loop.ttft_ms.mean(), known.ttft_spread, known.basis),
        tpot_ms=Estimate.around(loop.tpot_ms.mean(), known.tpot_spread, known.basis),
        percentiles_ms={
            f"{name}_p{percent}": Estimate.around(float(np.percentile(each, percent)), spread, known.basis)
            for name, (each, spread) in latencies.items()
            for percent in (50, 95, 99)
        },
        power_w=replace(power, high=max(power.value, min(power.high, most_power_w(passport.card, case.power_limit_w)))),
        tokens_per_s=Estimate.around(loop.tokens_per_s, known.time_spread, known.basis),
        joules_per_token=Estimate.around(
            config.gpus * loop.power_w / loop.tokens_per_s,
            math.hypot(known.time_spread, known.power_spread),
            known.basis,
        ),
        running=running,
        weights=config.weights,
        kv=config.kv,
        measured_runs=known.gpu_runs,
        notes=tuple(notes),
    )


def predict_memory(case: MemoryCase) -> MemoryPrediction:
    model, passport = load_model(case.model), load_passport(case.gpu)
    version = case.engine_version or default_version(case.engine, model, passport.card)
    sequences, step_tokens = default_limits(case.engine, version, passport.card)
    config = Configuration(
        engine=case.engine,
        engine_version=version,
        weights=case.weights or model.weights,
        kv=case.kv,
        tp=case.tp,
        dp=case.dp,
        ep=case.dp * case.tp if case.dp > 1 else 1,
        max_sequences=min(sequences, 1024),
        max_step_tokens=step_tokens,
        max_length=min(case.max_length, model.max_context),
        memory_fraction=case.memory_fraction,
    )
    check_gpu(passport.name, passport.card, config)
    memory, sequences_held = _room_for_one(model, passport.card, config, config.max_length)
    margin = _WORKING_MARGIN_BYTES * (1 if case.engine == "vllm" else 3) + _WEIGHTS_SPREAD * memory.weights_bytes
    cache = Estimate(memory.cache_bytes, max(memory.cache_bytes - margin, 0.0), memory.cache_bytes + margin)
    return MemoryPrediction(
        weights_gib=Estimate.around(memory.weights_bytes / GIB, _WEIGHTS_SPREAD * (10 if model.approximate else 1)),
        kv_gib=cache.scaled(1 / GIB),
        kv_tokens=cache.scaled(case.dp * sequences_held * config.max_length / memory.cache_bytes),
        memory_fraction=memory.fraction,
        notes=tuple(f"{model.name} is approximate: {reason}" for reason in model.approximate),
    )


def serve_config(case: ServeCase, model: Model, card: Card) -> Configuration:
    """The engine's own defaults, with what the case states."""
    weights, version = case.weights or model.weights, case.engine_version or default_version(case.engine, model, card)
    sequences, step_tokens = default_limits(case.engine, version, card)
    drafts = own_drafts(case.mtp, case.acceptance) if case.mtp else None
    clients = math.ceil(case.concurrency / case.dp)  # of a rank
    if case.engine == "trtllm":  # it does not cut prompts, and its recipes give a step room for just one
        step_tokens = min(case.input_tokens, 2 * step_tokens) + min(clients, sequences) * (1 + case.mtp) + 64
    elif case.engine == "sglang":  # it divides its default among the ranks
        step_tokens = max(step_tokens // case.dp, 256)
    config = Configuration(
        engine=case.engine,
        engine_version=version,
        weights=weights,
        kv=case.kv or usual_kv(case.engine, weights),
        tp=case.tp,
        dp=case.dp,
        ep=case.ep or _usual_ep(model, weights, case.tp, case.dp),
        speculation=drafts,
        prefill_wait_steps=_TRTLLM_WAIT_STEPS * (case.engine == "trtllm" and case.dp > 1),
        max_sequences=min(sequences, max(clients, 256)),  # no more than are needed for the largest CUDA graph
        max_step_tokens=step_tokens,
        max_length=case.input_tokens + case.output_tokens,
        power_limit_w=case.power_limit_w,
        prefix_cache=not model.has_state or policy_of(case.engine, version).hybrid_prefix_cache,
        plugin=case.plugin,
    )
    if case.plugin and (need := why_no_plugin(model, card, config)):
        raise plugin_refusal(need)
    return replace(config, max_step_tokens=max(step_tokens, least_step_tokens(model, config)))


def _usual_ep(model: Model, weights: Weights, tp: int, dp: int) -> int:
    """Experts are sliced, unless attention is data-parallel or the weights' blocks cannot be sliced that finely."""
    whole = dp > 1 or (weights == "fp8" and cuts_groups(model, weights, tp))
    return dp * tp if whole and model.experts else 1


def fitting_replica(
    model: Model,
    card: Card,
    config: Configuration,
    input_tokens: int,
    output_tokens: int,
    costs: EngineCosts | None = None,
) -> Replica:
    """A replica for requests of one size, or a refusal that says why none can run."""
    if (length := input_tokens + output_tokens) > model.max_context:
        raise UserError(f"{model.name} takes {model.max_context:,} tokens at most, and a request has {length:,}")
    config = replace(with_version(model, card, config), max_length=length)
    _room_for_one(model, card, config, length)
    replica = build_replica(model, card, config, Typical(input_tokens, input_tokens + output_tokens / 2), costs)
    return replace(replica, max_length=length)


def _room_for_one(model: Model, card: Card, config: Configuration, tokens: int) -> tuple[MemoryBudget, float]:
    """The memory, and the sequences of `tokens` that it holds; or a refusal that says what would fit."""
    check_config(model, config)
    memory = divide_memory(model, card, config)
    pool = kv_pool(model, config, memory.cache_bytes, tokens)
    if pool.longest_sequence >= tokens:
        held = pool.capacity_tokens / (tokens + pool.sequence_tokens - PAGE_TOKENS)
        unlimited = replace(config, max_sequences=MAX_REQUESTS)
        return memory, min(held, most_sequences(model, unlimited, memory.cache_bytes, tokens))
    room = f"room for {pool.longest_sequence:,.0f} tokens" if pool.longest_sequence > 0 else "no room"
    sizes = f"a tp of {config.tp}" + f" and a dp of {config.dp}" * (config.dp > 1)
    raise UserError(
        f"{model.name} in {config.weights} takes {memory.weights_bytes / GIB:.1f} GiB of each GPU's "
        f"{card.memory_bytes / GIB:.0f} GiB at {sizes}, which leaves {room} in the KV cache, and a request "
        f"has {tokens:,}; {_what_fits(model, card, config, tokens)}"
    )


def _what_fits(model: Model, card: Card, config: Configuration, tokens: int) -> str:
    for tp in tp_sizes(model, config.engine, config.weights, (2, 4, 8, 16)):
        larger = replace(config, tp=tp)
        if tp > config.tp:
            pool = kv_pool(model, larger, divide_memory(model, card, larger).cache_bytes, tokens)
            if pool.longest_sequence >= tokens:
                return f"it fits with a tp of {tp}"
    return "use a GPU with more memory, or fewer bits a weight"
