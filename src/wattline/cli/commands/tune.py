from pathlib import Path
from typing import Annotated

import typer

from wattline.cli.common import Json, command_app, print_json

app = command_app()


@app.command()
def tune(
    model: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="MODEL", help="Tune this model's shapes. Default: llama-3.1-8b."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NxK", help="A weight's outputs by its inputs. May be repeated.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="LIST", help="Rows of the input. Default: 1,16,32,256,4096.")
    ] = None,
    scheme: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Of w8a8, fp8 and w4a16. Default: all three.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="time|energy", help="What the sustained runs are ranked by.")] = "time",
    hold: Annotated[str, typer.Option(metavar="TIME", help="How long each finalist runs.")] = "3s",
    passport: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This card's passport, to which the measured rates are added.")
    ] = None,
    json: Json = False,
) -> None:
    """Choose the quantized kernels' variants by what this GPU sustains.

    A short burst prunes the variants, and the best then run until the clock has settled. Later calls on this kind of
    card use the winners. Changes no setting of the GPU.

    \b
    wattline tune --model qwen3-8b --scheme w4a16 --tokens 1,16
    wattline tune --shape 28672x4096 --by energy --passport assessment/passport.json
    """
    from wattline.core.extras import require
    from wattline.core.quantities import parse_duration_s
    from wattline.kernels import tuning
    from wattline.report.tune import show_progress, show_tuning

    problems = tuning.requested(model or (), shape or (), tokens, scheme or ())
    objective, seconds = tuning.parse_objective(by), parse_duration_s(hold, "--hold")
    tuning.check_hold(objective, seconds)
    require("gpu", "torch")
    from wattline.kernels import tuner

    result = tuner.tune(problems, objective, seconds, passport, show_progress)
    print_json(result) if json else show_tuning(result)
