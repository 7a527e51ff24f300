"""Which GPUs, weights and models an engine's releases start with.

vLLM's and SGLang's limits are those of their source and their wheels' kernels, and TensorRT-LLM's those of its manual.
"""

from msgspec.structs import replace

from wattline.core.errors import UserError
from wattline.physics.card import Architecture, Card
from wattline.serving.configuration import Configuration, Engine
from wattline.serving.engines import CHECKED_VERSIONS, POLICIES, is_amd, is_before, release
from wattline.workload.model import Model, Weights

_LAST_VLLM_ON_VOLTA = "0.19"
_AMPERE_SINCE = {"sglang": CHECKED_VERSIONS["sglang"][0], "trtllm": "0.15"}  # earlier releases may take older GPUs
_NO_KERNELS: dict[tuple[Engine, Weights], tuple[Architecture, ...]] = {
    ("vllm", "fp8"): ("volta",),
    ("vllm", "w8a8"): ("volta", "blackwell", "blackwell-rtx"),  # on Blackwell it takes CUTLASS's, which then fails
    ("vllm", "mxfp4"): ("volta", "turing"),
    ("vllm", "nvfp4"): ("volta", "cdna3", "cdna4"),  # on AMD it only emulates them
    ("trtllm", "fp8"): ("ampere",),
    ("trtllm", "nvfp4"): ("ampere", "ada", "hopper"),
    ("wattline", "fp8"): ("ampere",),
}


def last_release(engine: Engine, model: Model, card: Card) -> str | None:
    """As in "0.19", if later ones have dropped the model's architecture or the GPU's."""
    lasts = model.last_vllm, _LAST_VLLM_ON_VOLTA * (card.architecture == "volta")
    return min(filter(None, lasts), key=lambda last: release(last) or (), default=None) if engine == "vllm" else None


def default_version(engine: Engine, model: Model, card: Card) -> str:
    """The newest checked release that serves the model on the card."""
    if last := last_release(engine, model, card):
        return f"{last}.0"
    return CHECKED_VERSIONS[engine][1] if engine in CHECKED_VERSIONS else "unknown"


def with_version(model: Model, card: Card, config: Configuration) -> Configuration:
    return replace(config, engine_version=config.engine_version or default_version(config.engine, model, card))


def needed_gpu(card: Card, config: Configuration) -> str | None:
    """What the engine needs, if this card is not that."""
    if config.engine == "trtllm" and is_amd(card):
        return "an NVIDIA GPU"
    lenient = config.engine == "vllm" or is_before(config.engine_version, _AMPERE_SINCE.get(config.engine, ""))
    return "a GPU from Ampere on" if card.architecture in ("volta", "turing") and not lenient else None


def starts_on(card: Card, config: Configuration) -> bool:
    without = _NO_KERNELS.get((config.engine, config.weights), ())
    return not needed_gpu(card, config) and card.architecture not in without


def check_gpu(name: str, card: Card, config: Configuration) -> None:
    title = POLICIES[config.engine].title
    if need := needed_gpu(card, config):
        raise UserError(f"{title} needs {need}, which {name} is not; use --engine vllm")
    if not starts_on(card, config):
        raise UserError(f"{title} has no kernels for {config.weights} weights on {name}; use other --weights")
