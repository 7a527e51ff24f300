"""A pool's configuration in each engine's own words."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from wattline.core.plugin import SWITCH
from wattline.planning.deploy.pools import ReplicaPool
from wattline.planning.deploy.words import HEAD_ADDR, HOST_ADDR, NODE_RANK, Invocation, Variable, Word, flags
from wattline.serving.configuration import Engine
from wattline.serving.engines import is_amd, is_before, policy_of

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_GRAPH_SEQUENCES = 512
_DEEPEP_TOKENS = 1024  # the most that a rank can dispatch in a decode step
_SGLANG_RENDEZVOUS_PORT = 20000


def engine_command(pool: ReplicaPool, *, worker: bool = False, port: Word | None = None) -> Invocation:
    """What a replica's first node runs, or with `worker` each of its others. With `port`, it listens to other hosts."""
    command = _COMMANDS[pool.config.engine](pool)
    if worker and pool.config.engine == "vllm":
        return replace(command, words=[*command.words, "--headless"])
    return replace(command, words=[*command.words, *flags({"host": port and "0.0.0.0", "port": port})])


def _longer_context(pool: ReplicaPool) -> dict[str, object] | None:
    """The change to the model's config that lets an engine go past its stated length, as YaRN allows."""
    model, config = pool.model, pool.config
    if config.max_length <= model.native_context or policy_of(config.engine, config.engine_version).scales_yarn:
        return None
    length: dict[str, object] = {"max_position_embeddings": model.max_context}
    return {"text_config": length} if model.encoder_parameters else length


def _takes_deepep(pool: ReplicaPool) -> bool:
    """Whether tokens go to their experts on other nodes, on GPUs that DeepEP runs on."""
    return pool.nodes > 1 and pool.config.dp > 1 and not is_amd(pool.card)


def _vllm(pool: ReplicaPool) -> Invocation:
    config, speculation = pool.config, pool.config.speculation
    speculative = speculation and {
        "method": "mtp" if speculation.mtp else "draft_model" if speculation.draft else "eagle3",
        **({"model": pool.draft} if pool.draft else {}),
        "num_speculative_tokens": speculation.tokens,
    }
    values: dict[str, object] = {
        "data-parallel-size": config.dp > 1 and config.dp,
        "tensor-parallel-size": config.tp > 1 and config.tp,
        "pipeline-parallel-size": config.pp > 1 and config.pp,
        "enable-expert-parallel": config.ep > 1,
        "max-model-len": config.max_length,
        "hf-overrides": _longer_context(pool),
        # Left unset, it takes all that is free where it can measure that, and less where it cannot.
        "gpu-memory-utilization": config.memory_fraction != 1 and config.memory_fraction,
        "max-num-seqs": config.max_sequences,
        "max-num-batched-tokens": config.max_step_tokens,
        "max-cudagraph-capture-size": config.graph_tokens,
        "quantization": pool.quantizes_on_load and "fp8",
        "kv-cache-dtype": "fp8" if config.kv == "fp8" else pool.model.kv == "fp8" and "bfloat16",
        "no-enable-prefix-caching": not config.prefix_cache,
        "speculative-config": speculative,
        "kv-transfer-config": pool.role and {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[pool.role]},
    }
    if config.kv_offload_gib:
        values["kv-offloading-size"] = f"{config.kv_offload_gib * config.tp * config.pp:g}"  # of one rank's workers
        values["kv-offloading-backend"] = "native"
        values["disable-hybrid-kv-cache-manager"] = is_before(pool.version, "0.22")
    env: dict[str, Word] = {"VLLM_NIXL_SIDE_CHANNEL_HOST": HOST_ADDR} if pool.role else {}
    env |= {SWITCH: "1"} if config.plugin else {}
    if pool.nodes > 1:
        values |= {"nnodes": pool.nodes, "node-rank": NODE_RANK, "master-addr": HEAD_ADDR}
    # From 0.35 it takes the all-to-all over a rack's NVLink by itself.
    if _takes_deepep(pool) and (not pool.in_rack or is_before(pool.version, "0.35")):
        values["all2all-backend"] = "deepep_high_throughput" if pool.role == "prefill" else "deepep_low_latency"
        env |= {"VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL": "1"} if pool.in_rack else {}
    return Invocation(["vllm", "serve", pool.checkpoint, *flags(values)], env)


