"""vLLM's own layer of experts and its loaders, with the plug-in on. These run wherever vLLM is installed."""

from unittest import mock

import pytest
import torch
from checkpoint_forms import DEVICE, FORMATS, rounded

from benchmarks.kernels.shards import shard
from wattline.kernels import Activations, reference

pytest.importorskip("vllm")
pytestmark = pytest.mark.usefixtures("server")
EXPERTS, TOP, WIDTH, INNER = 4, 2, 384, 512


def load(name, rank=0, size=1, **options):
    from benchmarks.kernels.vllm_experts import load_experts

    torch.manual_seed(0)
    method, scheme, rounding, _, stored = FORMATS[name]
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    weights = [[rounded(n, scheme, rounding, k) for n, k in shapes] for _ in range(EXPERTS)]
    tensors = [[stored(weight)[1] for weight in expert] for expert in weights]
    with shard(rank, size), torch.device(DEVICE):
        config = stored(weights[0][0])[0]
        return load_experts(method, config, tensors, TOP, WIDTH, INNER, **options), weights


@pytest.mark.parametrize("name", [name for name in FORMATS if "w8a8" not in name])
def test_the_shards_add_up_to_the_layer_and_keep_one_copy(name):
    (first, weights), (second, _) = load(name, 0, 2), load(name, 1, 2)
    x, (shares, ids) = torch.randn(9, WIDTH), torch.rand(9, EXPERTS).float().topk(TOP)
    expected = torch.zeros(9, WIDTH).float()
    for number, (gate, up, down) in enumerate(weights):
        gates, values = (reference.linear(x, part, Activations()) for part in (gate, up))
        result = (torch.nn.functional.silu(gates) * values).float() @ down.dequantize().T
        expected += result * (shares * (ids == number)).sum(1, keepdim=True)
    given = x.to(DEVICE), shares.to(DEVICE), ids.int().to(DEVICE)
    found = first.forward_modular(*given) + second.forward_modular(*given)
    assert (found.cpu() - expected).norm() < (0.04 if weights[0][0].scheme == "fp8" else 0.01) * expected.norm()
    assert type(first.quant_method).__name__ == "WattlineExperts"
    bits = 8 * sum(each.nbytes for each in first.state_dict().values()) / (EXPERTS * 3 * WIDTH * INNER / 2)
    assert bits < (5.2 if weights[0][0].scheme == "w4a16" else 8.3)


@pytest.mark.parametrize(("setting", "ordered"), [("1", False), ("Deterministic", True)])
def test_the_switch_chooses_an_ordered_sum(monkeypatch, setting, ordered):
    monkeypatch.setenv("WATTLINE_KERNELS", setting)
    layer, _ = load("native block FP8")
    with mock.patch("wattline.vllm_plugin.experts.mix") as mix:
        layer.quant_method.apply(layer, "x", "shares", "ids")
    assert mix.call_args.args[2:] == ("ids", "shares", ordered)


def test_packed_experts_refuse_a_reload():
    layer, _ = load("fp8")
    layer.quant_method.process_weights_after_loading(layer)  # with nothing new, as after loading kernel-format weights
    del layer.w13_scales
    with pytest.raises(RuntimeError, match="cannot be loaded again"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize(
    ("options", "why"),
    [({"activation": "gelu"}, "not plain SwiGLU"), ({"apply_router_weight_on_input": True}, "scales the inputs")],
)
def test_what_is_left_to_vllm_goes_to_its_method_and_the_log_says_why(options, why, caplog):
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    from wattline.vllm_plugin import log

    caplog.set_level("INFO", log.name)
    with (
        mock.patch.object(log, "handlers", [caplog.handler]),
        mock.patch.object(Fp8MoEMethod, "process_weights_after_loading") as vllms,
    ):
        layer, _ = load("native block FP8", **options)
    vllms.assert_called_once_with(layer.quant_method, layer)
    assert layer.w13_weight.shape == (EXPERTS, 2 * INNER, WIDTH)
    assert "layers.*.mlp.experts keeps vLLM's Fp8MoEMethod" in caplog.text
    assert why in caplog.text
