"""Which variant runs each shape: the user's own tuning, or else the cost model's choice."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from wattline.core.errors import UserError
from wattline.core.files import read_versioned
from wattline.core.outputs import write_json
from wattline.kernels.nvrtc import cache_folder
from wattline.kernels.schemes import Operands
from wattline.kernels.search import default_variant
from wattline.kernels.variants import GemmProblem, Variant, layout

Objective = Literal["time", "energy"]
VERSION = 1


class TunedVariant(Struct, frozen=True):
    """The variant that won a shape, and what it sustained."""

    scheme: Operands
    m: int
    n: int
    k: int
    variant: Variant
    objective: Objective
    time_us: float
    energy_mj: float | None

    @property
    def key(self) -> tuple[Operands, int, int, int]:
        return self.scheme, bucket(self.m), self.n, self.k


class TuningTable(Struct, frozen=True, kw_only=True):
    format: str = "wattline-tuning"
    version: int = VERSION
    gpu: str
    choices: list[TunedVariant]


def bucket(m: int) -> int:
    """Token counts that share a choice: up to each power of two from 8, and all past 2048."""
    return min(max(1 << (m - 1).bit_length(), 8), 4096)


def table_path(gpu: str, folder: Path | None = None) -> Path:
    """By default, where `tune` keeps this kind of card's choices."""
    return (folder or cache_folder() / "tuning") / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"


def read_choices(path: Path) -> list[TunedVariant]:
    try:
        return read_versioned(path, TuningTable, "tuning", VERSION).choices if path.exists() else []
    except UserError as error:
        raise UserError(f"{error}. Delete that file to go back to the default choices") from None


def keep(gpu: str, choices: Iterable[TunedVariant]) -> None:
    """Add to the user's table; a shape tuned before is replaced."""
    merged = {choice.key: choice for choice in (*read_choices(table_path(gpu)), *choices)}
    write_json(table_path(gpu), TuningTable(gpu=gpu, choices=[merged[key] for key in sorted(merged)]), update=True)
    forget()


def forget() -> None:
    """Read the table anew at the next call."""
    _variants.cache_clear()
    choose.cache_clear()


@functools.cache
def _variants(gpu: str) -> dict[tuple[Operands, int, int, int], Variant]:
    return {choice.key: choice.variant for choice in read_choices(table_path(gpu))}


@functools.lru_cache(4096)
def choose(problem: GemmProblem, gpu: str, sms: int) -> Variant:
    """Never a search, so that a first call is quick and every process adds its sums in the same order."""
    tuned = _variants(gpu).get((problem.scheme, bucket(problem.m), problem.n, problem.k))
    return tuned if tuned and layout(problem, tuned) else default_variant(problem, sms)
