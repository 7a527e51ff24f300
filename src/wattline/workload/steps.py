"""A model's forward step as the operations that one GPU runs, and the memory that the model takes there.

`tp` GPUs share each layer. Sizes may be NumPy arrays.
"""

import math
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from wattline.workload.experts import ExpertRouter
from wattline.workload.model_shape import (
    FORMATS,
    AttentionLayers,
    Indexer,
    KvType,
    Model,
    Weights,
    index_heads_on_gpu,
    kv_heads_on_gpu,
)
from wattline.workload.ops import ELEMENT_BYTES, Attention, Dtype, Elementwise, Kernel, Matmul, Op, Size

# The type in which a card that has it multiplies. On a card with FP4, engines pair MXFP4 with 8-bit activations.
_DTYPES: dict[Weights, Dtype] = {
    "bf16": "bf16",
    "fp8": "fp8",
    "w8a8": "int8",
    "w4a16": "bf16",
    "mxfp4": "fp8",
    "nvfp4": "fp4",
}
_UNFUSED_INDEXER_LAUNCHES = 24  # in a DeepSeek-V3.2 layer: norms, rotations, joins, quantization and the top k
_SPARSE_HEADS = 64  # FlashMLA's sparse kernels pad a GPU's heads to so many
_SCATTER = 3.0  # times as long as a plain copy takes, to write into the pages of a KV cache
_BOOKKEEPING_KERNELS, _BOOKKEEPING_BYTES = 25, 4096.0
# An engine's kernels: for dense and for routed weights; and for a 16-bit and an FP8 cache, by (latent, decode).
_KERNELS: dict[str, tuple[Kernel, Kernel]] = {
    "bf16": ("gemm_bf16", "experts_bf16"),
    "fp8": ("gemm_fp8", "experts_fp8"),
    "int8": ("gemm_int8", "experts_fp8"),
    "fp4": ("gemm_fp4", "experts_fp4"),
    "dequantized": ("gemm_w4a16", "experts_w4a16"),
}
Scales = Literal["row", "tensor", "block"]
_FP8_KERNELS: dict[Scales, Kernel] = {"row": "gemm_fp8", "tensor": "gemm_fp8_tensor", "block": "gemm_fp8_block"}
_ATTENTION_KERNELS: dict[tuple[bool, bool], tuple[Kernel, Kernel]] = {
    (False, False): ("prefill_bf16", "prefill_fp8"),
    (False, True): ("decode_bf16", "decode_fp8"),
    (True, False): ("latent_prefill", "latent_prefill"),
    (True, True): ("latent_decode_bf16", "latent_decode_fp8"),
}


class LayerCache(NamedTuple):
    """What each of `layers` layers keeps of a sequence on one GPU."""

    kind: Literal["full", "sliding", "state"]
    layers: int
    bytes: float  # of a token; of a whole sequence, if this is a state
    window: float = math.inf  # the most tokens that a sliding or chunked layer keeps


def stored_bytes(weights: Weights) -> float:
    """Of one weight, with its share of the scales."""
    return FORMATS[weights].bytes


