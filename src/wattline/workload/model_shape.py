"""A language model's dimensions, and the weight matrices that follow from them."""

from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

Weights = Literal["bf16", "fp8", "w8a8", "w4a16", "mxfp4", "nvfp4"]
KvType = Literal["bf16", "fp8"]
# The groups of matrices that checkpoints quantize apart. "small" ones, such as routers, always keep 16 bits.
Role = Literal[
    "attention", "attention_out", "linear", "linear_out", "indexer",
    "mlp", "mlp_out", "shared", "latent", "expert", "small", "head",
]  # fmt: skip


class Format(Struct, frozen=True):
    """How a matrix is stored."""

    scheme: Weights
    bytes: float  # of a weight, with its share of the scales
    group: int = 0  # inputs that share a scale; 0: the whole row
    weight_only: bool = False  # it is multiplied in bf16 even on a card that has its type


FORMATS: dict[Weights, Format] = {
    "bf16": Format("bf16", 2.0),
    "fp8": Format("fp8", 1.0),
    "w8a8": Format("w8a8", 1.0),
    "w4a16": Format("w4a16", 0.5 + 2.5 / 128, 128),  # a 16-bit scale and a 4-bit zero point for each group
    "mxfp4": Format("mxfp4", 0.5 + 1 / 32, 32),
    "nvfp4": Format("nvfp4", 0.5 + 1 / 16, 16),
}
FP8_BLOCKS = Format("fp8", 1.0, 128)


class RoleFormat(Struct, frozen=True):
    """A checkpoint keeps the matrices of this role in this format, in this share of the layers that have them."""

    role: Role
    format: Format
    share: float = 1.0


class Indexer(Struct, frozen=True):
    """Sparse attention's scorer of earlier tokens, which caches one small key for all of its heads."""

    heads: int
    head_dim: int
    pooling: int = 1  # tokens that share a key, although attention caches each of them


class AttentionLayers(Struct, frozen=True):
    """Layers with the same attention.

    Besides the ordinary kind: latent (MLA); compressed (DeepSeek-V4), which sees a window and pooled entries of all
    that came before; and linear, with a fixed-size state, as in a gated delta net, Mamba-2 or a short
    convolution.
    """

    layers: int
    heads: int
    kv_heads: int  # of a linear layer: its key heads, or Mamba's groups
    head_dim: int
    value_dim: int
    kind: Literal["attention", "latent", "compressed", "linear"] = "attention"
    window: int | None = None  # how far back a sliding layer sees
    output_gate: bool = False
    keys_are_values: bool = False  # one projection gives both; they are still cached apart
    borrows_cache: bool = False  # reads an earlier layer's keys and values
    query_rank: int = 0  # latent and compressed attention's bottlenecks
    kv_rank: int = 0
    rope_dim: int = 0
    conv_width: int = 0  # a linear layer's short convolution
    head_gates: int = 2  # a linear layer's scalars for each head: a decay and a step, or only one of them
    chunked: bool = False  # the window does not slide: it starts anew at each multiple of its length
    top_k: int = 0  # the most cached entries that a query of sparse attention reads, besides its window
    indexer: Indexer | None = None  # that chooses them; a sparse layer without one takes an earlier layer's choice
    pooling: int = 0  # tokens in a compressed entry; 0: there is only the window
    output_groups: int = 0  # of heads, each projected to `output_rank` before the output projection
    output_rank: int = 0
    gates_heads: bool = False  # one scalar gates each head's output
    channel_decay: bool = False  # a linear layer has a decay for each channel of its keys (KDA)
    decay_rank: int = 0  # the bottlenecks of those decays and of its output gate; 0: none
    gate_rank: int = 0
    beside_attention: bool = False  # these linear blocks share their layers with attention
    state_bytes: int = 4  # an element of a linear layer's state

    @property
    def channels(self) -> int:
        """Width of a linear layer's queries, keys and values together."""
        return 2 * self.kv_heads * self.head_dim + self.heads * self.value_dim

    @property
    def pooled_width(self) -> int:
        """A compressor's values and their weights for one token. In a sparse layer, entries overlap by half."""
        if not self.pooling:
            return 0
        return 4 * (self.head_dim + self.indexer.head_dim) if self.indexer else 2 * self.head_dim


class Experts(Struct, frozen=True):
    layers: int
    count: int
    active: int  # for each token
    ffn: int
    shared_ffn: int = 0  # the experts that every token passes through, together
    latent: int = 0  # the width that routed experts take and give, where it is less than the model's


