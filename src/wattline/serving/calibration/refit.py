"""Refitting every coefficient that ships, in the order in which each can be seen alone."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import convert
from msgspec.structs import replace

from wattline.core.files import parse_json, read_text
from wattline.physics.card import Card
from wattline.serving.calibration import kernel_tables, published_runs
from wattline.serving.calibration.coefficients import ELSEWHERE, Coefficients, Derating, link_kind
from wattline.serving.calibration.fit_kernels import (
    all_to_all_ratios,
    fit_all_reduce,
    fit_all_to_all,
    fit_kernel,
    fit_skew,
    time_ratios,
)
from wattline.serving.calibration.fit_runs import Prior, RunFit, fit_to_runs
from wattline.serving.calibration.kernel_tables import KernelTables, KernelTimings, where
from wattline.serving.calibration.replay import MeasuredRun, of_case, passport_of
from wattline.serving.calibration.side_by_side import plugin_kernels, vllm_experts
from wattline.serving.calibration.vllm_host import measured_host
from wattline.serving.calibration.vllm_runs import VllmResults
from wattline.serving.cases import ServeCase
from wattline.serving.configuration import Engine, domain_gpus
from wattline.serving.cost.collectives import AllReduceFit, AllToAllFit, Fabric
from wattline.serving.cost.host import HostCosts
from wattline.serving.cost.kernels import KernelFit
from wattline.workload.ops import Kernel

CREDIT = (
    "Kernels are fitted to NVIDIA's timings in aiconfigurator-core 0.12 (Apache-2.0) and to our own. The host costs "
    "of SGLang and TensorRT-LLM are fitted to that package's sample of runs, and AMD's deratings to InferenceMAX's."
)
_MARLIN_LEAST = 1.1  # times a bf16 GEMM's arithmetic, as TensorRT-LLM's INT4 kernel takes on an A100
_SAME_CODE: dict[Kernel, Kernel] = {
    "experts_fp8_row": "gemm_fp8",
    "experts_fp8": "gemm_fp8_block",
    "experts_w4a16": "gemm_w4a16",
}
_UNREAD_HOST = HostCosts(**dict.fromkeys(HostCosts.__struct_fields__, 0.0))
_FITTED_HOST = ("step_ms", "sequence_us", "launch_us", "request_ms", "stream_us")
_DERATING = {
    "start_us": Prior(1.0, 1.0),
    "memory": Prior(0.1, 1.0),
    "compute": Prior(1.2, 0.4),
    "experts": Prior(1.2, 0.6),
    "attention": Prior(1.2, 0.6),
    "latent_us": Prior(20.0, 1.0),
    "all_reduce_us": Prior(3.0, 1.0),
}


class Sources(NamedTuple):
    tables: Path  # systems/data of aiconfigurator-core's wheel
    data: Path  # the published runs, and their models' configs
    benchmarks: Path  # this project's


class KernelError(NamedTuple):
    architecture: str
    kernel: str
    error: float  # the mean over its timings


class CheckedRun(NamedTuple):
    """A run, and coefficients that no run of its family went into."""

    run: MeasuredRun
    coefficients: Coefficients


def fit_operators(sources: Sources) -> tuple[Coefficients, list[KernelError]]:
    """All that comes from timings of one thing at a time: the kernels, the collectives and vLLM's host."""
    timed: dict[tuple[str, str, Kernel], list[KernelTimings]] = defaultdict(list)
    ragged: dict[tuple[str, str, Kernel], list[float]] = defaultdict(list)
    links = defaultdict(list)
    skew = fit_skew(KernelTables(sources.tables, "h200_sxm", "trtllm", passport_of("h200-sxm").card).experts_reached())
    for gpu, product in kernel_tables.GPUS.items():
        card = passport_of(product).card
        for engine in kernel_tables.ENGINES:
            tables = KernelTables(sources.tables, gpu, engine, card)
            for timings in tables.kernels(skew):
                timed[card.architecture or "hopper", engine, timings.kernel].append(timings)
            for kernel, values in tables.ragged():
                ragged[card.architecture or "hopper", engine, kernel] += values
            if rows := tables.all_reduces():
                links[link_kind(card), engine].append((card.peer_link, rows))
    vllm = VllmResults(sources.benchmarks / "vllm/results/calibration")
    ours = list(vllm.kernels())
    for kernel in {each.kernel for each in ours}:
        timed["hopper", "vllm", kernel] = [each for each in ours if each.kernel == kernel]
    for timings in vllm_experts(sources.benchmarks / "results/against-vllm-h200.jsonl"):
        timed["hopper", "vllm", timings.kernel].append(timings)
    fits = {key: fit_kernel(tables) for key, tables in timed.items()}
    by_row: tuple[str, str, Kernel] = "hopper", "vllm", "experts_fp8_row"  # timed on two shapes alone
    grouped = fit_kernel(timed[by_row], like=fits["hopper", "vllm", "experts_fp8"])
    fits[by_row] = replace(grouped, energy=fits["hopper", "vllm", "gemm_fp8"].energy)  # both are CUTLASS's
    stand_ins = {(ELSEWHERE, *key[1:]): fit_kernel(timed[key], smooth=True) for key, fit in fits.items() if fit.cutlass}
    for key, fit in fits.items():
        if ragged[key] and not fit.cutlass:  # beyond the padding that the fit has already
            fits[key] = replace(fit, ragged=max(round(float(np.median(ragged[key])) - bool(fit.whole_rows), 1), 0.0))
    errors = [
        KernelError(
            key[0], key[2], float(np.abs(np.concatenate([time_ratios(each, fit) for each in timed[key]]) - 1).mean())
        )
        for key, fit in fits.items()
    ]
    all_to_alls, exchange_errors = fit_all_to_alls(sources.tables)
    kernels = _nested(_with_expert_energy(fits) | _marlin(vllm) | stand_ins)
    fitted = Coefficients(
        credit=CREDIT,
        kernels=kernels,
        plugin=fit_plugin(sources.benchmarks / "results/against-vllm-h100.jsonl", kernels["hopper"]["vllm"]),
        all_reduces=_nested({key: fit_all_reduce(tables) for key, tables in links.items()}),
        all_to_alls=all_to_alls,
        hosts={"vllm": _UNREAD_HOST},
        expert_skew=0.0,  # the random routers of our own runs choose evenly
    )
    return replace(fitted, hosts={"vllm": measured_host(vllm, fitted)}, expert_skew=skew), errors + exchange_errors


