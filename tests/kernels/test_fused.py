"""The GEMMs with a norm or SwiGLU before them, against the two run apart."""

import pytest
import torch

import wattline.kernels.fused  # noqa: F401
from wattline.kernels import Activations, reference
from wattline.kernels.packing import pack
from wattline.kernels.records import Norm
from wattline.kernels.rounding import quantize_weight

FORMS = {
    "fp8": ("fp8", {}, Activations()),
    "fp8 with a scale a tensor": ("fp8", {}, Activations(per="tensor")),
    "fp8_block": ("fp8", {"per": "block"}, Activations()),
    "w8a8 with zero points": ("w8a8", {}, Activations(False)),
    "w4a16": ("w4a16", {}, Activations()),
}
ON_GPU = [(1, 4096), (19, 1000), (300, 25600), (5, 333)]
pytestmark = [
    pytest.mark.parametrize("form", FORMS),
    pytest.mark.parametrize(
        ("device", "m", "k"),
        [("cpu", 3, 200), *(pytest.param("cuda", *each, marks=pytest.mark.gpu) for each in ON_GPU)],
    ),
]


def layer(form, k, device):
    """The reference, and the operators' last arguments. The fused kernel quantizes straight from float32."""
    torch.manual_seed(0)
    scheme, options, spec = FORMS[form]
    weight = quantize_weight(torch.randn(200, k, device=device).bfloat16() / k**0.5, scheme, **options)
    bias = torch.randn(200, device=device).bfloat16() / 10
    arguments = bias, *pack(weight), spec.symmetric, spec.per == "tensor", spec.scale, spec.zero
    unrounded = device == "cuda" and k % 8 == 0 and spec.per == "token" and scheme != "w4a16"
    return lambda x: reference.linear(x if unrounded else x.bfloat16(), weight, spec, bias), arguments


def assert_rows_agree(found, expected):
    assert ((found - expected).float().norm(dim=1) < 0.01 * expected.float().norm(dim=1)).all()


@pytest.mark.parametrize("adds", [False, True])
def test_after_a_norm(form, device, m, k, adds):
    linear, arguments = layer(form, k, device)
    x, residual = (torch.randn(2, m, k, device=device) * torch.logspace(-2, 1, m, device=device)[:, None]).bfloat16()
    norm = Norm(torch.rand(k, device=device).bfloat16() + 0.5, 1e-4, residual if adds else None)
    found, summed = torch.ops.wattline.norm_matmul(x, norm.residual, norm.weight, norm.epsilon, *arguments)
    whole = x.float() + residual * adds
    assert_rows_agree(found, linear(whole / (whole.square().mean(1, keepdim=True) + 1e-4).sqrt() * norm.weight))
    assert torch.equal(summed, x + residual if adds else x.new_empty(0))


def test_after_swiglu(form, device, m, k):
    linear, arguments = layer(form, k, device)
    x = torch.randn(m, 2 * k, device=device).bfloat16() * 3
    x[0, :2] = torch.tensor([-200, 20])
    found = torch.ops.wattline.swiglu_matmul(x, *arguments)
    assert_rows_agree(found, linear(torch.nn.functional.silu(x[:, :k].float()) * x[:, k:]))
