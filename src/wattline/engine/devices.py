"""Where a model runs."""

import contextlib
import os
from collections.abc import Iterator

import torch

from wattline.core.errors import UserError


def choose_device(name: str) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name != "auto" and name not in usable:
        raise UserError(f"PyTorch sees no device {name!r} here; --device can be auto, {', '.join(usable)}")
    return name if name != "auto" else "cuda" if gpus else "cpu"


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def memory_explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU ran out of memory; {remedy}") from None
