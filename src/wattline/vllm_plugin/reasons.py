"""Why a layer keeps vLLM's kernel, and the log's line for each kind of layer."""

import functools
import re

from vllm import envs
from vllm.platforms import current_platform

from wattline.kernels.dispatch import HOPPER
from wattline.vllm_plugin import log

FIXED_SCALE = "its inputs have a fixed scale, which vLLM applies inside the norm"


def unsupported_server() -> str | None:
    if tuple(current_platform.get_device_capability() or ()) != HOPPER:
        return "Wattline's fast kernels need an H100 or H200"
    return "Wattline's sums depend on the batch size" if envs.VLLM_BATCH_INVARIANT else None


def kind_of(name: str) -> str:
    """The same for all of a model's blocks."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name or "a layer")


@functools.cache
def say(message: str) -> None:
    log.info("%s", message)
