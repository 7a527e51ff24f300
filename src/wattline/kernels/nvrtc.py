"""Compiles the CUDA sources at run time, and keeps the results on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from wattline.core.errors import UserError
from wattline.core.outputs import write_atomic

_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17"]


def cache_folder() -> Path:
    """Where compiled kernels and the user's own tuning live."""
    if own := os.environ.get("WATTLINE_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wattline"


def half_config(bf16: bool) -> dict[str, object]:
    """What cuda/ptx.cuh asks of every kernel."""
    return {"BF16": bf16, "HALF": '"bf16"' if bf16 else '"f16"'}


def cubin(source: str, config: Mapping[str, object]) -> bytes:
    """Machine code of `cuda/SOURCE`, which finds `config` as the macros of `config.h`."""
    from cuda.bindings import nvrtc

    macros = "".join(f"#define {name} {int(v) if isinstance(v, bool) else v}\n" for name, v in config.items())
    files = {**_sources(), "config.h": macros.encode()}
    key = hashlib.sha256(repr((source, files, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{key}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    code = _compile(nvrtc, source, files)
    with contextlib.suppress(UserError):  # a read-only home only costs the next process a compile
        write_atomic(path, code, update=True)
    return code


@functools.cache
def _sources() -> dict[str, bytes]:
    folder = resources.files("wattline.kernels") / "cuda"
    return dict(sorted((file.name, file.read_bytes()) for file in folder.iterdir() if file.is_file()))


def _compile(nvrtc: Any, source: str, files: dict[str, bytes]) -> bytes:
    names = [name.encode() for name in files]
    _, program = nvrtc.nvrtcCreateProgram(files[source], b"main.cu", len(files), list(files.values()), names)
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)
        if failed:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {source}:\n{log.decode(errors='replace').rstrip(chr(0))}")
        code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
