"""The CUDA sources compile without a GPU, so a slip in them shows in CI."""

import importlib.util
from unittest import mock

import pytest
import torch

from wattline.kernels.variants import GemmProblem, Variant


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    if not importlib.util.find_spec("nvidia"):
        pytest.skip("needs nvidia-cuda-nvrtc")
    monkeypatch.setenv("WATTLINE_CACHE", str(tmp_path))
    hopper = importlib.import_module("wattline.kernels.hopper")
    hopper.matmul_code.cache_clear()
    return hopper


SMALL_TILE, LARGE_TILE = Variant(16, 128, split=4), Variant(192, 128, share=2, slots=2)
CASES = [
    ("w8a8", 0, LARGE_TILE),
    ("fp8", 4, SMALL_TILE),
    ("fp8_block", 4, LARGE_TILE),
    ("w4a16", 0, SMALL_TILE),
    ("w16a16", 0, SMALL_TILE),
    ("w4a16", 4, Variant(8, 64)),
]


@pytest.mark.parametrize(("scheme", "experts", "variant"), CASES)
def test_the_matmul_compiles(hopper, scheme, experts, variant):
    problem = GemmProblem(scheme, 300, 512, 512, 32, zeros=scheme == "w8a8", experts=experts, summed=bool(experts))
    assert hopper.matmul_code(problem, variant, torch.bfloat16).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("scheme", "variant", "overlaps"),
    [
        ("fp8_block", Variant(128, 128, slots=1), True),
        ("fp8_block", Variant(64, 128, resident=2), False),
        ("fp8_block", Variant(256, 128, share=2, slots=1), False),
        ("w4a16", Variant(128, 256, slots=1), False),
        ("w4a16", Variant(64, 320), False),
    ],
)
def test_the_fullest_tiles_leave_ptxas_no_cause_to_serialize(hopper, monkeypatch, scheme, variant, overlaps):
    """It would only say so in its log, and the kernel would be right but slow."""
    from cuda.bindings import nvrtc

    logs, destroy = [], nvrtc.nvrtcDestroyProgram

    def read_and_destroy(program):
        logs.append(log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        nvrtc.nvrtcGetProgramLog(program, log)
        return destroy(program)

    monkeypatch.setattr(nvrtc, "nvrtcDestroyProgram", read_and_destroy)
    monkeypatch.setattr(hopper.nvrtc, "_OPTIONS", [*hopper.nvrtc._OPTIONS, b"--ptxas-options=-v"])
    problem = GemmProblem(scheme, 300, 512, 512)
    hopper.matmul_code(problem, variant, torch.bfloat16)
    assert variant.overlaps(problem) == overlaps
    assert b" 0 bytes spill stores" in logs[0]
    assert b"serialized" not in logs[0]


def test_the_experts_other_kernels_compile(hopper):
    from wattline.kernels import grouped

    assert grouped.route_code()[:4] == grouped.combine_code(6, torch.float16)[:4] == b"\x7fELF"


def test_compiled_code_is_kept_by_its_options(hopper, tmp_path):
    from wattline.kernels.inputs import Modes, inputs_code

    asymmetric = Modes(quantized=True, int8=True, symmetric=False, zeros=True, norm=True, residual=True)
    blocks = Modes(quantized=True, blocks=True, swiglu=True)
    codes = [inputs_code(modes, 2, torch.float16) for modes in (asymmetric, blocks, asymmetric)]
    assert codes[0] == codes[2] != codes[1]
    assert len(list(tmp_path.rglob("*.cubin"))) == 2


def test_a_cache_that_cannot_be_written_is_no_obstacle(hopper, tmp_path):
    from wattline.kernels.inputs import Modes, inputs_code

    (tmp_path / "kernels").write_text("a file where the folder would be")
    assert inputs_code(Modes(routed=True), 2, torch.float16).startswith(b"\x7fELF")


def test_what_is_compiled_ahead_is_loaded_too(hopper, monkeypatch):
    for name in ("CudaKernel", "bind_context"):
        monkeypatch.setattr(hopper.driver, name, mock.Mock())
    monkeypatch.setattr(hopper, "card", lambda device: ("NVIDIA H200", 132))
    hopper.compile_ahead([GemmProblem("fp8", m, 512, 512) for m in (1, 2)], torch.bfloat16, -1)
    hopper.driver.CudaKernel.assert_called_once()
