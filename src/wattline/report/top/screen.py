"""The whole screen: a heading, the GPUs as a table or a grid, the one under the cursor in detail, and the keys."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from wattline.report.top import words
from wattline.report.top.detail import ChartSource, detail
from wattline.report.top.grid import GridLayout
from wattline.report.top.lines import (
    BOLD,
    MUTED,
    PANEL,
    SELECTED,
    SHARE,
    WARNING,
    Line,
    fit,
    joined,
    joined_within,
    on,
    spread,
    text,
    width_of,
)
from wattline.report.top.table import TableLayout, node_heading
from wattline.top.snapshot import GpuSnapshot, NodeSnapshot, Overview
from wattline.top.watch import NodeWatch, Place

SPANS_S = (120.0, 600.0, 3600.0)
WHOLE_NODE = -1  # in place of a GPU's index, for a node that has none or does not answer
_LEAST_DETAIL, _MARGIN = 9, 1


class ViewChoice(NamedTuple):
    """What the user has chosen, and what the terminal can show."""

    cursor: Place | None = None
    grid: bool | None = None  # None takes the grid where the table does not fit
    span_s: float = SPANS_S[0]
    scrolled: int = 0
    true_colour: bool = True


class Spot(NamedTuple):
    place: Place
    row: int  # among the lines of all GPUs
    left: int


class _GpuRows(NamedTuple):
    headings: Line
    rows: list[Callable[[], Line]]  # only those in sight are drawn
    spots: list[Spot]


class ScreenFrame(NamedTuple):
    lines: list[Line]
    choice: ViewChoice  # as it came out: with a cursor, and scrolled to it
    grid: bool
    spots: list[Spot]
    shown: range  # the screen's lines that hold GPUs


def heading(overview: Overview, width: int) -> Line:
    nodes, gpus = overview.nodes, [gpu for node in overview.nodes for gpu in node.gpus]
    lone = nodes[0] if len(nodes) == 1 else None
    name = f"replay of {lone.name}" if lone and lone.replayed else lone.name if lone else f"{len(nodes)} nodes"
    silent = sum(bool(node.problem) for node in nodes)
    clock = text(time.strftime("%H:%M:%S", time.localtime(overview.time_s)), MUTED)
    right = joined([words.node_tally(nodes), words.tally(gpus), words.total_power(gpus), clock], "   ")
    facts = [
        text(name, BOLD),
        text(f"{silent} silent", WARNING) if silent and not lone else [],
        text(words.makeup(gpus), MUTED),
        text(f"driver {lone.driver}", MUTED) if lone and lone.driver else [],
        text("server ", MUTED) + words.watts(lone.server_power_w) if lone and lone.server_power_w else [],
    ]
    brand = text("wattline  ", SHARE + BOLD) if width - width_of(right) >= 30 else []
    return spread(brand + joined_within(facts, width - width_of(right) - width_of(brand) - 2), right, width)


def frame(watch: NodeWatch, choice: ViewChoice, width: int, height: int) -> ScreenFrame:
    nodes, inner = watch.overview.nodes, width - 2 * _MARGIN
    several, places = len(nodes) > 1, places_of(nodes)
    cursor = choice.cursor if choice.cursor in places else (trouble_in(nodes) or places)[0]
    banner = [trouble] if not (several or nodes[0].problem) and (trouble := words.node_trouble(nodes[0])) else []
    room = height - 3 - len(banner) - (height >= 30)
    listed = max(room - _LEAST_DETAIL, room // 2, 1)
    grid = sum(len(node.gpus) + several for node in nodes) > listed if choice.grid is None else choice.grid
    headings, rows, spots = _grid(nodes, cursor, inner, listed) if grid else _table(watch, cursor, choice.span_s, inner)
    listed = min(listed, len(rows))
    at = next(spot.row for spot in spots if spot.place == cursor)
    scrolled = min(max(min(choice.scrolled, at - 1), at + 2 - listed, 0), len(rows) - listed, at)
    visible = [draw() for draw in rows[scrolled : scrolled + listed]]
    top = [*([[]] if height >= 30 else []), *banner, headings]
    node = nodes[cursor[0]]
    gpu = next((gpu for gpu in node.gpus if gpu.index == cursor[1]), None)
    gap: list[Line] = (
        [[]] if room - listed > _LEAST_DETAIL + 1 and any(part.text.strip() for part in visible[-1]) else []
    )
    history = ChartSource(partial(watch.past, cursor, choice.span_s), choice.span_s, choice.true_colour)
    below = gap + detail(node, gpu, history, watch.changes, several, (inner, room - listed - len(gap)))
    body = [*(_inset(fit(line, inner)) for line in top), *visible]
    body += [_inset(fit(line, inner)) for line in below]
    body = (body + [[]] * height)[: max(height - 2, 0)]
    hidden = sum(not scrolled <= spot.row < scrolled + listed for spot in spots)
    bars = (heading(watch.overview, inner), _keys(grid, choice.span_s, hidden, len(places), inner))
    first, last = (on(PANEL, fit(_inset(bar), width)) for bar in bars)
    lines = [first, *(fit(line, width) for line in body), last]
    chosen = choice._replace(cursor=cursor, scrolled=scrolled)
    return ScreenFrame(lines[:height], chosen, grid, spots, range(1 + len(top), 1 + len(top) + listed))


def places_of(nodes: Sequence[NodeSnapshot]) -> list[Place]:
    return [(number, index) for number, node in enumerate(nodes) for index in _indexes(node)]


def _indexes(node: NodeSnapshot) -> list[int]:
    return [gpu.index for gpu in node.gpus if not node.problem] or [WHOLE_NODE]


def trouble_in(nodes: Sequence[NodeSnapshot]) -> list[Place]:
    """The GPUs that are not well or will soon throttle, and the first of a node that has a trouble of its own."""
    ranked = []
    for number, node in enumerate(nodes):
        ill = [gpu for gpu in node.gpus if (gpu.health != "ok" or gpu.throttle == "ahead") and not node.problem]
        ranked += [(gpu.health, (number, gpu.index)) for gpu in ill]
        if node.health != "ok" and not ill:
            ranked.append((node.health, (number, _indexes(node)[0])))
    order = ("fail", "warn", "ok", "unknown")
    return [place for _, place in sorted(ranked, key=lambda each: order.index(each[0]))]


def _inset(line: Line) -> Line:
    return text(" " * _MARGIN) + line


def _table(watch: NodeWatch, cursor: Place, span_s: float, width: int) -> _GpuRows:
    nodes = watch.overview.nodes
    layout, rows, spots = TableLayout.within(width, nodes), list[Callable[[], Line]](), []

    def draw(number: int, gpu: GpuSnapshot | None) -> Line:
        place = number, gpu.index if gpu else WHOLE_NODE
        line = layout.row(gpu, partial(watch.past, place, span_s)) if gpu else node_heading(nodes[number], width)
        return on(SELECTED, text("▌", SHARE) + fit(line, width + _MARGIN)) if place == cursor else _inset(line)

    for number, node in enumerate(nodes):
        indexes = _indexes(node)
        for gpu in [None, *node.gpus] if len(nodes) > 1 or WHOLE_NODE in indexes else node.gpus:
            if (index := gpu.index if gpu else WHOLE_NODE) in indexes:
                spots.append(Spot((number, index), len(rows), 0))
            rows.append(partial(draw, number, gpu))
    return _GpuRows(layout.headings(), rows, spots)


def _grid(nodes: Sequence[NodeSnapshot], cursor: Place, width: int, height: int) -> _GpuRows:
    layout, rows, spots = GridLayout.within(width, height, nodes), list[Callable[[], Line]](), []

    @cache
    def block(number: int, start: int) -> list[Line]:
        return layout.rows(nodes[number], start, cursor[1] if cursor[0] == number else None)

    def draw(number: int, start: int, row: int) -> Line:
        return _inset(block(number, start)[row])

    for number, node in enumerate(nodes):
        for start in range(0, len(indexes := _indexes(node)), layout.across):
            here = enumerate(indexes[start : start + layout.across])
            spots += [Spot((number, index), len(rows), layout.left_of(at)) for at, index in here]
            rows += [partial(draw, number, start, row) for row in range(layout.height_of(node))]
    return _GpuRows(layout.headings(), rows, spots)


def _keys(grid: bool, span_s: float, hidden: int, places: int, width: int) -> Line:
    keys = [("q", "quit"), ("?", "help"), ("t", f"last {span_s / 60:.0f} min")]
    if places > 1:
        keys += [("←↑↓→" if grid else "↑↓", "select"), ("n", "next problem"), ("v", "table" if grid else "grid")]
    more = text(f"{hidden} more", MUTED) if hidden else []
    parts = (text(key, BOLD) + text(f" {does}", MUTED) for key, does in keys)
    return spread(joined_within(parts, width - width_of(more) - 1, "   "), more, width)
