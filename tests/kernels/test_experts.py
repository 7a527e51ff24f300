"""A layer of experts against its experts run one by one: the CUDA kernels on a GPU, and the packing without one."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wattline.core.errors import UserError
from wattline.kernels import Activations, QuantizedWeight, reference
from wattline.kernels.dispatch import mix
from wattline.kernels.experts import pack_experts
from wattline.kernels.rounding import quantize_weight
from wattline.kernels.variants import GemmProblem

FORMS = {
    "fp8": ("fp8", {}),
    "fp8 by tensor": ("fp8", {"per": "tensor"}),
    "fp8_block": ("fp8", {"per": "block"}),
    "w4a16": ("w4a16", {}),
    "w4a16 in groups of 32": ("w4a16", {"group_size": 32, "symmetric": True}),
}
ROUTINGS = {
    "even": lambda m, size, top: torch.rand(m, size).topk(top).indices,
    "the last experts alone": lambda m, size, top: torch.arange(size - top, size).expand(m, top),
    "one expert, as often as it can be": lambda m, size, top: torch.full((m, top), size // 2),
    "every second expert": lambda m, size, top: torch.randint(size, (m, top)) // 2 * 2,
    "some out of range": lambda m, size, top: torch.randint(-2, size + 2, (m, top)),
    "none": lambda m, size, top: torch.full((m, top), -1),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    torch.manual_seed(0)
    return request.param


def layer(form, size, width, inner, device):
    scheme, options = FORMS[form]

    def weight(n, k):
        rows = torch.randn(n, k, device=device) * torch.rand(n, 1, device=device).add(0.5) / math.sqrt(k)
        return quantize_weight(rows.bfloat16(), scheme, **options)

    return [(weight(inner, width), weight(inner, width), weight(width, inner)) for _ in range(size)]


def joined(parts):
    first = parts[0]
    values = torch.cat([part.values.view(torch.int8) for part in parts]).view(first.values.dtype)
    scales = torch.cat([part.scales.expand(len(part.values), -1) for part in parts])
    zeros = None if first.zeros is None else torch.cat([part.zeros for part in parts])
    return QuantizedWeight(first.scheme, values, scales, zeros, first.group_size)


def packed(weights, batch=3):
    batches = (weights[first : first + batch] for first in range(0, len(weights), batch))
    return pack_experts((joined([w for e in some for w in e[:2]]), joined([e[2] for e in some])) for some in batches)


def one_by_one(x, weights, ids, shares):
    total = torch.zeros(x.shape, device=x.device)
    for expert, (gate, up, down) in enumerate(weights):
        if (ids == expert).any():
            gates, values = (reference.linear(x, part, Activations()) for part in (gate, up))
            hidden = torch.nn.functional.silu(gates.float()) * values
            result = reference.linear(hidden.to(x.dtype) if down.scheme == "w4a16" else hidden, down, Activations())
            total += result.float() * (shares * (ids == expert)).sum(1, keepdim=True)
    return total


def assert_rows_agree(found, expected):
    """A last bit in a row's peak moves its FP8 scale, and every value then rounds anew. That is so for few rows."""
    assert found.shape == expected.shape
    errors, sizes = (found.float() - expected).norm(dim=1), expected.norm(dim=1)
    assert errors.norm() <= (0.02 if sizes.count_nonzero() > 20 else 0.06) * sizes.norm()
    assert (errors <= 0.06 * (sizes + sizes.mean())).all()


