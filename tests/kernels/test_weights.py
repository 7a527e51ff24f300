import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wattline.core.errors import UserError
from wattline.kernels import Activations, QuantizedWeight, reference
from wattline.kernels.packing import pack, unpack
from wattline.kernels.records import spread
from wattline.kernels.rounding import quantize_activations, quantize_weight
from wattline.kernels.schemes import SCHEMES


@st.composite
def weights(draw, schemes=SCHEMES):
    torch.manual_seed(draw(st.integers(0, 9)))
    scheme, n, k = draw(st.sampled_from(schemes)), draw(st.integers(1, 140)), draw(st.integers(1, 400))
    original = (torch.randn(k, n).T + draw(st.sampled_from([0, 3]))) * draw(st.sampled_from([0, 1e-8, 0.02, 1e4]))
    options = {
        "symmetric": scheme == "fp8" or draw(st.booleans()),
        "per": draw(st.sampled_from(["channel", "tensor"])),
        "group_size": draw(st.sampled_from([32, 64, 96, 128, 256])),
    }
    return original, quantize_weight(original, scheme, **options)


@given(weights())
def test_rounding_errs_by_half_a_step(drawn):
    original, weight = drawn
    step = spread(weight.scales, weight.group_size, original.shape[1])
    # A w4a16 scale that was rounded down to 16 bits clips the ends of its range a little.
    allowed = (
        original.abs() / 16 + step / 512 if weight.scheme == "fp8" else step * (0.57 if weight.group_size else 0.501)
    )
    assert ((weight.dequantize() - original).abs() <= allowed).all()


@given(weights())
def test_packing_loses_nothing(drawn):
    weight = drawn[1]
    back = unpack(pack(weight))
    assert torch.equal(back.values.view(torch.uint8), weight.values.view(torch.uint8))
    assert torch.equal(back.dequantize(), weight.dequantize())
    assert (back.zeros is None, back.group_size) == (weight.zeros is None, weight.group_size)


@given(weights(["w8a8"]), st.booleans(), st.sampled_from(["token", "tensor"]))
def test_the_reference_scales_an_int64_gemm(drawn, symmetric, per):
    weight, spec = drawn[1], Activations(symmetric, per)
    x = torch.randn(5, weight.values.shape[1]) + 1
    values, scales, zeros = quantize_activations(x, "w8a8", spec)
    left = values.long() - (0 if zeros is None else zeros)
    right = weight.values.long() - (0 if weight.zeros is None else weight.zeros)
    assert ((left * scales - x).abs() <= 0.501 * scales).all()
    assert torch.equal(reference.linear(x, weight, spec), (left @ right.T).float() * scales * weight.scales.T)


def test_four_bits_and_a_word_a_group_are_stored():
    packed = pack(quantize_weight(torch.randn(128, 256), "w4a16"))
    assert packed.blocks.nbytes + packed.channels.nbytes == 128 * 256 // 2 + 128 * 2 * 4


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("w8a8", torch.ones(2, 64), torch.ones(2, 1)), "matrix of torch.int8"),
        (("w8a8", torch.ones(2, 64).char(), torch.ones(2)), r"shape \[2, 1\]"),
        (("w8a8", torch.ones(2, 64).char(), torch.ones(2, 2), None, 32), "only w4a16 and block FP8 have groups"),
        (("w8a8", torch.ones(2, 64).char(), torch.ones(2, 1), torch.ones(2, 1)), "zero points must be int8"),
        (("w8a8", torch.ones(2, 64).char(), torch.ones(2, 1) / 0), "NaN or infinity"),
        (("w4a16", torch.full((2, 64), 12).char(), torch.ones(2, 2), None, 32), "subtract 8"),
    ],
)
def test_malformed_weights_are_refused(parts, message):
    with pytest.raises(UserError, match=message):
        pack(QuantizedWeight(*parts))


def test_block_fp8_whose_scales_differ_within_a_block_is_refused():
    weight = quantize_weight(torch.randn(128, 128), "fp8", per="block")
    with pytest.raises(UserError, match="each 64 channels share their scales"):
        pack(QuantizedWeight("fp8", weight.values, weight.scales * torch.arange(1, 129)[:, None], None, 128))