def matmul_ops(
    model: Model,
    tokens: Size,
    outputs: Size,
    *,
    weights: Weights = "bf16",
    tp: int = 1,
    ep: int = 1,
    dp: int = 1,
    routed_tokens: Size | None = None,
    native: Container[Dtype] = ELEMENT_BYTES,
    skew: float = 0.0,
    sorted_gpus: float = math.inf,
    fp32_router: bool = False,
) -> list[Matmul]:
    """The GEMMs of `tokens` positions with the weights; the output head, the last, runs on `outputs` of them.

    Weights of a type that is not among the card's `native` ones are dequantized to bf16 inside the kernel.
    The experts take the `routed_tokens` of all `dp` ranks, from an `ExpertRouter` with this `skew`. A GPU sorts the
    rows of at most `sorted_gpus` GPUs' experts to find its own.
    """
    ops, everyone = [], tokens * dp if routed_tokens is None else routed_tokens
    for matrix, stored in model.stored_matrices(weights, tp, ep, dp):
        routed, types = matrix.role == "expert", () if stored.weight_only else native
        rows: Size = outputs if matrix.role == "head" else tokens
        groups: Size = 1
        pairs: Size = 0
        if routed and (experts := model.experts):
            groups, rows = ExpertRouter(experts.count, experts.active, skew).on_busiest_gpu(everyone, ep)
            pairs = np.maximum(everyone * experts.active * min(sorted_gpus / ep, 1.0), groups * rows)
        scales: Scales = "block" if stored.group else "tensor" if model.fp8_static else "row"
        op = gemm(rows, matrix.n, matrix.k, stored.scheme, types, routed=routed, scales=scales)
        if routed and scales == "row" and model.weights == "fp8" and op.dtype == "fp8":
            op = replace(op, kernel="experts_fp8_row")
        if fp32_router and model.experts and (matrix.role, matrix.n) == ("small", model.experts.count):
            op = Matmul(rows, matrix.n, matrix.k, "fp32", kernel="router_fp32")
        size, shared = op.weight_bytes and stored.bytes, matrix.role == "shared"
        op = replace(op, count=matrix.layers, groups=groups, weight_bytes=size, routed=pairs, shared_expert=shared)
        ops.append(op)
    return ops


def gemm(
    m: Size,
    n: Size,
    k: Size,
    scheme: Weights,
    native: Container[Dtype] = ELEMENT_BYTES,
    *,
    routed: bool = False,
    scales: Scales = "row",
) -> Matmul:
    """One launch of the kernel that an engine has for such weights: dense, or `routed` experts."""
    stored, dtype = stored_bytes(scheme), _DTYPES[scheme]
    dtype = dtype if ("fp4" if scheme == "mxfp4" else dtype) in native else "bf16"
    if stored == ELEMENT_BYTES[dtype]:
        kernel = _KERNELS[dtype][routed]
    else:
        kernel = _KERNELS["dequantized" if dtype == "bf16" else "fp4"][routed]
    if routed and scheme == "mxfp4":
        kernel = "experts_mxfp4"
    return Matmul(
        *(m, n, k, dtype),
        weight_bytes=None if stored == ELEMENT_BYTES[dtype] else stored,
        result_bytes=2.0 if dtype == "int8" else None,
        kernel=_FP8_KERNELS[scales] if kernel == "gemm_fp8" else kernel,
    )


def attention_ops(
    model: Model, sequences: Size, queries: Size, keys: Size, *, packed: bool, kv: KvType = "bf16", tp: int = 1
) -> list[Op]:
    """Attention of each sequence's `queries` newest tokens, of `keys` in all.

    `packed` asks for a serving engine's decode kernels, which attend to a latent cache without expanding it.
    """
    ops = []
    for attn in model.attention:
        ops.append(layer_attention(attn, sequences, queries, keys, packed=packed, kv=kv, tp=tp))
        if attn.indexer:
            ops += _indexer_ops(attn, attn.indexer, sequences, queries, keys, packed=packed, tp=tp)
        if attn.pooling:  # a token's 32-bit values are stored, and read again when their entry is complete
            moved = 12.0 * sequences * queries * attn.pooled_width
            ops.append(Elementwise(moved / 2, 2 * attn.layers, kernel="elementwise"))
    return ops


