import copy
import io
import math

import pytest
import torch
from torch import nn

from wattline.core.errors import UserError
from wattline.kernels import Activations, QuantLinear, quantize
from wattline.kernels.dispatch import check_card
from wattline.kernels.rounding import static_activations
from wattline.kernels.schemes import SCHEMES

ERRORS = {"w8a8": 0.015, "fp8": 0.05, "w4a16": 0.09}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def error(found, expected):
    return float(((found - expected).float().norm() / expected.float().norm()).detach())


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width, bias=False))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_stands_in_for_linear(scheme, dtype, device):
    linear = nn.Linear(200, 75, dtype=dtype, device=device)
    layer = QuantLinear.from_linear(linear, scheme)
    for shape in [(200,), (3, 200), (2, 5, 200)]:
        x = torch.randn(shape, dtype=dtype, device=device)
        assert (layer(x).shape, layer(x).dtype) == (linear(x).shape, dtype)
        assert 0 < error(layer(x), linear(x)) < ERRORS[scheme]
    assert layer(x[:0]).shape == (0, 5, 75)
    assert (layer.in_features, layer.out_features, layer.weight.dtype) == (200, 75, dtype)
    assert error(layer.weight, linear.weight) < ERRORS[scheme]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_copies_and_pickles_leave_the_weights_alone(scheme):
    layer, saved = QuantLinear.from_linear(nn.Linear(64, 8), scheme), io.BytesIO()
    torch.save(layer, saved)
    for other in (copy.deepcopy(layer).bfloat16(), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert torch.equal(other.quantized_weight().dequantize(), layer.weight)


def test_a_state_dict_carries_static_scales_and_zero_points():
    static = static_activations(-1, 3, symmetric=False)
    source, target = quantize(mlp(), symmetric=False, activations=static), quantize(mlp())
    target.load_state_dict(source.state_dict())
    x = torch.randn(4, 256)
    assert torch.equal(target(x), source(x))


def test_autocast_does_not_round_the_sums():
    layer, x = QuantLinear.from_linear(nn.Linear(64, 8), "fp8"), torch.randn(2, 64)
    with torch.autocast("cpu"):
        found = layer(x)
    assert torch.equal(found, layer(x))


def test_quantize_skips_the_head_and_keeps_shared_layers_shared():
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict(
        {"a": shared, "b": nn.Sequential(shared), "gate": nn.Linear(32, 2), "lm_head": nn.Linear(32, 9)}
    )
    assert quantize(model, "w4a16", skip=["lm_head", "ga*"], group_size=32) is model
    assert model.a is model.b[0]
    assert (model.a.scheme, model.a.group_size) == ("w4a16", 32)
    assert type(model.lm_head) is type(model.gate) is nn.Linear


def test_skip_takes_whole_blocks_and_warns_of_a_name_that_matches_nothing():
    model = nn.ModuleDict({"layers": nn.Sequential(*(mlp(4) for _ in range(11)))})
    with pytest.warns(UserWarning, match="'heda' in `skip` matches no"):
        quantize(model, skip=iter(["layers.1", "heda"]))
    assert [number for number, block in enumerate(model.layers) if type(block[0]) is nn.Linear] == [1]


def test_hooks_are_not_dropped_in_silence():
    model = mlp(4)
    model[2].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hooks on layers such as 2"):
        quantize(model)


def test_a_state_dict_of_another_size_is_refused_and_one_without_sizes_is_read():
    state = quantize(mlp(30)).state_dict()
    with pytest.raises(UserError, match=r"weights \[60, 30\], not \[60, 20\]"):
        quantize(nn.Sequential(nn.Linear(20, 60))).load_state_dict(state, strict=False)
    quantize(mlp(30)).load_state_dict({key: part[:7] if "extra" in key else part for key, part in state.items()})


def test_pytorchs_own_transformer_runs_the_quantized_layers():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        before = model(x)
        found = quantize(model)(x)
        assert 0 < error(found, before) < 0.01
        model.linear1.activations = Activations(scale=1e-6)  # a fused path would not notice this
        assert error(model(x), found) > 0.05


def test_gpt2s_transposed_layers():
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 32)
    x = torch.randn(3, 32)
    assert error(QuantLinear.from_linear(conv)(x), conv(x)) < ERRORS["w8a8"]


def test_a_refusal_leaves_the_model_whole():
    model = mlp()
    model[0].weight.data[0, 0] = math.nan
    with pytest.raises(UserError, match="0 is not loaded, or holds NaN"):
        quantize(model)
    assert type(model[2]) is nn.Linear


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(mlp(), "w3"), "choose one of w8a8, fp8, w4a16"),
        (lambda: quantize(nn.Linear(4, 4)), "QuantLinear.from_linear"),
        (lambda: quantize(nn.Sequential(nn.LazyLinear(4))), "0 is not loaded"),
        (lambda: QuantLinear.from_linear(nn.ReLU()), "not a linear layer"),
        (lambda: quantize(mlp(), "w4a16", group_size=48), "multiple of 32"),
        (lambda: quantize(mlp(), "fp8", symmetric=False), "fp8 is symmetric"),
        (lambda: quantize(mlp(), "fp8", activations=Activations(symmetric=False)), "fp8 is symmetric"),
        (lambda: quantize(mlp(), "w4a16", activations=Activations()), "leaves activations"),
        (lambda: quantize(mlp())(torch.ones(2, 255)), r"takes floats \[..., 256\]"),
        (lambda: quantize(mlp())(torch.ones(2, 256, device="meta")), "move one"),
        (lambda: Activations(scale=math.nan), "positive and finite"),
        (lambda: Activations(scale=1.0, zero=3), "symmetric=False"),
        (lambda: check_card("A100", (8, 0), "fp8"), "A100 has no FP8 tensor cores"),
        (lambda: check_card("V100", (7, 0), "w8a8"), "older than Ampere"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_an_untuned_card_is_told_so():
    with pytest.warns(UserWarning, match="L40S gets Wattline's portable fp8 kernel"):
        check_card("L40S", (8, 9), "fp8")


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_compiles_as_one_graph(scheme, device):
    options = {"activations": static_activations(-3, 4, symmetric=False)} if scheme == "w8a8" else {}
    model = quantize(nn.Sequential(nn.Linear(256, 250), nn.ReLU(), nn.Linear(250, 64)), scheme, **options)
    model.to(device, torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for m in (3, 5, 70):
        x = torch.randn(2, m, 256, device=device).bfloat16()
        assert torch.equal(compiled(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("m", [1, 200])
def test_a_graph_of_chained_layers_follows_its_input(scheme, m):
    """Each kernel starts before the last one ends, so a missing wait would show here."""
    model = quantize(nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(8))).half(), scheme)
    x, graph = torch.randn(m, 2048, device="cuda").half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no call before it: the kernels load during the capture
        found = model(x)
    for _ in range(20):
        expected = x.normal_()
        graph.replay()
        for layer in model:
            torch.cuda.synchronize()
            expected = layer(expected)
        assert torch.equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_gpu_matches_the_cpu_path_on_inputs_with_outliers(scheme):
    layer, x = QuantLinear.from_linear(nn.Linear(1536, 576).bfloat16(), scheme), torch.randn(64, 1536).bfloat16()
    x[:, ::300] *= 80
    unrounded = scheme == "w4a16" and torch.cuda.get_device_capability() == (9, 0)  # the weights, for so few tokens
    expected = layer(x.float() if unrounded else x).bfloat16()
    assert error(layer.cuda()(x.cuda()).cpu(), expected) <= {"w8a8": 0, "fp8": 5e-3, "w4a16": 5e-4}[scheme]