def fit_plugin(path: Path, stock: dict[Kernel, KernelFit]) -> dict[Kernel, KernelFit]:
    """A weight costs the joules that one of as many bits does in vLLM's GEMMs.

    Experts were timed on two shapes, and without power, so the rest is as in the dense GEMM of the same code.
    """
    timed, fits = defaultdict(list), dict[Kernel, KernelFit]()
    for timings in plugin_kernels(path):
        timed[timings.kernel].append(timings)
    for kernel, tables in timed.items():
        if kernel in _SAME_CODE:
            like = fits[_SAME_CODE[kernel]]
        elif kernel == "gemm_w4a16":
            like = KernelFit(weight_pj=stock[kernel].weight_pj)
        else:  # quantizing reads two bytes for each that it writes
            like = KernelFit(weight_pj=stock["gemm_fp8"].weight_pj, input_passes=3.0)
        fits[kernel] = fit_kernel(tables, like, smooth=True)
    return fits


def fit_all_to_alls(tables: Path) -> tuple[dict[str, AllToAllFit], list[KernelError]]:
    """Over NVLink on each architecture, and then between servers of H200s, with a 400 Gbit/s port for each GPU."""
    fits: dict[str, AllToAllFit] = {}
    errors, unfitted = [], AllToAllFit(1.0, 1.0)
    for gpu, product in (("h200_sxm", "h200-sxm"), ("gb200", "gb200")):
        card, rows = passport_of(product).card, kernel_tables.all_to_alls(tables, gpu)
        fabric = Fabric(card.peer_link, domain_gpus(card), 50.0, AllReduceFit(0, 1, 0, 0, 1), unfitted, unfitted)
        inside, architecture = rows["gpus"] <= fabric.domain_gpus, card.architecture or "hopper"
        fits[architecture] = fit_all_to_all(fabric, "all_to_all", where(rows, inside))
        fabric = replace(fabric, all_to_all=fits[architecture])
        if not inside.all():
            fits["network"] = fit_all_to_all(fabric, "network", where(rows, ~inside))
            fabric = replace(fabric, network=fits["network"])
        errors.append(
            KernelError(architecture, "all-to-all", float(np.abs(all_to_all_ratios(fabric, rows) - 1).mean()))
        )
    return fits, errors


def _with_expert_energy(fits: dict[tuple[str, str, Kernel], KernelFit]) -> dict[tuple[str, str, Kernel], KernelFit]:
    """The tables have no power. On Hopper, an expert's weight is taken to cost what a dense one was measured to."""
    like: dict[Kernel, Kernel] = {"experts_bf16": "gemm_bf16", "experts_fp8": "gemm_fp8", "experts_fp8_row": "gemm_fp8"}
    return fits | {
        key: replace(fit, weight_pj=fits["hopper", "vllm", like.get(key[2], "gemm_w4a16")].weight_pj)
        for key, fit in fits.items()
        if key[0] == "hopper" and key[2].startswith("experts")
    }


def _marlin(results: VllmResults) -> dict[tuple[str, str, Kernel], KernelFit]:
    """Only vLLM on Hopper has Machete. Elsewhere Marlin runs, whose SMs do no more a clock than they were timed at."""
    tables = [each for each in results.gemms("marlin") if len(each.ms)]
    fit, timed_on = fit_kernel(tables), tables[0].card

    def on(card: Card) -> KernelFit:
        ours, theirs = (each.unit("bf16").flops_per_clock / each.sm_count for each in (card, timed_on))
        compute, tile = max(fit.compute * ours / theirs, _MARLIN_LEAST), fit.tile * ours / theirs
        energy = fit.energy if ours >= theirs else 1.0  # before Hopper, its instructions are cuBLAS's too
        return replace(fit, compute=round(compute, 2), tile=round(tile, 2), energy=energy)

    cards = [passport_of(product).card for product in kernel_tables.GPUS.values()]
    return {
        (card.architecture or "hopper", engine, "gemm_w4a16"): on(card)
        for card in cards
        for engine in ("vllm", "sglang")
        if (card.architecture, engine) != ("hopper", "vllm")
    }