def layer_attention(
    attn: AttentionLayers, sequences: Size, queries: Size, keys: Size, *, packed: bool, kv: KvType, tp: int
) -> Op:
    """`attention_ops`, of one kind of layer."""
    if attn.kind == "linear":
        # The convolution and the recurrence each read and write a token's 16-bit channels.
        moved = sequences * (2 * _state_bytes(attn, tp) + queries * 8 * attn.channels / tp)
        return Elementwise(moved / 2, 2 * attn.layers, kernel="linear_decode" if packed else "linear_prefill")
    heads, kv_heads, head_dim = attn.heads / tp, kv_heads_on_gpu(attn, tp), (attn.head_dim + attn.value_dim) / 2
    sparse_latent = attn.kind == "compressed" or (attn.kind == "latent" and attn.top_k > 0)
    if attn.kind == "latent" and (packed or sparse_latent):
        kv_heads, head_dim = 1, attn.kv_rank + attn.rope_dim / 2
    window: Size = attn.window or attn.top_k or math.inf
    if attn.chunked:  # past the first chunk, a query is on average half-way through its own
        window = np.where(keys > window, window / 2, window)
    op = Attention(
        *(sequences, queries, keys, heads, kv_heads, head_dim, _token_bytes(attn, kv, tp)),
        count=attn.layers,
        window=window,
        packed=packed,
        kernel=_ATTENTION_KERNELS[attn.kind != "attention", packed][kv == "fp8"],
    )
    if not sparse_latent:
        return op
    seen = op.keys_seen
    if attn.pooling:
        seen = seen + replace(op, window=attn.top_k * attn.pooling or math.inf).keys_seen / attn.pooling
    # Each query gathers its own entries, so that prefill too is a batch of decodes, from a 16-bit copy of the cache.
    gathered = kv if packed else "bf16"
    return Attention(
        *(sequences * queries, 1.0, seen, max(heads, _SPARSE_HEADS), 1, head_dim, _token_bytes(attn, gathered, tp)),
        count=attn.layers,
        packed=True,
        kernel=_ATTENTION_KERNELS[True, True][gathered == "fp8"],
    )


def _indexer_ops(
    attn: AttentionLayers, indexer: Indexer, sequences: Size, queries: Size, keys: Size, *, packed: bool, tp: int
) -> list[Op]:
    """Scoring every earlier entry, and choosing the best. Decode only waits for the keys to be read."""
    entries = (keys - (queries - 1) / 2) / max(attn.pooling, indexer.pooling)
    heads = index_heads_on_gpu(attn, indexer, tp)
    in_blocks = attn.kind == "attention"  # it keeps only each block's best score, and its keys have 16 bits
    moved = sequences * queries * (8 * entries * (not in_blocks) + 4 * attn.top_k + 6 * heads * indexer.head_dim)
    launches = _UNFUSED_INDEXER_LAUNCHES if attn.kind == "latent" else 2
    choosing = Elementwise(moved / launches, launches * attn.layers, kernel="elementwise")
    if packed:
        return [Elementwise(sequences * entries * _index_bytes(attn), attn.layers, kernel="elementwise"), choosing]
    depth = indexer.head_dim / (1 if in_blocks else 2)  # FP8 takes half the time
    count, groups = attn.layers * np.sign(sequences), np.where(sequences, sequences, 1.0)
    scoring = Matmul(queries * heads, entries, depth, count=count, groups=groups, result_bytes=1e-3)
    return [replace(scoring, kernel="gemm_bf16"), choosing]


