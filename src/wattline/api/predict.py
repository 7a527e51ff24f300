"""`predict_performance`, behind `wattline predict`."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated

from wattline.api import Argument, Option, command
from wattline.api.planning_options import MODEL_HELP, Name
from wattline.core.errors import UserError
from wattline.planning.cases import Predictions, Result, parse_case, predict_case, predict_cases, read_cases
from wattline.report.predict import show_prediction


@command(show_prediction)
def predict_performance(
    model: Annotated[Name | None, Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    *,
    gpu: Annotated[Name | None, Option(help="A passport, a GPU file or a name such as h100-sxm.")] = None,
    kind: Annotated[str | None, Option(help="decode (the default), prefill, embed, train, serve or memory.")] = None,
    batch: Annotated[int | None, Option(help="Sequences in a step. Default: 1.")] = None,
    context: Annotated[int | None, Option(help="Tokens in each. Default: 1024.")] = None,
    gemm: Annotated[str | None, Option(metavar="MxNxK", help="A GEMM, in place of a model.")] = None,
    dtype: Annotated[str | None, Option(help="Of the GEMM: bf16 (the default), fp8, int8, fp32, ...")] = None,
    power_limit: Annotated[float | None, Option(metavar="W", help="What if the power cap were this?")] = None,
    clock: Annotated[float | None, Option(metavar="MHZ", help="What if the SM clock were capped?")] = None,
    coolant: Annotated[float | None, Option(metavar="°C", help="What if the coolant were this warm?")] = None,
    engine: Annotated[str | None, Option(help="serve, memory: vllm, sglang, trtllm or wattline.")] = None,
    weights: Annotated[str | None, Option(help="serve, memory: bf16, fp8, w8a8, w4a16, mxfp4, nvfp4.")] = None,
    kv: Annotated[str | None, Option(help="serve, memory: the KV cache's type, bf16 or fp8.")] = None,
    tp: Annotated[int | None, Option(help="serve, memory: the tensor-parallel size.")] = None,
    dp: Annotated[int | None, Option(help="serve, memory: ranks of data-parallel attention.")] = None,
    ep: Annotated[int | None, Option(help="serve: the expert-parallel size.")] = None,
    mtp: Annotated[int | None, Option(help="serve: draft tokens of multi-token prediction.")] = None,
    plugin: Annotated[bool, Option(help="serve: vLLM runs on Wattline's kernels.")] = False,
    concurrency: Annotated[int | None, Option(help="serve: clients in a closed loop.")] = None,
    requests: Annotated[int | None, Option(help="serve: that they send in all. Default: 10 each.")] = None,
    input_tokens: Annotated[int | None, Option(help="serve: a request's prompt.")] = None,
    output_tokens: Annotated[int | None, Option(help="serve: a request's output.")] = None,
    cases: Annotated[
        Name | Iterable[Mapping[str, object]] | None, Option(metavar="FILE", help="Many cases, one JSON object a line.")
    ] = None,
) -> Result | Predictions:
    """Predict the time, power or memory of a GEMM, a model's step, or a serving engine.

    `cases`, a file or a list of dicts, gives a list of predictions, in which a case that cannot run has an `error`.

        wattline.predict_performance("llama-3.1-8b", gpu="h100", concurrency=32, input_tokens=1024, output_tokens=256)
    """
    flags: dict[str, object] = {
        "model": model, "gpu": gpu, "kind": kind, "batch": batch, "context": context, "dtype": dtype,
        "power_limit_w": power_limit, "clock_mhz": clock, "coolant_c": coolant, "engine": engine, "weights": weights,
        "kv": kv, "tp": tp, "concurrency": concurrency, "input_tokens": input_tokens, "output_tokens": output_tokens,
        "requests": requests, "dp": dp, "ep": ep, "mtp": mtp, "plugin": plugin or None,
    }  # fmt: skip
    given = {name: value for name, value in flags.items() if value is not None}
    if cases is not None:
        if given or gemm:
            raise UserError("--cases takes no other flag than --json: each case names its own gpu and sizes")
        return predict_cases(read_cases(Path(cases)) if isinstance(cases, str | PathLike) else cases)
    if bool(model) == bool(gemm) or not gpu:
        raise UserError("give --gpu, and either a MODEL or --gemm MxNxK; or give --cases FILE")
    if gemm:
        if not (sizes := re.fullmatch(r"\s*(\d{1,10})[x×,*](\d{1,10})[x×,*](\d{1,10})\s*", gemm.lower())):
            raise UserError(f"--gemm {gemm!r} is not three sizes, as in 4096x28672x4096")
        defaults: dict[str, object] = {"kind": "gemm", **dict(zip("mnk", sizes.groups(), strict=True))}
    elif kind in ("serve", "memory") or (concurrency and not kind):
        defaults = {"kind": "serve"}
    else:
        defaults = {"kind": "decode", "batch": 1, "context": 1024}
    return predict_case(parse_case(defaults | given, "the options"))