@pytest.mark.parametrize("form", FORMS)
def test_any_shape_and_routing(device, form):
    scale = 10 if device == "cuda" else 1

    @settings(max_examples=3 * scale, suppress_health_check=list(HealthCheck))
    @given(
        m=st.integers(1, 9) | st.integers(1, 70 * scale),
        size=st.integers(1, 4 * scale),
        top=st.sampled_from([1, 2, 6]),
        widths=st.tuples(st.integers(8, 40 * scale), st.integers(8, 40 * scale)),
        routing=st.sampled_from(list(ROUTINGS)),
    )
    def holds(m, size, top, widths, routing):
        torch.manual_seed(0)
        weights, ids = layer(form, size, *widths, device), ROUTINGS[routing](m, size, min(top, size)).to(device)
        x, shares = torch.randn(m, widths[0], device=device).bfloat16(), torch.rand(ids.shape, device=device)
        assert_rows_agree(mix(x, packed(weights), ids, shares), one_by_one(x, weights, ids, shares))

    holds()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routing_in_fp16(device, routing):
    weights, ids = layer("fp8_block", 5, 200, 136, device), ROUTINGS[routing](37, 5, 2).to(device)
    x, shares = torch.randn(37, 200, device=device).half(), torch.rand(37, 2, device=device)
    assert_rows_agree(mix(x, packed(weights), ids, shares), one_by_one(x, weights, ids, shares))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("form", ["fp8", "fp8_block", "w4a16"])
@pytest.mark.parametrize("pairs", [9, 450, 4500])
@pytest.mark.parametrize("top", [2, 3])
def test_each_variant_is_right_and_repeats_itself(device, form, pairs, top):
    from wattline.kernels import grouped, hopper
    from wattline.kernels.search import candidates

    m = pairs // top
    weights, ids = layer(form, 16, 1088, 1100, device), (torch.rand(m, top) ** 2 * 16).int().to(device)
    x, shares = torch.randn(m, 1088, device=device).bfloat16(), torch.rand(m, top, device=device)
    experts, expected = packed(weights), one_by_one(x, weights, ids, shares)
    for variant in candidates(grouped.problems_of(m, top, experts, True)[0], hopper.card(0)[1])[::2]:
        first, *again = (grouped.mix(x, experts, ids, shares, True, (variant, variant)) for _ in range(10))
        assert_rows_agree(first, expected)
        assert all(torch.equal(first, other) for other in again), variant


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("top", [2, 4])
def test_a_graph_of_layers_follows_new_routings(device, m, top):
    experts, ids = packed(layer("fp8_block", 64, 1024, 384, device)), torch.zeros(6, m, top, device=device).int()
    x, shares = torch.randn(m, 1024, device=device).bfloat16(), torch.ones(m, top, device=device)

    def layers(between=lambda: None):
        out = x
        for each in ids:  # nothing but our kernels, so that each starts early and their buffers are reused
            out = mix(out, experts, each, shares, ordered=True)
            between()
        return out

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = layers()
    for _ in range(20):
        ids.random_(64)
        graph.replay()
        assert found.any()
        assert torch.equal(found, layers(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("m", [1, 40, 900])
def test_the_order_of_the_sum_only_moves_last_bits(device, m):
    experts, ids = packed(layer("fp8_block", 32, 1024, 384, device)), ROUTINGS["even"](m, 32, 8).to(device)
    x, shares = torch.randn(m, 1024, device=device).bfloat16(), torch.rand(m, 8, device=device).softmax(1)
    fused = mix(x, experts, ids, shares).float()
    ordered, again = (mix(x, experts, ids, shares, ordered=True) for _ in range(2))
    assert torch.equal(ordered, again)
    assert 0 < (fused - ordered).norm() < 2**-7 * fused.norm()


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9).filter(any), st.sampled_from([8, 32, 96]))
def test_the_table_has_room_for_any_loads(loads, tokens):
    problem = GemmProblem("fp8", sum(loads), 64, 64, experts=len(loads))
    assert sum(math.ceil(load / tokens) for load in loads) <= problem.most_tiles(tokens)


def test_experts_that_differ_are_refused():
    small, large, other = (layer(*kind, "cpu") for kind in [("fp8", 1, 8, 8), ("fp8", 1, 16, 8), ("w4a16", 1, 8, 8)])
    for weights, cause in (small + large, "one shape"), (small + other, "one scheme"), ([], "1 to 1024 experts"):
        with pytest.raises(UserError, match=cause):
            packed(weights, 1)