def elementwise_ops(
    model: Model, tokens: Size, gemms: Sequence[Matmul] = (), *, tp: int = 1, fused: bool = False
) -> list[Op]:
    """A compiled engine's kernels between these GEMMs: norms, rotation, cache writes, activations and routing.

    A kernel whose result is quantized for the next GEMM walks its row twice: once for the scale, unless the
    checkpoint stores that, and once to round. `fused` GEMMs quantize their own input, and take in the RMSNorm or
    SwiGLU that makes it.
    """
    kernels = set() if fused else {op.kernel for op in gemms}
    by_row = bool(kernels & {"gemm_fp8", "gemm_int8"})
    scaling = by_row or bool(kernels & {"gemm_fp8_block", "gemm_fp4"})
    quantized = scaling or "gemm_fp8_tensor" in kernels
    hidden, gates, experts = model.hidden, 1 + model.gated, model.experts
    # 16-bit elements that a token reads and writes, launches, and the row that one block walks alone.
    walks = model.norms / 2 + scaling
    swiglu = fused and model.gated and model.norms == 2  # Gemma's norms and GELU are of other kinds
    # So are hybrids' norms. That before experts has two readers, and that after an all-reduce goes into it.
    taken = (model.blocks - (experts.layers if experts else 0)) * (swiglu and tp == 1 and not model.has_state)
    spared = 2 * any(op.dtype != "bf16" for op in gemms)  # 16-bit rows, which are neither written nor read back
    inside: list[tuple[float, float, float]] = [((4 - spared) * hidden, taken, 0)]
    passes: list[tuple[float, float, float]] = [((3 + walks) * hidden, model.blocks - taken, walks * hidden)]
    passes.append((2 * model.streams * hidden, 2 * model.blocks * (model.streams > 1), 0))  # hyper-connections
    norms = model.qk_norm * (1 + (model.qk_norm_spans_heads and tp > 1))  # kernels, before and after an all-reduce
    for attn in model.attention:
        values = attn.heads / tp * attn.value_dim
        passes.append((2.5 * values, attn.layers * quantized, values * by_row))
        if attn.kind == "linear":  # the gated norm, the small projection of its gates, and reordering the large one
            passes.append((1.5 * values, 5 * attn.layers, 0))
            continue
        keys = kv_heads_on_gpu(attn, tp) * attn.head_dim
        passes.append((2 * (attn.heads / tp * attn.head_dim + keys), attn.layers, 0))
        passes.append((attn.heads / tp * attn.head_dim + keys, attn.layers * norms, 0))
        passes.append((_SCATTER * _token_bytes(attn, "bf16", tp), attn.layers, 0))

    def activation(ffn: float, layers: float) -> tuple[float, float, float]:
        return (gates * (1 + by_row) + 1) * ffn / tp, layers * bool(ffn), gates * ffn / tp * by_row

    if swiglu:
        inside += [((3 - spared) * ffn / tp, layers * bool(ffn), 0) for ffn, layers in model.mlps]
    else:
        passes += [activation(*mlp) for mlp in model.mlps]
    shared = [activation(experts.shared_ffn, experts.layers)] if experts else []
    if experts:  # adding the shared experts' result to the routed ones'
        passes.append((2 * hidden, experts.layers * bool(experts.shared_ffn), 0))
    return [
        Elementwise(
            2.0 * tokens * size,
            count,
            row=row,
            kernel="elementwise",
            shared_expert=part is shared,
            fused=part is inside,
        )
        for part in (passes, shared, inside)
        for size, count, row in part
        if count
    ]


def sampling_ops(model: Model, outputs: Size) -> list[Op]:
    """Gathering a step's inputs, and choosing a token from each row of logits."""
    return [
        Elementwise(_BOOKKEEPING_BYTES, _BOOKKEEPING_KERNELS, kernel="elementwise"),
        Elementwise(6.0 * outputs * model.vocab, 2, row=model.vocab / 8, kernel="elementwise"),
    ]


