"""All that is known of the GPU under the cursor: findings, charts, processes, and what has changed lately."""

import math
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from wattline.report.top import words
from wattline.report.top.lines import (
    BOLD,
    FAINT,
    MUTED,
    PLAIN,
    WARNING,
    Line,
    area,
    fit,
    joined,
    joined_within,
    side_by_side,
    spread,
    text,
    width_of,
    wrapped,
)
from wattline.report.top.table import Past, scales
from wattline.top.snapshot import GpuSnapshot, NodeSnapshot, OpenFinding
from wattline.top.watch import StateChange

_LEAST_CHART, _MOST_CHART, _AXIS, _GAP, _MOST_NOTES = 4, 14, 5, 2, 2
_WHOSE = {"own": "its own passport", "kind": "its product's passport", "datasheet": "its datasheet"}
_TWO_LISTS_FROM, _WIDE_CHART = 116, 24
_FOLDERS = re.compile(r"^/\S*/|(?<= )/\S*/(?=\S+\.py\b)")  # of the program and its script, which many share


class ChartSource(NamedTuple):
    past: Past
    span_s: float
    fading: bool  # towards the bottom, which 256 colours would turn into stripes


def detail(
    node: NodeSnapshot,
    gpu: GpuSnapshot | None,
    history: ChartSource,
    changes: Sequence[StateChange],
    several: bool,
    size: tuple[int, int],
) -> list[Line]:
    """Findings get room first. The charts take what the lists below them leave."""
    width, height = size
    head = [_title(node, gpu, several, width), *_status(node, gpu, width)]
    found = [*(gpu.findings if gpu else ()), *node.findings]
    head += _findings(found, width, height - len(head) - (_LEAST_CHART + 1 if gpu else 0))
    left = height - len(head) - 1
    charted = min(max(left * 3 // 5, _LEAST_CHART + 1), _MOST_CHART, left) if gpu else -1
    lists = _lists(node, gpu, changes, several, width, left - charted - 1)
    charted = min(left - len(lists) - bool(lists), _MOST_CHART)
    charts = _charts(gpu, history, width, charted) if gpu and charted >= 3 else []
    return [*head, *([[], *charts] if charts else []), *([[], *lists] if lists else [])][:height]


def _named(node: str, gpu: int | None, several: bool) -> str:
    return node if gpu is None else f"{node} " * several + f"GPU {gpu}"


def _title(node: NodeSnapshot, gpu: GpuSnapshot | None, several: bool, width: int) -> Line:
    name = _named(node.name, gpu.index if gpu else None, several)
    facts = [words.product(gpu.name), gpu.uuid] if gpu else [node.source]
    line = joined_within([text(name, BOLD), *(text(fact, MUTED) for fact in facts if fact)], width - 8)
    return text("── ", FAINT) + line + text(" " + "─" * (width - 4 - width_of(line)), FAINT)


def _status(node: NodeSnapshot, gpu: GpuSnapshot | None, width: int) -> list[Line]:
    if node.problem:
        return wrapped(f"Nothing is known of it now: {node.problem}.", WARNING, width, 2)
    if gpu is None:
        return [text("Its agent lists no GPU.", MUTED)]
    if gpu.state != "up":
        lost = gpu.state == "lost"
        return (
            []
            if lost and gpu.findings
            else [text("It does not answer." if lost else "Its readings have stopped.", WARNING)]
        )
    _, style, meaning = words.LIMITS.get(gpu.limit, ("", MUTED, "its limit is unknown"))
    ahead = []
    if gpu.throttle == "ahead" and gpu.time_to_throttle_s:
        left = f", to {gpu.speed_after_throttle:.0%} of its speed" if gpu.speed_after_throttle else ""
        ahead = text(f"Heat will slow it in {words.rounded(gpu.time_to_throttle_s)}{left}", WARNING)

    def fact(name: str, value: float | None, spec: str, unit: str = "") -> Line:
        return [] if value is None else text(f"{name} ", MUTED) + words.amount(value, spec, unit)

    facts = [
        fact("clock", gpu.clock_mhz, ",.0f", " MHz"),
        [] if gpu.memory_used_mib is None else words.memory(gpu),
        fact("compute", gpu.compute_share, ".0%"),
        fact("bandwidth", gpu.bandwidth_share, ".0%"),
        fact("memory at", gpu.mem_temp_c, ".0f", " °C"),
        fact("inlet", node.inlet_c, ".0f", " °C"),
        text(f"ceilings by {_WHOSE[gpu.passport]}", MUTED) if gpu.passport in _WHOSE else [],
    ]
    return [joined_within([ahead, text(meaning[0].upper() + meaning[1:], style), *facts], width)]


def _findings(findings: Sequence[OpenFinding], width: int, rows: int) -> list[Line]:
    """Each fault has a line, and then its evidence and remedy as far as there is room. Notes get what is left."""
    faults = [found for found in findings if found.severity != "note"][: max(rows, 1)]
    spare, lines = rows - len(faults), []
    for found in faults:
        lines.append(joined([words.finding(found), text(found.action, BOLD) if found.action != "keep" else []]))
        for sentence, style in ((found.evidence, PLAIN), (found.remedy, MUTED)):
            more = wrapped(sentence, style, width - 2, min(spare, 2))
            lines, spare = lines + [text("  ") + line for line in more], spare - len(more)
    notes = [text(f"{found.title}: {found.evidence}", MUTED) for found in findings if found.severity == "note"]
    return lines + notes[: min(max(spare - 1, 0), _MOST_NOTES)]


def _charts(gpu: GpuSnapshot, history: ChartSource, width: int, rows: int) -> list[Line]:
    past, span_s, fading = history
    each = (width - 2 * _GAP) // 3
    wide = each >= _WIDE_CHART
    share, power, temp = scales(gpu).values()
    used = ("Of ceiling" if wide else "Ceiling", words.share(gpu), share, "{:.0%}")
    if gpu.ceiling_share is None and gpu.utilization is not None:  # a card without activity counters
        used = ("Utilization", words.amount(gpu.utilization, ".0%"), ("utilization", *share[1:]), "{:.0%}")
    of_limit = f" of {gpu.power_limit_w:.0f} W" if gpu.power_limit_w and wide else " W"
    of_slowdown = f" of {gpu.slowdown_c:.0f} °C" if gpu.slowdown_c and wide else " °C"
    charts = (
        used,
        ("Power", words.amount(gpu.power_w, ".0f", of_limit), power, "{:.0f}"),
        ("Die", words.amount(gpu.temp_c, ".0f", of_slowdown, words.heat_style(gpu)), temp, "{:.0f}"),
    )
    blocks, across, timed = [], max(each - _AXIS, 1), rows > 2 * _LEAST_CHART
    axis = [spread(text(f"{span_s / 60:.0f} min ago", MUTED), text("now", MUTED), across)] * timed
    for title, now, (field, low, high, style), spec in charts:
        values = past(field, across)
        top = max([high or 1.0, *(value for value in values if not math.isnan(value))])
        plot = area(values, low, top, rows - 1 - timed, style, fading)
        labels = {1: spec.format(top), len(plot): spec.format(low)}
        lines = enumerate([spread(text(title, style), now, across), *plot, *axis])
        blocks.append([fit(text(f"{labels.get(row, '')} ", MUTED), _AXIS, right=True) + line for row, line in lines])
    return side_by_side(blocks, each, (width - 3 * each) // 2)


def _lists(
    node: NodeSnapshot, gpu: GpuSnapshot | None, changes: Sequence[StateChange], several: bool, width: int, rows: int
) -> list[Line]:
    processes, events = _processes(node, gpu) if gpu else [], _changes(changes, several, rows)
    if width >= _TWO_LISTS_FROM and processes:
        blocks = [_listed("PROCESSES", processes, rows), _listed("CHANGES", events or [text("none", MUTED)], rows)]
        return side_by_side(blocks, (width - _GAP) // 2, _GAP)
    gap: list[Line] = [[]] if processes and events and rows > 3 else []
    first = _listed("PROCESSES", processes, (rows + 1 - len(gap)) // 2 if events else rows)
    return first + gap + _listed("CHANGES", events, rows - len(first) - len(gap))


def _listed(title: str, lines: list[Line], rows: int) -> list[Line]:
    if rows < 3 or not lines:
        return lines[: max(rows, 0)]
    more = f", {rows - 1} of {len(lines)}" if len(lines) >= rows and title == "PROCESSES" else ""
    return [text(title + more, MUTED), *lines[: rows - 1]]


def _processes(node: NodeSnapshot, chosen: GpuSnapshot) -> list[Line]:
    """Those of the chosen GPU, and then, more quietly, those of its neighbours."""
    lines = []
    for gpu in sorted(node.gpus, key=lambda gpu: gpu is not chosen):
        style = PLAIN if gpu is chosen else MUTED
        where = fit(text(f"GPU {gpu.index}", style), 7)
        lines += [where + text(f"held by {', '.join(gpu.allocations)}", style)] if gpu.allocations else []
        for process in gpu.processes or ():
            size = words.amount(process.memory_mib and process.memory_mib / 1024, ".1f", " GiB", style)
            cells = [where + fit(text(str(process.pid), style), 7), fit(text(process.user or "", style), 8)]
            command = text(f" {_FOLDERS.sub('', process.command or 'in another container')}", style)
            lines.append(joined([*cells, fit(size, 9, right=True), command], " "))
    return lines


def _changes(changes: Sequence[StateChange], several: bool, rows: int) -> list[Line]:
    """Of all GPUs, the newest first."""
    lines = []
    for change in list(changes)[: -max(rows, 0) - 1 : -1]:
        who = _named(change.node, change.gpu, several)
        mark, style = words.sign(change.verdict)
        when = time.strftime("%a %H:%M:%S ", time.localtime(change.time_s))
        lines.append(text(when, MUTED) + text(f" {mark} ", style) + text(who, BOLD) + text(f" {change.text}"))
    return lines