def fit_engines(sources: Sources, fitted: Coefficients) -> tuple[Coefficients, list[CheckedRun]]:
    """What can only be seen in whole runs, and those runs."""
    sample = published_runs.silicon_sample(sources.data)
    sample += published_runs.other_families(sources.data, sources.tables.resolve().parents[1] / "model_configs")
    checked: list[CheckedRun] = []

    def keep(runs: Sequence[MeasuredRun], fit: RunFit) -> Coefficients:
        checked.extend(CheckedRun(run, fit.without[run.family]) for run in runs)
        return fit.fitted

    # Only ML.ENERGY's runs have power with long contexts, and with trained routers.
    runs = [run for run in published_runs.ml_energy(sources.data) if run.gpu == "h100-sxm"]
    fitted = keep(runs, _fit_energies(fitted, runs))
    checked += [CheckedRun(run, fitted) for run in sample if run.config.engine == "vllm"]  # nothing is fitted to them
    engines: dict[Engine, list[MeasuredRun]] = {
        "sglang": [run for run in sample if run.config.engine == "sglang"],
        "trtllm": [run for run in sample if run.config.engine == "trtllm"],
        "wattline": own_engine_runs(sources.benchmarks / "results"),
    }
    for engine, runs in engines.items():
        fitted = keep(runs, _fit_host(fitted, engine, runs))
    amd = published_runs.amd_runs(sources.data)
    for architecture in ("cdna3", "cdna4"):
        runs = [run for run in amd if passport_of(run.gpu).card.architecture == architecture]
        fitted = keep(runs, _fit_derating(fitted, architecture, runs))
    # SGLang 0.5.12 decodes DeepSeek on CDNA 3 in two thirds of the time of those runs, so the lower cost is kept.
    older = replace(fitted.deratings["cdna3"], latent_us=min(each.latent_us for each in fitted.deratings.values()))
    return replace(fitted, deratings=fitted.deratings | {"cdna3": older}), checked


def _fit_energies(fitted: Coefficients, runs: Sequence[MeasuredRun]) -> RunFit:
    """Not to experts in FP8: those runs take a third longer than today's kernels would, and hide their power."""
    priors = {"decode": Prior(1.2, 0.2), "experts": Prior(1.2, 0.2), "experts_mxfp4": Prior(1.2, 0.5)}
    runs = [run for run in runs if run.config.weights != "fp8"]
    return fit_to_runs(runs, priors, lambda values: replace(fitted, energies=values))


def _fit_host(fitted: Coefficients, engine: Engine, runs: Sequence[MeasuredRun]) -> RunFit:
    """Another Python server is expected to be like vLLM. Ours launches every step as one graph, and is far lighter."""
    start, deviation = fitted.hosts["vllm"], 0.7
    if engine == "wattline":
        start, deviation = replace(start, step_ms=0.3, sequence_us=5, launch_us=5, intake_ms=0.3, request_ms=1), 1.0
        start = replace(start, tokenize_us=0.5, stream_us=10)
    priors = {name: Prior(getattr(start, name), deviation) for name in _FITTED_HOST} | {"kernel_us": Prior(0.0, 0.7)}
    return fit_to_runs(
        runs, priors, lambda values: replace(fitted, hosts=fitted.hosts | {engine: replace(start, **values)})
    )


def _fit_derating(fitted: Coefficients, architecture: str, runs: Sequence[MeasuredRun]) -> RunFit:
    def apply(values: dict[str, float]) -> Coefficients:
        return replace(fitted, deratings=fitted.deratings | {architecture: Derating(**values)})

    return fit_to_runs(runs, _DERATING, apply)


def own_engine_runs(folder: Path) -> list[MeasuredRun]:
    """What benchmarks/engine/engine_runs.py measured of Wattline's engine as a server."""
    runs = []
    for card in ("h100", "h200"):
        stored: Any = parse_json(read_text(path := folder / f"engine-{card}.json"), path)
        for row in stored["rows"]:
            ttft_ms, tpot_ms, power_w = [row.pop(name) for name in ("ttft_ms", "tpot_ms", "power_w")]
            case = convert(
                row | {"kind": "serve", "gpu": f"{card}-sxm", "engine": "wattline", "requests": None}, ServeCase
            )
            runs.append(replace(of_case(case, ttft_ms, tpot_ms, power_w, shortest=1.0), settled=True))
    return runs


def _nested(flat: dict[Any, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for (*outer, last), value in sorted(flat.items()):
        level = nested
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = value
    return nested
