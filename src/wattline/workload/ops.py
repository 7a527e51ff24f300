"""Work as a card sees it: kernels, with their arithmetic and the least bytes that they move.

Any size may be a NumPy array. Arrays broadcast, so one list of operations can describe a grid of cases.
`count` is how many times the kernel is launched, one after another.
"""

import math
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Size: TypeAlias = float | NDArray[np.float64]
Dtype = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4"]

# The kernel of a serving engine that runs an operation. Without one, it is PyTorch's own.
Kernel = Literal[
    "",
    "gemm_bf16",
    "gemm_fp8",  # scaled by row
    "gemm_fp8_tensor",  # with one stored scale for the weights, and one for the activations
    "gemm_fp8_block",
    "gemm_int8",
    "gemm_w4a16",  # any weights that are dequantized to 16 bits inside the kernel
    "gemm_fp4",
    "experts_bf16",  # with the routing, quantizing, activation and sum around the two grouped GEMMs
    "experts_fp8",
    "experts_fp8_row",  # of a checkpoint that is scaled by row
    "experts_w4a16",
    "experts_fp4",
    "experts_mxfp4",  # with 8-bit activations on a card that has FP4, and dequantized on any other
    "router_fp32",  # on the CUDA cores, with the cast of its input
    "prefill_bf16",  # attention, by the type of the KV cache
    "prefill_fp8",
    "decode_bf16",
    "decode_fp8",
    "latent_prefill",
    "latent_decode_bf16",
    "latent_decode_fp8",
    "linear_prefill",
    "linear_decode",
    "elementwise",
]

ELEMENT_BYTES: dict[Dtype, float] = {
    "fp64": 8,
    "fp32": 4,
    "tf32": 4,
    "fp16": 2,
    "bf16": 2,
    "fp8": 1,
    "int8": 1,
    "fp4": 0.5,
}
# FP8 and FP4 accumulate into 16-bit results, and INT8 into INT32.
_RESULT_BYTES: dict[Dtype, float] = {**ELEMENT_BYTES, "fp8": 2, "fp4": 2, "int8": 4}


class Matmul(Struct, frozen=True):
    """`x[m, k] @ w[n, k].T`, computed in `dtype`, with weights that come from memory."""

    m: Size
    n: Size
    k: Size
    dtype: Dtype = "bf16"
    count: Size = 1
    groups: Size = 1  # GEMMs with weights of their own in one launch: a batch, or the experts in use
    weight_bytes: float | None = None  # an element, where weights are stored in fewer bits than `dtype`
    result_bytes: float | None = None  # an element, where it is not the type's usual result
    alignment: Size = 16  # bytes that divide every row's length; under 16, libraries fall back to slow kernels
    kernel: Kernel = ""
    # Of routed experts: the pairs of token and expert that this GPU sorts, with those that are other GPUs' to compute.
    # `m` is then a mean over the experts.
    routed: Size = 0
    shared_expert: bool = False

    @property
    def flops(self) -> Size:
        return 2.0 * self.m * self.n * self.k * self.groups * self.count

    @property
    def written(self) -> float:
        """Bytes of one result."""
        return self.result_bytes or _RESULT_BYTES[self.dtype]

    @property
    def input_bytes(self) -> Size:
        """Of one launch."""
        return ELEMENT_BYTES[self.dtype] * self.k * self.m * self.groups

    @property
    def activations(self) -> Size:
        """Bytes of one launch that its neighbours write or read, and that may therefore stay in L2."""
        return self.input_bytes + self.written * self.n * self.m * self.groups

    @property
    def bytes(self) -> Size:
        weights = (self.weight_bytes or ELEMENT_BYTES[self.dtype]) * self.n * self.k * self.groups
        return (self.activations + weights) * self.count


class Attention(Struct, frozen=True):
    """Fused attention of each sequence's `queries` newest tokens to its `keys` tokens, those included."""

    sequences: Size
    queries: Size
    keys: Size
    heads: float
    kv_heads: float
    head_dim: float  # the mean of the key's and the value's, where they differ
    kv_bytes: float  # a cached token, in this layer
    dtype: Dtype = "bf16"
    count: Size = 1
    causal: bool = True
    window: Size = float("inf")  # how far back a query sees
    # Serving engines' decode kernels pack the heads that share a key into one small tile, and split a long
    # sequence over the SMs. PyTorch's pads every sequence to a full tile of queries.
    packed: bool = False
    kernel: Kernel = ""

    @property
    def keys_seen(self) -> Size:
        """Keys that a query attends to, on average."""
        last: Size = np.minimum(self.keys, self.window)
        if not self.causal:
            return last
        first = np.minimum(self.keys - self.queries, self.window)
        growing = last - first  # queries whose view is still shorter than the window
        pairs = growing * (first + last + 1) / 2 + (self.queries - growing) * last
        seen: Size = pairs / np.maximum(self.queries, 1e-9)
        return seen

    @property
    def flops(self) -> Size:
        return 4.0 * self.sequences * self.queries * self.keys_seen * self.heads * self.head_dim * self.count

    @property
    def activations(self) -> Size:
        return 4.0 * self.sequences * self.queries * self.heads * self.head_dim

    @property
    def bytes(self) -> Size:
        cached: Size = np.minimum(self.keys, self.window + self.queries - 1) * self.kv_bytes
        return (self.sequences * cached + self.activations) * self.count


class Elementwise(Struct, frozen=True):
    """A kernel with next to no arithmetic: a norm, an activation, a sum, a copy."""

    moved: Size  # bytes read and written by one launch
    count: Size = 1
    strided: Size = 0  # elements reached one at a time, as in a sliced tensor; the SMs limit that, not the memory
    row: Size = 0  # elements that one block must walk alone, as a norm does
    kernel: Kernel = ""
    shared_expert: bool = False
    fused: bool = False  # into the GEMM after it, whose weights stream in meanwhile: it costs its bytes alone

    @property
    def flops(self) -> Size:
        return 0.0

    @property
    def activations(self) -> Size:
        return self.moved

    @property
    def bytes(self) -> Size:
        return self.moved * self.count


Op: TypeAlias = Matmul | Attention | Elementwise


def exact_matmul(m: Size, n: int, k: int, dtype: Dtype = "bf16", count: Size = 1) -> Matmul:
    """A GEMM of just these sizes, with the alignment that they imply, where nothing pads them."""
    alignment = math.gcd(16, math.ceil(k * ELEMENT_BYTES[dtype]), int(n * _RESULT_BYTES[dtype]))
    return Matmul(m, n, k, dtype, count, alignment=alignment)
