"""What Wattline's plug-in takes off the time of vLLM's GEMMs."""

import functools
from pathlib import Path

import msgspec
import numpy as np

from wattline.core.errors import UserError
from wattline.core.plugin import PLUGIN_RELEASES
from wattline.physics.card import Card
from wattline.physics.demand import Demand
from wattline.serving.configuration import Configuration
from wattline.serving.engines import release
from wattline.workload.model import Model
from wattline.workload.ops import Kernel, Size

GAINS_FILE = Path(__file__).with_name("plugin.json")  # from benchmarks/kernels/against_vllm.py


def why_no_plugin(model: Model, card: Card, config: Configuration) -> str | None:
    """What it would need, unless it takes some of this replica's layers."""
    version = release(config.engine_version)  # none is the newest
    known = config.engine == "vllm" and (not version or f"{version[0]}.{version[1]}" in PLUGIN_RELEASES)
    needs = {
        f"vLLM {PLUGIN_RELEASES[0]} to {PLUGIN_RELEASES[-1]}": known,
        "an H100 or H200": card.architecture == "hopper",
        "fp8, w8a8 or w4a16 weights": config.weights in ("fp8", "w8a8", "w4a16"),
        "a checkpoint that scales its activations as they come": not (config.weights == "fp8" and model.fp8_static),
    }
    return next((need for need, met in needs.items() if not met), None)


def plugin_refusal(need: str | None) -> UserError:
    return UserError(f"Wattline's plug-in needs {need}; ask for that, or drop --plugin")


def with_plugin(
    demand: Demand, kernel: Kernel, tokens: Size, model: Model, card: Card, config: Configuration
) -> Demand:
    """The joules stay, so at the power limit little is gained. That is as on an H200, and too little on an H100."""
    measured = _gains(card.l2_bytes)
    rounded_on_load = model.weights == "bf16" and config.weights == "fp8"
    takes_experts = model.gated and config.ep == config.dp == 1 and not rounded_on_load
    if kernel not in measured or (kernel.startswith("experts") and not takes_experts):
        return demand
    counts, gains = zip(*sorted(measured[kernel].items()), strict=True)
    gain = np.interp(np.log(np.maximum(tokens, 1)), np.log(counts), gains)
    times = ("fixed_s", "memory_s", "fabric_clocks", "sm_clocks", "burst_s")
    return demand._replace(**{name: getattr(demand, name) / gain for name in times})


@functools.cache
def _gains(l2_bytes: float) -> dict[Kernel, dict[int, float]]:
    """By the tokens of a step, on the measured card whose MiB of L2 are nearest: an H100's 50, or an H200's 60."""
    cards = msgspec.json.decode(GAINS_FILE.read_bytes(), type=dict[int, dict[Kernel, dict[int, float]]])
    return cards[min(cards, key=lambda mib: abs(mib * 2**20 - l2_bytes))]
