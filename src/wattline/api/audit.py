"""`audit_trace`, behind `wattline audit`."""

from collections.abc import Sequence
from typing import Annotated

from msgspec.structs import replace

from wattline import api
from wattline.api import Argument, File, Option, path
from wattline.api.log_options import UtcOffset
from wattline.audit.baseline import compare, load_baseline
from wattline.audit.events import NoKernels
from wattline.audit.result import Audit, Phase
from wattline.audit.run import audit
from wattline.core.errors import UserError
from wattline.core.outputs import write_atomic
from wattline.core.quantities import parse_duration_s, parse_share
from wattline.passport.store import load_passport
from wattline.report.audit import KERNELS_CSV, kernels_csv, show_audit
from wattline.training.live import capture_command


@api.command(show_audit, page="wattline.report.audit_page:audit_page")
def audit_trace(
    trace: Annotated[File | None, Argument(metavar="TRACE | -- COMMAND", reads="*.json*")] = None,
    *,
    command: Sequence[str] = (),
    gpu: Annotated[str | None, Option(metavar="GPU", help="A passport or bundled name. Default: the trace's.")] = None,
    html: Annotated[File | None, Option(metavar="FILE", help="Write a report.", writes="audit report")] = None,
    csv: Annotated[File | None, Option(metavar="FILE", help="Write the table of kernels.", writes=KERNELS_CSV)] = None,
    rank: Annotated[int | None, Option(metavar="N", help="The rank to detail. Default: the straggler.")] = None,
    phase: Annotated[Phase | None, Option(help="An engine's steps to detail. Default: OLD's, or the longest.")] = None,
    step_time: Annotated[
        str | None, Option(metavar="TIME", help="A step's time without the profiler, which slows the host.")
    ] = None,
    telemetry: Annotated[File | None, Option(metavar="LOG", help="A GPU log, to tell if a rank was throttled.")] = None,
    utc_offset: UtcOffset = None,
    baseline: Annotated[File | None, Option(metavar="OLD", help="A trace or a saved --json to compare with.")] = None,
    time_budget: Annotated[str, Option(metavar="SHARE", help="Exit 1 if a step is this much slower than OLD.")] = "5%",
    fallback_budget: Annotated[str, Option(metavar="SHARE", help="Exit 1 if the fallback rate rose this much.")] = "1%",
    out: Annotated[File | None, Option(metavar="DIR", help="Live: where the traces go.", writes={})] = None,
    steps: Annotated[int, Option(metavar="N", min=1, max=1000, help="Live: steps to capture.")] = 3,
    warmup: Annotated[int, Option(metavar="N", min=1, help="Live: steps to let pass after the last compilation.")] = 5,
    stop: Annotated[bool, Option(help="Live: end the job once the steps are captured.")] = False,
    output_to_stderr: bool = False,
) -> Audit:
    """Account for a step in a profiler trace, a folder of ranks or an Nsight CSV, and price each fix.

    In place of a trace, `command` runs a job and captures it, as in `["python", "train.py"]`.
    """
    if bool(trace) == bool(command):
        raise UserError(
            "give one of a trace (wattline audit trace.json) and a command (wattline audit -- python train.py)"
        )
    if trace and (out or stop):
        raise UserError("--out and --stop are for a live command; to save this audit, use --html FILE or --json")
    budgets = parse_share(time_budget, "--time-budget"), parse_share(fallback_budget, "--fallback-budget")
    timed_us = 1e6 * parse_duration_s(step_time, "--step-time") if step_time else None
    passport, status, gpus = load_passport(gpu) if gpu else None, 0, None
    old = load_baseline(path(baseline), passport, phase) if baseline else None
    if not trace:
        trace, status = capture_command(command, path(out), steps, warmup, stop, output_to_stderr)
    if telemetry:
        from wattline.telemetry.logs.options import parse_log_options
        from wattline.telemetry.logs.read import read_logs

        gpus = read_logs([path(telemetry)], parse_log_options(utc_offset=utc_offset)).gpus
    try:
        result = audit(trace, passport, gpus, rank, phase, timed_us)
    except NoKernels:
        if not command:
            raise
        raise UserError(
            f"the steps captured in {trace} ran no GPU kernel. Move the model and its inputs to the GPU; if they are "
            "there, end any other profiler such as Nsight, since CUPTI serves one at a time"
        ) from None
    if not phase and old and old.step and result.step and old.step.phase != result.step.phase:
        phase = next((one.phase for one in result.phases if one.phase == old.step.phase), None)
        result = audit(trace, passport, gpus, rank, phase, timed_us) if phase else result
    warnings = [f"The command exited with status {status}."] * bool(status) + result.warnings
    comparison = compare(result, old, *budgets) if old else None
    result = replace(result, command_status=status, warnings=warnings, comparison=comparison)
    if html:
        from wattline.report.audit_page import audit_page

        write_atomic(path(html), audit_page(result))
    if csv:
        write_atomic(path(csv), kernels_csv(result), KERNELS_CSV)
    return result
