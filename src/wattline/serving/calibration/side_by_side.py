"""vLLM's kernels and the plug-in's, as benchmarks/kernels/against_vllm.py timed them on our own cards."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.json
from msgspec.structs import replace

from wattline.passport.datasheets import product_of
from wattline.physics.card import Card
from wattline.serving.calibration.kernel_tables import Columns, KernelTimings, expert_gemms, where
from wattline.serving.calibration.replay import passport_of
from wattline.workload.model import Weights
from wattline.workload.ops import Kernel, Op
from wattline.workload.steps import Scales, gemm

# By the benchmark's names of schemes.
_DENSE: dict[str, tuple[Weights, Scales]] = {
    "w8a8": ("w8a8", "row"),
    "fp8": ("fp8", "row"),
    "fp8_block": ("fp8", "block"),
    "w4a16": ("w4a16", "row"),
}
_EXPERTS: dict[str, tuple[Weights, Kernel]] = {
    "fp8": ("fp8", "experts_fp8_row"),
    "fp8_block": ("fp8", "experts_fp8"),
    "w4a16": ("w4a16", "experts_w4a16"),
}
_TOP_K_US = 3.7  # the benchmark is given its routing: this is that kernel's time in vLLM's profiles
_BESIDE_TABLES = 0.003  # so that a dozen rows, of the very release that is predicted, weigh half as much as their 800
_NOISE, _SUSTAINED_NOISE = 0.05, 0.005  # three sustained rows stand beside up to 144 bursts
_REST_MS = 20.0


def vllm_experts(path: Path) -> Iterator[KernelTimings]:
    card, rows = _read(path)
    return _experts(card, where(rows, np.char.endswith(rows["name"].astype(str), "Experts")), _BESIDE_TABLES)


def plugin_kernels(path: Path) -> Iterator[KernelTimings]:
    """Each with the quantization of its input."""
    card, rows = _read(path)
    ours = where(rows, rows["name"] == "Wattline")
    for scheme in _DENSE:
        yield from _dense(card, where(ours, (ours["scheme"] == scheme) & np.isnan(ours["top"])), scheme)
    yield from _experts(card, where(ours, np.isfinite(ours["top"])), _NOISE)


def _read(path: Path) -> tuple[Card, Columns]:
    table = pyarrow.json.read_json(path)
    rows = {name: table[name].to_numpy() for name in table.column_names}
    return passport_of(product_of(rows["gpu"][0]) or rows["gpu"][0]).card, rows


def _dense(card: Card, rows: Columns, scheme: str) -> Iterator[KernelTimings]:
    """In bursts, and then sustained: one shape alone, or all of a model's in turn, as in a layer."""
    (weights, scales), bursts = _DENSE[scheme], where(rows, rows["k"] > 1)

    def ops(m: np.ndarray, *shapes: tuple[np.ndarray, np.ndarray]) -> list[Op]:
        return [gemm(1.0 * m, 1.0 * n, 1.0 * k, weights, scales=scales) for n, k in shapes]

    every = ops(bursts["m"], (bursts["n"], bursts["k"]))
    yield KernelTimings(card, every[0].kernel, every, bursts["us"] / 1e3, None, _REST_MS, _NOISE)
    for index in np.flatnonzero(np.isfinite(rows["power_w"])):
        row = where(rows, [index])
        shapes = row if row["k"] > 1 else where(bursts, (bursts["model"] == row["model"]) & (bursts["m"] == row["m"]))
        held = ops(row["m"], *zip(shapes["n"], shapes["k"], strict=True))
        yield KernelTimings(
            card, held[0].kernel, held, row["sustained_us"] / 1e3, row["power_w"], 0.0, _SUSTAINED_NOISE
        )


def _experts(card: Card, rows: Columns, noise: float) -> Iterator[KernelTimings]:
    for scheme, (weights, kernel) in _EXPERTS.items():
        own = where(rows, rows["scheme"] == scheme)
        pairs, in_use = own["m"] * own["top"], own["experts_read"]
        ops = expert_gemms(card, weights, 1.0 * own["k"], own["n"] / 3, in_use, pairs / in_use, pairs)
        ms = (own["us"] + _TOP_K_US) / 1e3
        yield KernelTimings(card, kernel, [replace(op, kernel=kernel) for op in ops], ms, None, _REST_MS, noise)
