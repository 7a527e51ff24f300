"""Every kernel against the reference: CUDA and Triton on a GPU, and Triton in its interpreter without one."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from closeness import assert_close
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wattline.kernels import Activations, QuantizedWeight, reference
from wattline.kernels.packing import pack
from wattline.kernels.rounding import quantize_weight, static_activations
from wattline.kernels.schemes import SCHEMES
from wattline.kernels.variants import GemmProblem, Variant

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable")]
DYNAMIC = Activations()


class Backend(NamedTuple):
    name: str
    matmul: Callable
    device: str
    dtypes: list
    examples: int

    def check(self, x, weight, activations=DYNAMIC, bias=None, **how):
        found = self.matmul(x, pack(weight), activations, bias, **how)
        expected = reference.linear(x, weight, activations, bias)
        if weight.scheme == "w4a16" and self.name == "hopper":  # tiles of few tokens do not round the weights
            exact = reference.linear(x.float(), weight, activations, bias).to(x.dtype)
            expected = min(expected, exact, key=lambda each: (found - each).float().norm())
        assert (found.shape, found.dtype, found.is_contiguous()) == (expected.shape, x.dtype, True)
        if weight.scheme == "w8a8":
            assert torch.equal(found, expected)
        else:  # float sums depend on their order, and fp8's have fewer bits on Hopper
            margin = (4e-3 if weight.scheme == "fp8" else 1e-4) * float(expected.abs().max())
            assert_close(found, expected, rtol=2 * torch.finfo(x.dtype).eps, atol=margin + 1e-6)
        return found

    def tokens(self, m, k, scheme, dtype=torch.float16):
        if self.name == "interpreter" and scheme == "fp8":  # it rounds to fp8 wrongly, so nothing may need rounding
            x = torch.randn(m, k).to(torch.float8_e4m3fn).to(dtype) / 64
            x[:, 0] = 448 / 64
            return x
        return torch.randn(m, k, device=self.device).to(dtype)

    def weight(self, n, k, scheme, **options):
        if scheme == "fp8_block":
            return self.weight(n, k, "fp8", per="block")
        return quantize_weight((torch.randn(n, k, device=self.device) / math.sqrt(k)).half(), scheme, **options)


@pytest.fixture(params=["interpreter"] if INTERPRETED else ON_GPU)
def backend(request):
    torch.manual_seed(0)
    if request.param == "hopper":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs an H100 or H200")
        from wattline.kernels import hopper

        return Backend("hopper", hopper.matmul, "cuda", [torch.float16, torch.bfloat16], 30)
    from wattline.kernels import portable

    if INTERPRETED:
        return Backend("interpreter", portable.matmul, "cpu", [torch.float16], 6)
    return Backend("portable", portable.matmul, "cuda", [torch.bfloat16, torch.float16], 5)


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "wider rows": lambda x: torch.cat([x, torch.full_like(x, math.nan)], dim=1)[:, : x.shape[1]],
    "every second": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "misaligned": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape),
    "one row repeated": lambda x: x[:1].expand(x.shape),
}


def sizes(most):
    return st.integers(1, most) | st.integers(1, most // 8).map(lambda size: 8 * size)


def options_for(scheme, interpreted):
    """Those of the weight, and the activations."""
    per = st.sampled_from(["channel", "tensor"])
    if scheme == "w4a16":
        weight = {"symmetric": st.booleans(), "group_size": st.sampled_from([32, 64, 96, 128, 256])}
        return st.tuples(st.fixed_dictionaries(weight), st.just(DYNAMIC))
    symmetric = st.booleans() if scheme == "w8a8" else st.just(True)
    dynamic = st.builds(Activations, symmetric, st.sampled_from(["token", "tensor"]))
    high = 7.0 if interpreted and scheme == "fp8" else 2.5  # 2.5 saturates some
    static = st.builds(static_activations, st.just(-1.0), st.just(high), st.just(scheme), symmetric)
    return st.tuples(st.fixed_dictionaries({"symmetric": symmetric, "per": per}), dynamic | static)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (5, 130, 300), (70, 200, 256), (301, 77, 1001)][: 3 if INTERPRETED else 4]
)
def test_block_fp8_of_any_shape(backend, m, n, k):
    x = backend.tokens(m, k, "fp8")
    x[:, ::128] = 448 / 64
    x = x * 2 ** (torch.arange(k, device=x.device) // 128)
    weight = torch.randn(n, k, device=x.device) * torch.logspace(-2, 0, n, device=x.device)[:, None]
    backend.check(x, quantize_weight(weight, "fp8", per="block"), bias=torch.randn(n, device=x.device).half())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_shape_stride_and_option(backend, scheme):
    most = 100 if INTERPRETED else 1500

    @settings(max_examples=backend.examples, suppress_health_check=list(HealthCheck))
    @given(
        size=st.tuples(sizes(40) | sizes(most), sizes(most), sizes(3 * most)),
        options=options_for(scheme, INTERPRETED),
        layout=st.sampled_from(list(LAYOUTS)),
        dtype=st.sampled_from(backend.dtypes),
        biased=st.booleans(),
    )
    def holds(size, options, layout, dtype, biased):
        torch.manual_seed(0)
        (m, n, k), (of_weight, activations) = size, options
        x = LAYOUTS[layout](backend.tokens(m, k, scheme, dtype))
        bias = torch.randn(n, device=x.device, dtype=dtype) if biased else None
        backend.check(x, backend.weight(n, k, scheme, **of_weight), activations, bias)

    holds()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("m", "k"), [(1, 576), (16, 10944)])
def test_few_tokens_and_awkward_k(backend, scheme, m, k):
    # At K = 10944 there are 342 groups of 32: more groups than the group size.
    backend.check(backend.tokens(m, k, scheme), backend.weight(40, k, scheme, group_size=32))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_of_zeros_give_zeros(backend, scheme):
    x, weight = backend.tokens(16, 576, scheme), torch.randn(40, 576, device=backend.device).half()
    x[1], weight[2] = 0, 0
    found = backend.check(x, quantize_weight(weight, scheme, group_size=32))
    assert not found[1].any()
    assert not found[:, 2].any()
    assert found.isfinite().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_nan_spoils_its_own_token_only(backend, scheme):
    x, weight = backend.tokens(16, 576, scheme), pack(backend.weight(40, 576, scheme, group_size=32))
    x[1, 7] = math.nan
    finite = backend.matmul(x, weight, DYNAMIC, None).isfinite()
    assert not finite[1].any()
    assert finite[2:].all()


@pytest.mark.parametrize("zero", [0, 3])
def test_integer_sums_are_exact(backend, zero):
    """The sums climb past 2²⁶, where float32 drops bits, and cancel to small integers that fp16 holds exactly."""
    large_x, large_w = torch.randint(100, 120, (16, 8000)), torch.randint(100, 120, (48, 8000))
    x = torch.cat([large_x, torch.randint(-4, 5, (16, 64)), large_x.flip(1)], dim=1)
    w = torch.cat([large_w, torch.randint(-4, 5, (48, 64)), -large_w.flip(1)], dim=1)
    one, zeros = torch.ones(1, 1, device=backend.device), torch.full((1, 1), -zero, device=backend.device).char()
    weight = QuantizedWeight("w8a8", (w - zero).char().to(backend.device), one, zeros if zero else None)
    activations = Activations(not zero, "tensor", 1.0, zero)
    found = backend.matmul(x.half().to(backend.device), pack(weight), activations, None)
    assert torch.equal(found.cpu().long(), x @ w.T)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_results_past_two_to_the_31(backend, scheme):
    m, n = 66_000, 33_000
    x, weight = backend.tokens(m, 128, scheme), backend.weight(n, 128, scheme)
    found = backend.matmul(x, pack(weight), DYNAMIC, None)
    assert m * n > 2**31
    for rows in (slice(0, 70), slice(m - 1000, m)):
        assert_close(found[rows], reference.linear(x[rows], weight, DYNAMIC), rtol=2e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("scheme", [*SCHEMES, "fp8_block"])
@pytest.mark.parametrize(("m", "n"), [(13, 4100), (60, 4100), (250, 4100), (2100, 4100)])
def test_each_variant_is_right_and_repeats_itself(backend, scheme, m, n):
    from wattline.kernels import hopper
    from wattline.kernels.search import candidates

    x, weight = backend.tokens(m, 4200, scheme, torch.bfloat16), backend.weight(n, 4200, scheme)
    packed, bias = pack(weight), torch.randn(n, device="cuda").bfloat16()
    variants = candidates(GemmProblem(scheme, m, n, 4200), hopper.card(0)[1])
    assert variants
    for variant in variants:
        first = backend.check(x, weight, bias=bias, variant=variant)
        again = [hopper.matmul(x, packed, DYNAMIC, bias, variant) for _ in range(20)]
        assert all(torch.equal(first, other) for other in again), variant


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("scheme", [*SCHEMES, "fp8_block"])
def test_a_last_wave_of_any_size_in_any_cluster(backend, scheme):
    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(
        m=st.integers(1, 700),
        n=st.integers(7000, 40_000),
        channels=st.sampled_from([128] if scheme == "fp8_block" else [128, 192, 256]),
        cluster=st.sampled_from([{}, {"share": 2}, {"stack": 2}]),
    )
    def holds(m, n, channels, cluster):
        x, bias = backend.tokens(m, 900, scheme), torch.randn(n, device="cuda").half()
        backend.check(x, backend.weight(n, 900, scheme), bias=bias, variant=Variant(128, channels, slots=1, **cluster))

    holds()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "fp8_block"])
@pytest.mark.parametrize("variant", [Variant(32, 192, resident=2), Variant(128, 128, share=2, slots=1)])
def test_tiles_that_start_at_different_points_of_k(backend, scheme, variant):
    m, n, k = variant.tokens - 3, 18_000, 5100
    assert variant.phases(GemmProblem(scheme, m, n, k)) > 1
    backend.check(backend.tokens(m, k, scheme), backend.weight(n, k, scheme), variant=variant)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("group_size", [32, 128])
def test_scales_of_any_size_and_sign_in_one_row(backend, dtype, group_size):
    """For few tokens the sums are divided by each group's scale in turn."""
    from wattline.kernels import hopper

    size = (200, 4096 // group_size)
    scales = 10 ** (-30 * torch.rand(size, device="cuda") ** 4) * torch.randint(-1, 2, size, device="cuda")
    values, zeros = (torch.randint(-8, 8, each, device="cuda").char() for each in ((200, 4096), size))
    weight, x = QuantizedWeight("w4a16", values, scales, zeros, group_size), backend.tokens(9, 4096, "w4a16", dtype)
    expected = x.double() @ weight.dequantize().double().T
    found = hopper.matmul(x, pack(weight), DYNAMIC, None)
    assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("m", [1, 64])
def test_small_terms_count_beside_an_outlier_in_fp8(backend, m):
    x = torch.ones(64, 16384, device="cuda", dtype=torch.float16) / 64
    x[:, 0] = 448 / 64
    found = backend.matmul(x[:m], pack(quantize_weight(x, "fp8")), DYNAMIC, None)
    assert_close(found.float(), torch.full_like(found, (448**2 + 16383) / 64**2).float(), rtol=2e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 6144, 4096), (13, 97, 1001), (64, 4100, 576), (1100, 4100, 4200)])
def test_weights_that_are_not_quantized(dtype, m, n, k):
    from wattline.kernels.dense import DenseLinear

    x, weight, bias = (torch.randn(size, device="cuda").to(dtype) for size in ((m, k), (n, k), (n,)))
    expected = x.float() @ weight.float().T + bias
    found = DenseLinear(weight, bias).forward(x).float()
    assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-4 * float(expected.abs().max()))
