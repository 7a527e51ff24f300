"""A layer of SwiGLU experts: its packed weights, and what it computes."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wattline.core.errors import UserError
from wattline.kernels import reference
from wattline.kernels.packing import BLOCK_N, Packed, pack, unpack
from wattline.kernels.records import Activations, QuantizedWeight

MOST_EXPERTS = 1024  # cuda/route.cu gives each a thread


class PackedExperts(NamedTuple):
    """Each stack holds the experts one after another, padded with channels of zeros to whole blocks."""

    size: int  # experts
    gate_up: Packed  # an expert's gates, then as many values
    down: Packed


def pack_experts(batches: Iterable[tuple[QuantizedWeight, QuantizedWeight]]) -> PackedExperts:
    """From a few experts at a time, which bounds the memory: their gate and up projections in turn, and their down."""
    firsts, seconds, size = [], [], 0
    for gate_up, down in batches:
        (rows, width), inner = gate_up.values.shape, down.values.shape[1]
        if rows % (2 * inner) or len(down.values) != rows // (2 * inner) * width:
            raise UserError("an expert's gate and up projections have the shape of its down projection, transposed")
        firsts.append(pack(_padded(gate_up, inner)))
        seconds.append(pack(_padded(down, width)))
        size += rows // (2 * inner)
    if not 1 <= size <= MOST_EXPERTS:
        raise UserError(f"a layer has 1 to {MOST_EXPERTS} experts, not {size}")
    return PackedExperts(size, _stacked(firsts), _stacked(seconds))


def mix_by_reference(x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor) -> Tensor:
    results = x.new_zeros(*ids.shape, x.shape[1], dtype=torch.float32)
    for expert in set(ids.flatten().tolist()) & set(range(experts.size)):
        tokens, places = torch.where(ids == expert)
        gate_up, down = (unpack(_one(stack, expert, experts.size)) for stack in experts[1:])
        hidden = reference.swiglu(reference.linear(x[tokens], gate_up, Activations()))[:, : experts.down.k]
        hidden = hidden.to(x.dtype) if down.scheme == "w4a16" else hidden  # or it is quantized from float32
        outputs = reference.linear(hidden, down, Activations())[:, : x.shape[1]].to(x.dtype)
        results[tokens, places] = outputs * weights[tokens, places, None].float()
    return results.sum(1).to(x.dtype)


def _padded(weight: QuantizedWeight, n: int) -> QuantizedWeight:
    """Each matrix of `n` channels in it, to whole blocks."""
    if weight.scheme == "w8a8" and weight.zeros is not None:
        raise UserError("w8a8 experts must be symmetric")

    def with_zeros(rows: Tensor) -> Tensor:
        matrices = rows.view(torch.int8).reshape(len(rows) // n, n, -1)
        return pad(matrices, (0, 0, 0, -n % BLOCK_N)).flatten(0, 1).view(rows.dtype)

    channels = torch.arange(len(weight.values), device=weight.scales.device).view(-1, n)
    kept = torch.cat([channels, channels[:, -1:].expand(-1, -n % BLOCK_N)], dim=1)  # the padding has the last scales
    scales = weight.scales.expand(len(weight.values), -1)[kept.flatten()]
    zeros = None if weight.zeros is None else with_zeros(weight.zeros)
    return QuantizedWeight(weight.scheme, with_zeros(weight.values), scales, zeros, weight.group_size)


def _stacked(parts: list[Packed]) -> Packed:
    if len({(part.scheme, *part[2:5]) for part in parts}) > 1:
        raise UserError("a layer's experts must all have one shape and one scheme")
    first, blocks = parts[0], torch.cat([part.blocks for part in parts])
    channels = torch.cat([part.channels for part in parts], dim=0 if first.operands == "fp8_block" else 1)
    return first._replace(n=len(blocks) * BLOCK_N, blocks=blocks, channels=channels)


def _one(stack: Packed, expert: int, size: int) -> Packed:
    axis = 0 if stack.operands == "fp8_block" else 1
    width = stack.channels.shape[axis] // size
    channels = stack.channels.narrow(axis, expert * width, width)
    return stack._replace(n=stack.n // size, blocks=stack.blocks.chunk(size)[expert], channels=channels)