class Matrix(Struct, frozen=True):
    """One GPU's part of a weight matrix [n, k], which occurs in `layers` layers."""

    role: Role
    n: float
    k: float
    layers: float
    copies: float = 1  # experts on this GPU

    @property
    def elements(self) -> float:
        return self.n * self.k * self.layers * self.copies


class Model(Struct, frozen=True):
    """A decoder-only language model. `heads`, `kv_heads` and `head_dim` are those of its main kind of layer."""

    name: str
    hidden: int
    ffn: int  # of the widest ordinary MLP
    vocab: int
    max_context: int  # with YaRN, if its config asks for that
    attention: tuple[AttentionLayers, ...] = field(name="mixers")
    dense_layers: int  # layers with an ordinary MLP
    experts: Experts | None = None
    gated: bool = True  # the MLP has a gate beside its up projection
    tied: bool = False  # the output head is the embedding
    norms: int = 2  # in a layer
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # so GPUs that share a layer must sum their squares
    bias: Literal["none", "qkv", "all"] = "none"
    learned_positions: bool = False
    encoder_parameters: int = 0  # vision and audio towers: they take memory, and text does not pass through them
    weights: Weights = "bf16"  # as published; if mixed, the scheme of most of its quantized weights
    fp8_blocks: bool = False  # its FP8 weights have a scale for each block, and not for each row
    own_code: bool = False  # its repository brings Python code, which an engine may need leave to run
    source: str = ""  # the id or path that an engine would load
    approximate: tuple[str, ...] = ()  # why these dimensions may not describe the real model
    stored: tuple[RoleFormat, ...] = ()  # the roles in which the checkpoint departs from `usual_format`
    checkpoint_scale: float = 1.0  # its true bytes over those that the rest implies, where its files could be read
    kv: KvType = "bf16"  # the cache that the checkpoint asks for
    unscaled_context: int = 0  # the length that its config states, where YaRN stretches that to `max_context`
    media_tokens: int = 0  # the largest image or video, where one is attended to whole and must fit in a step
    narrow_mlps: tuple[tuple[int, int], ...] = ()  # (width, layers) of those dense layers that are narrower than `ffn`
    layer_embedding: int = 0  # the width of a token's own embedding for each layer (Gemma 4's E models)
    streams: int = 1  # residual streams, which hyper-connections mix around each block
    mtp_layers: int = 0  # of multi-token prediction, which an engine loads only to draft with
    fp8_static: bool = False  # it stores the scales of its FP8 activations, so that no kernel need find them
    fp32_router: bool = False  # its router's weights and arithmetic have 32 bits
    fp32_state: bool = True  # its config or its code asks for a recurrent state of 32 bits
    last_vllm: str = ""  # the last release to serve it, if a later one dropped it
    stream_rank: int = 0  # the bottleneck of hyper-connections that weigh each channel (Qwen4)
    vllm_runner_v2: str = ""  # the release from which it runs on Model Runner V2, if ahead of others of its kind
    int8_static: bool = False  # it stores the scales of its INT8 activations

    @property
    def layers(self) -> int:
        return max(sum(attn.layers for attn in self.attention if not attn.beside_attention), self.dense_layers)

    @property
    def blocks(self) -> int:
        """Attention and feed-forward blocks, each with an all-reduce: two a layer, unless some layers lack one."""
        feeding = self.dense_layers + (self.experts.layers if self.experts else 0)
        return sum(attn.layers for attn in self.attention) + min(feeding, self.layers)

    @property
    def mlps(self) -> list[tuple[int, int]]:
        """The width of each kind of ordinary MLP, and its layers."""
        return [(self.ffn, self.dense_layers - sum(layers for _, layers in self.narrow_mlps)), *self.narrow_mlps]

    @property
    def native_context(self) -> int:
        """The longest sequence for an engine that takes the config's stated length as final."""
        return self.unscaled_context or self.max_context

    @property
    def heads(self) -> int:
        return self.attention[0].heads

    @property
    def kv_heads(self) -> int:
        return self.attention[0].kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention[0].head_dim

    @property
    def is_plain(self) -> bool:
        """Whether this is a dense transformer with ordinary attention."""
        even = self.blocks == 2 * self.layers and not self.narrow_mlps
        return even and self.experts is None and all(attn.kind == "attention" for attn in self.attention)

    @property
    def has_state(self) -> bool:
        """Whether some layers keep a fixed-size state, which makes this a hybrid model to an engine."""
        return any(attn.kind == "linear" for attn in self.attention)

    @property
    def parameters(self) -> int:
        """Distinct parameters of the language model."""
        return round(sum(matrix.elements for matrix in self.matrices())) + self.lookups + self.vector_parameters

    @property
    def active_parameters(self) -> int:
        """Parameters less the experts that a token does not reach."""
        if self.experts is None:
            return self.parameters
        each = sum(matrix.n * matrix.k * matrix.layers for matrix in self.matrices() if matrix.role == "expert")
        return self.parameters - round(each * (self.experts.count - self.experts.active))

    @property
    def lookups(self) -> int:
        """Parameters in embeddings that are not also the head."""
        return self.vocab * (self.hidden * (not self.tied) + self.layers * self.layer_embedding)

    @property
    def vector_parameters(self) -> int:
        """Norms, biases, convolutions and learned positions."""
        count = (self.norms * self.blocks // 2 + 1) * self.hidden
        count *= 2 if self.bias == "all" and not self.gated else 1  # such models use LayerNorm, which has a bias
        count += self.max_context * self.hidden * self.learned_positions
        for attn in self.attention:
            count += attn.layers * (attn.query_rank + attn.kv_rank + attn.conv_width * attn.channels)
            count += attn.layers * attn.pooling * attn.pooled_width // 2  # a bias for each place in an entry
            if attn.head_gates == 1 and attn.head_dim and not attn.channel_decay:
                # Mamba's convolution has a bias, and its norm spans all heads
                count += attn.layers * (attn.channels + attn.heads * attn.value_dim)
            if attn.kind == "attention":
                count += attn.layers * 2 * attn.head_dim * self.qk_norm
                count += attn.layers * (attn.heads + 2 * attn.kv_heads) * attn.head_dim * (self.bias == "qkv")
        if self.bias == "all":
            count += round(sum(m.n * m.layers * m.copies for m in self.matrices() if m.role != "head"))
        return count

    def matrices(self, tp: int = 1, ep: int = 1, dp: int = 1) -> list[Matrix]:
        """The matrices that one of `tp` GPUs multiplies by, fused as engines fuse them. The head is the last.

        The experts are dealt whole to `ep` groups of the GPUs of `dp` such ranks, and sliced within a group.
        """
        hidden, up = self.hidden, 1 + self.gated
        found = [Matrix(*shape, attn.layers) for attn in self.attention for shape in _projections(attn, hidden, tp)]
        for ffn, layers in self.mlps:
            found += [Matrix("mlp", up * ffn / tp, hidden, layers), Matrix("mlp_out", hidden, ffn / tp, layers)]
        if experts := self.experts:
            shared, routed, width = experts.shared_ffn / tp, experts.ffn * ep / (tp * dp), experts.latent or hidden
            found += [
                Matrix("small", experts.count, hidden, experts.layers),
                Matrix("shared", up * shared, hidden, experts.layers),
                Matrix("shared", hidden, shared, experts.layers),
                Matrix("latent", experts.latent, hidden, experts.layers),
                Matrix("latent", hidden, experts.latent, experts.layers),
                Matrix("expert", up * routed, width, experts.layers, experts.count / ep),
                Matrix("expert", width, routed, experts.layers, experts.count / ep),
            ]
        found += [
            Matrix("small", self.layer_embedding * self.layers / tp, hidden, 1),
            Matrix("small", self.layer_embedding, hidden, self.layers),
            Matrix("small", hidden, self.layer_embedding, self.layers),
        ]
        wide, mixing = self.streams * hidden, self.blocks * (self.streams > 1)
        if rank := self.stream_rank:  # one more joins the streams at the end
            found += [Matrix("small", rank + self.streams, wide, mixing + 1), Matrix("small", wide, rank, mixing + 1)]
        else:
            found += [Matrix("small", self.streams * (self.streams + 2), wide, mixing)]
        return [*(matrix for matrix in found if matrix.elements), Matrix("head", self.vocab / tp, hidden, 1)]

    def stored_matrices(self, weights: Weights, tp: int = 1, ep: int = 1, dp: int = 1) -> list[tuple[Matrix, Format]]:
        """`matrices` with their formats: the checkpoint's, or those of the usual one if `weights` is another scheme."""
        found = []
        for matrix in self.matrices(tp, ep, dp):
            kept = [each for each in self.stored if each.role == matrix.role and weights == self.weights]
            kept = kept or [RoleFormat(matrix.role, self.usual_format(matrix.role, weights))]
            found += [(replace(matrix, layers=matrix.layers * each.share), each.format) for each in kept]
        return found

    def usual_format(self, role: Role, weights: Weights) -> Format:
        """Most checkpoints keep the head in 16 bits, and 4-bit floats out of a sparse model's attention."""
        attends = role.startswith(("attention", "linear", "indexer"))
        if role in ("head", "small") or (attends and self.experts and weights in ("mxfp4", "nvfp4")):
            return FORMATS["bf16"]
        return FP8_BLOCKS if weights == "fp8" and self.fp8_blocks else FORMATS[weights]

    def cut(self, layers: int) -> Self:
        """The same model with fewer layers, each kind of layer keeping about its share."""
        share = layers / self.layers
        ends = [sum(attn.layers for attn in self.attention[:index]) for index in range(len(self.attention) + 1)]
        ends = [round(end * share) for end in ends]
        attention_layers = [
            replace(m, layers=end - start) for m, start, end in zip(self.attention, ends, ends[1:], strict=False)
        ]
        return replace(
            self,
            attention=tuple(attn for attn in attention_layers if attn.layers)
            or (replace(self.attention[0], layers=1),),
            dense_layers=round(self.dense_layers * share),
            narrow_mlps=tuple((ffn, int(count * share)) for ffn, count in self.narrow_mlps),
            experts=self.experts and replace(self.experts, layers=round(self.experts.layers * share)),
        )


def kv_heads_on_gpu(attn: AttentionLayers, tp: int) -> float:
    """With more GPUs than KV heads, each GPU still keeps a whole head."""
    return attn.kv_heads if tp == 1 else max(attn.kv_heads / tp, 1.0)


def index_heads_on_gpu(attn: AttentionLayers, indexer: Indexer, tp: int) -> float:
    """Ordinary attention has an index head for each KV head. Of any other kind, each GPU runs the whole indexer."""
    return max(indexer.heads / tp, 1.0) if attn.kind == "attention" else indexer.heads


def _projections(attn: AttentionLayers, hidden: int, tp: int) -> list[tuple[Role, float, float]]:
    """Bottlenecks, compressors and an indexer's keys are not sliced: every GPU computes them."""
    heads = attn.heads / tp
    values = heads * attn.value_dim
    if attn.kind == "linear":
        decays = heads * attn.head_dim * attn.channel_decay
        gates = (attn.gate_rank or values) + (attn.decay_rank or decays) + heads * attn.head_gates
        return [
            ("linear", attn.channels / tp + gates, hidden),
            ("linear", decays, attn.decay_rank),
            ("linear", values, attn.gate_rank),
            ("linear_out", hidden, values),
        ]
    queries = heads * attn.head_dim
    found: list[tuple[Role, float, float]]
    if attn.kind == "latent":
        found = [
            ("attention", attn.query_rank + attn.kv_rank + attn.rope_dim + values * attn.output_gate, hidden),
            ("attention", queries, attn.query_rank or hidden),
            ("attention", heads * (attn.head_dim - attn.rope_dim) + values, attn.kv_rank),
        ]
    elif attn.kind == "compressed":
        values = attn.output_groups * attn.output_rank / tp
        found = [
            ("attention", attn.query_rank + attn.head_dim, hidden),
            ("small", attn.pooled_width, hidden),
            ("attention", queries, attn.query_rank),
            ("attention_out", values, attn.heads * attn.value_dim / attn.output_groups),
        ]
    else:
        cached = 0 if attn.borrows_cache else attn.head_dim + (0 if attn.keys_are_values else attn.value_dim)
        found = [("attention", queries * (1 + attn.output_gate) + kv_heads_on_gpu(attn, tp) * cached, hidden)]
    if indexer := attn.indexer:
        found += [
            ("indexer", index_heads_on_gpu(attn, indexer, tp) * indexer.head_dim, attn.query_rank or hidden),
            ("small", indexer.head_dim * (not attn.pooling) + indexer.heads * (attn.kind != "attention"), hidden),
        ]
    return [*found, ("small", heads * attn.gates_heads, hidden), ("attention_out", hidden, values)]
