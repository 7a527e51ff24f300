"""Where Wattline's plug-in replaces vLLM's kernels."""

from collections.abc import Mapping

from wattline.core.errors import UserError
from wattline.core.plugin import PLUGIN_RELEASES
from wattline.physics.card import Card
from wattline.serving.configuration import Configuration
from wattline.serving.cost.kernels import KernelFit
from wattline.serving.engines import release
from wattline.workload.model import Model
from wattline.workload.ops import Kernel


def why_no_plugin(model: Model, card: Card, config: Configuration) -> str | None:
    """What it would need, unless it takes some of this replica's layers."""
    version = release(config.engine_version)  # none is the newest
    known = config.engine == "vllm" and (not version or f"{version[0]}.{version[1]}" in PLUGIN_RELEASES)
    static = {"fp8": model.fp8_static, "w8a8": model.int8_static}.get(config.weights)
    formats = [each for _, each in model.stored_matrices(config.weights) if each.scheme == config.weights]
    needs = {
        f"vLLM {PLUGIN_RELEASES[0]} to {PLUGIN_RELEASES[-1]}": known,
        "an H100 or H200": card.architecture == "hopper",
        "fp8, w8a8 or w4a16 weights": config.weights in ("fp8", "w8a8", "w4a16"),
        "a checkpoint that scales its activations as they come": not static,
        "8-bit activations beside 8-bit weights": not all(each.weight_only for each in formats),
    }
    return next((need for need, met in needs.items() if not met), None)


def plugin_refusal(need: str | None) -> UserError:
    return UserError(f"Wattline's plug-in needs {need}; ask for that, or drop --plugin")


def taken_kernels(ours: Mapping[Kernel, KernelFit], model: Model, config: Configuration) -> dict[Kernel, KernelFit]:
    """Those of its kernels that run in this replica."""
    rounded_on_load = model.weights == "bf16" and config.weights == "fp8"
    takes_experts = model.gated and config.ep == config.dp == 1 and config.weights != "w8a8" and not rounded_on_load
    return {kernel: fit for kernel, fit in ours.items() if takes_experts or not kernel.startswith("experts")}