def weight_bytes(
    model: Model, *, weights: Weights = "bf16", tp: int = 1, pp: int = 1, ep: int = 1, dp: int = 1
) -> float:
    """Bytes of weights on the fullest GPU of `pp` stages, each of `dp` ranks of `tp` GPUs."""
    *layers, head = (
        matrix.elements
        * stored.bytes
        * (_padding(model, tp * dp // ep) if (matrix.role, stored.scheme) == ("expert", "mxfp4") else 1)
        for matrix, stored in model.stored_matrices(weights, tp, ep, dp)
    )
    embeddings = 2 * model.lookups / tp
    ends = max(head, embeddings) if pp > 1 else head + embeddings
    total = (sum(layers) + 2 * model.vector_parameters) * stage_share(model, pp) + ends
    return (total + 2 * model.encoder_parameters / tp) * (model.checkpoint_scale if weights == model.weights else 1)


def kv_bytes(model: Model, context: Size, *, kv: KvType = "bf16", tp: int = 1, pp: int = 1) -> Size:
    """Bytes that one sequence of `context` tokens keeps on the fullest GPU: keys, values and recurrent state."""
    total: Size = 0.0 * context
    for cache in layer_caches(model, kv=kv, tp=tp):
        total = total + cache.layers * cache.bytes * (1 if cache.kind == "state" else np.minimum(context, cache.window))
    return total * stage_share(model, pp)


def layer_caches(model: Model, *, kv: KvType = "bf16", tp: int = 1) -> list[LayerCache]:
    """The caches of all the model's layers. A sparse layer's includes its indexer's keys."""
    caches = []
    for attn in model.attention:
        token, sharing = _token_bytes(attn, kv, tp), attn.indexer.pooling if attn.indexer else 1
        if attn.kind == "linear":
            caches.append(LayerCache("state", attn.layers, _state_bytes(attn, tp)))
        elif attn.borrows_cache:
            continue
        elif attn.window:
            caches.append(LayerCache("sliding", attn.layers, token, attn.window))
        else:
            caches.append(LayerCache("full", attn.layers, token + _index_bytes(attn) / sharing))
        if attn.pooling:  # the entries, and in 32 bits the tokens that are still to be pooled
            caches.append(LayerCache("full", attn.layers, (token + _index_bytes(attn)) / attn.pooling))
            waiting = attn.pooling * (2 if attn.indexer else 1)
            caches.append(LayerCache("sliding", attn.layers, 4 * attn.pooled_width, waiting))
    return caches


def stage_share(model: Model, pp: int) -> float:
    """The share of the layers in the largest of `pp` pipeline stages."""
    return -(-model.layers // pp) / model.layers


def _padding(model: Model, slices: int) -> float:
    """vLLM pads MXFP4 experts to its kernels' tiles: the model's width to 256, and a GPU's part of theirs to 128."""
    if model.experts is None:
        return 1.0
    tiles = ((model.experts.latent or model.hidden) / 256, model.experts.ffn / slices / 128)
    return math.prod(math.ceil(count) / count for count in tiles)


def _token_bytes(attn: AttentionLayers, kv: KvType, tp: int) -> float:
    """A latent or compressed cache has one vector for all heads, so every GPU keeps the whole of it.

    FlashMLA's FP8 layouts keep the rotary part in 16 bits, and scales beside the rest.
    """
    if attn.kind == "compressed":
        return attn.head_dim + attn.rope_dim + 8 if kv == "fp8" else 2 * attn.head_dim
    if attn.kind == "latent" and attn.top_k and kv == "fp8":
        return attn.kv_rank * (1 + 4 / 128) + 2 * attn.rope_dim
    if attn.kind == "latent":
        return (attn.kv_rank + attn.rope_dim) * ELEMENT_BYTES[kv]
    return kv_heads_on_gpu(attn, tp) * (attn.head_dim + attn.value_dim) * ELEMENT_BYTES[kv]


def _index_bytes(attn: AttentionLayers) -> float:
    """An indexer's key, whatever the cache's type: in 16 bits with ordinary attention, or else FP8 with a scale."""
    if attn.indexer is None:
        return 0.0
    return 2 * attn.indexer.head_dim if attn.kind == "attention" else attn.indexer.head_dim + 4


def _state_bytes(attn: AttentionLayers, tp: int) -> float:
    """A linear layer's state, and the 16-bit inputs that its convolution still needs."""
    state = attn.state_bytes * attn.heads * attn.head_dim * attn.value_dim
    return (state + 2 * (attn.conv_width - 1) * attn.channels) / tp
