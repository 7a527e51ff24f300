"""The transformer: a batch in, logits out."""

import importlib
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from wattline.engine.decoding.architecture import Architecture
from wattline.engine.decoding.batch import Batch
from wattline.kernels.dense import DenseLinear
from wattline.kernels.linear import QuantLinear

Linear: TypeAlias = DenseLinear | QuantLinear


class Projection(NamedTuple):
    """Linear layers with one input. They are one matrix, unless they are quantized in different ways."""

    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        results = [
            part.forward(x, chained=True) if isinstance(part, QuantLinear) else part.forward(x) for part in self.parts
        ]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)


class Block(NamedTuple):
    attention_norm: Tensor
    qkv: Projection
    head_norms: Tensor | None  # Qwen3's, of queries and keys
    out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class Network:
    def __init__(
        self, architecture: Architecture, embedding: Tensor, blocks: list[Block], norm: Tensor, head: Projection
    ) -> None:
        self.architecture, self.device, self.dtype = architecture, embedding.device, embedding.dtype
        self.embedding, self.blocks, self.norm, self.head = embedding, blocks, norm, head
        self.ops = importlib.import_module(f"{__package__}.{'fused' if embedding.is_cuda else 'reference'}")

    def __call__(self, batch: Batch, cache: Tensor, cos_sin: Tensor, last_tokens: Tensor) -> Tensor:
        return self.head(self.hidden(batch, cache, cos_sin, last_tokens))

    def hidden(self, batch: Batch, cache: Tensor, cos_sin: Tensor, last_tokens: Tensor) -> Tensor:
        """What the head is given. Only as many blocks run as `cache` has layers."""
        ops, eps = self.ops, self.architecture.eps
        tokens = torch.where(batch.tokens < 0, last_tokens[(~batch.tokens).clamp(min=0)], batch.tokens)
        x, residual = None, self.embedding.index_select(0, tokens)
        for block, layer_cache in zip(self.blocks, cache, strict=False):
            x, residual = ops.add_rms_norm(x, residual, block.attention_norm, eps)
            q = ops.rope_and_cache(block.qkv(x), cos_sin, block.head_norms, eps, layer_cache, batch)
            x, residual = ops.add_rms_norm(block.out(ops.attend(q, layer_cache, batch)), residual, block.mlp_norm, eps)
            x = block.down(ops.silu_and_mul(block.gate_up(x)))
        if x is not None and len(batch.outputs):
            x, residual = x[batch.outputs], residual[batch.outputs]
        normed: Tensor = ops.add_rms_norm(x, residual, self.norm, eps)[0]
        return normed

    def linears(self) -> list[Linear]:
        """Those of the blocks."""
        return [part for b in self.blocks for each in (b.qkv, b.out, b.gate_up, b.down) for part in each.parts]