def _sglang(pool: ReplicaPool) -> Invocation:
    config = pool.config
    sequences = min(config.max_sequences, _DEEPEP_TOKENS // config.queries if _takes_deepep(pool) else math.inf)
    values: dict[str, object] = {
        "model-path": pool.checkpoint,
        "tp-size": config.stage_gpus > 1 and config.stage_gpus,
        "pp-size": config.pp > 1 and config.pp,
        "ep-size": config.ep > 1 and config.ep,
    }
    if config.dp > 1:
        older = is_before(pool.version, "0.5.23")
        values |= {"dp-size": config.dp, "enable-dp-attention": True} if older else {"attn-dp-size": config.dp}
        values |= {"enable-dp-lm-head": True, "moe-dense-tp-size": config.tp == 1 and 1}
        values["moe-a2a-backend"] = _takes_deepep(pool) and "deepep"
    values |= {
        "context-length": config.max_length,
        "json-model-override-args": _longer_context(pool),
        "mem-fraction-static": config.memory_fraction,
        # It divides these two among the attention ranks.
        "max-running-requests": sequences * config.dp,
        "chunked-prefill-size": config.max_step_tokens * config.dp,
        policy_of(config.engine, config.engine_version).graph_flag: min(sequences, _GRAPH_SEQUENCES),
        "quantization": pool.quantizes_on_load and "fp8",
        "kv-cache-dtype": "fp8_e4m3" if config.kv == "fp8" else pool.model.kv == "fp8" and "bf16",
        "disable-radix-cache": not config.prefix_cache,
        "enable-metrics": True,
    }
    if config.kv_offload_gib:  # whole decimal gigabytes, of each GPU
        values |= {"enable-hierarchical-cache": True, "hicache-size": math.ceil(config.kv_offload_gib * 2**30 / 1e9)}
    if speculation := config.speculation:
        values |= {
            "speculative-algorithm": "EAGLE" if speculation.mtp else "STANDALONE" if speculation.draft else "EAGLE3",
            "speculative-draft-model-path": pool.draft,
            "speculative-num-steps": speculation.tokens,
            "speculative-eagle-topk": 1,
            "speculative-num-draft-tokens": speculation.tokens + 1,
        }
    if pool.nodes > 1:
        rendezvous = Variable(HEAD_ADDR.name, f":{_SGLANG_RENDEZVOUS_PORT}")
        values |= {"nnodes": pool.nodes, "node-rank": NODE_RANK, "dist-init-addr": rendezvous}
    env: dict[str, Word] = {}
    if _takes_deepep(pool) and pool.role != "prefill":  # a decode step must fit DeepEP's buffer, or the server stops
        tokens = 2 ** math.ceil(math.log2(config.max_sequences * config.queries))
        env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(min(max(tokens, 128), _DEEPEP_TOKENS))
    return Invocation(
        ["python3", "-m", "sglang.launch_server", *flags(values | {"disaggregation-mode": pool.role})], env
    )


def _trtllm(pool: ReplicaPool) -> Invocation:
    config = pool.config
    values: dict[str, object] = {
        "tp_size": config.stage_gpus > 1 and config.stage_gpus,
        "pp_size": config.pp > 1 and config.pp,
        "ep_size": config.ep > 1 and config.ep,
        "max_seq_len": config.max_length,
        "max_batch_size": config.max_sequences,
        "max_num_tokens": config.max_step_tokens,
    }
    cache = {
        "free_gpu_memory_fraction": config.memory_fraction,
        "dtype": "fp8" if config.kv == "fp8" else None,
        "enable_block_reuse": config.prefix_cache,
        "host_cache_size": int(config.kv_offload_gib * 2**30) or None,
    }
    options: dict[str, Any] = {
        "enable_chunked_prefill": True,
        "enable_attention_dp": config.dp > 1 or None,
        "kv_cache_config": _stated(cache),
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": min(config.max_sequences, _GRAPH_SEQUENCES)},
        "return_perf_metrics": True,  # which turns /prometheus/metrics on
        "cache_transceiver_config": pool.role and {"backend": "NIXL"},
        "disable_overlap_scheduler": pool.role == "prefill" or None,
    }
    if (speculation := config.speculation) and speculation.mtp:
        options["speculative_config"] = {"decoding_type": "MTP", "num_nextn_predict_layers": speculation.tokens}
    elif speculation:
        options["speculative_config"] = {
            "decoding_type": "DraftTarget" if speculation.draft else "Eagle",
            "max_draft_len": speculation.tokens,
            "speculative_model_dir": pool.draft,
        }
    return Invocation(["trtllm-serve", pool.checkpoint, *flags(values)], options=_stated(options))


def _stated(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _wattline(pool: ReplicaPool) -> Invocation:
    config, speculation = pool.config, pool.config.speculation
    values: dict[str, object] = {
        "serve": True,
        "weights": config.weights != pool.model.weights == "bf16" and config.weights,
        "kv": config.kv == "fp8" and "fp8",
        "max-sequences": config.max_sequences,
        "max-step-tokens": config.max_step_tokens,
        "max-length": config.max_length,
        "memory-fraction": config.memory_fraction,
        "no-prefix-cache": not config.prefix_cache,
        "speculate": pool.draft,
        "draft-tokens": speculation and speculation.tokens,
    }
    return Invocation(["wattline", "generate", pool.checkpoint, *flags(values)])


_COMMANDS: dict[Engine, Callable[[ReplicaPool], Invocation]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "trtllm": _trtllm,
    "wattline": _wattline,
}
