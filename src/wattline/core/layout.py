"""Where a table lies in its text: the separator, the header and the rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from wattline.core.cells import Cells, Flags, matches
from wattline.core.errors import UserError
from wattline.core.files import LIMIT_LINE_MIB, MIB

HEAD_ROWS = 100  # the header must be among these
MAX_COLUMNS, MAX_CELLS = 2000, 50_000_000
MAX_RAGGED_ROWS = 200_000
_HEAD_CHARS = 2**19
_SEPARATORS = "\t;|,"  # the comma is last because it also occurs inside numbers
_VALUE = re.compile(r"[-+−$€£.]?\d|\w{3,9},? .*\d:\d\d")
_ABSENT = re.compile(r"\[?#?n/a\]?|nan|null|[-+]?inf(inity)?", re.IGNORECASE)  # in a row of data, never in a header
_UNIT = re.compile(r"[\[(].*[\])]|(?![-+]?inf$|nan$).{0,4}|tokens|seconds|bytes|watts|count", re.IGNORECASE)


class CellGrid(NamedTuple):
    header: list[str]  # empty where the table has none
    columns: list[Cells]
    rows: NDArray[np.int64]  # each row's number in the file, from 1
    separator: str
    ragged: list[tuple[int, str]]  # the number and text of each row with too few or too many cells


def split_grid(text: str, where: object, headed: bool, pad: bool, limited: bool) -> CellGrid:
    """A table's cells, without titles, comments, empty rows, repeated headers and totals."""
    reach = LIMIT_LINE_MIB * MIB
    if any(text.find("\n", at, at + reach) < 0 for at in range(0, len(text) - reach, reach // 2)):
        raise UserError(f"{where} has a line longer than the limit of {LIMIT_LINE_MIB} MiB")
    head = text[:_HEAD_CHARS]
    separator = _find_separator(head)
    top = _records(head, separator)
    header, start = _find_header(top, headed)
    width = _usual_width(top[start:]) or len(header)
    if header and not len(header) <= width <= len(header) + 1:  # one more is a separator that ends each row
        width = len(header)
    if width == 0:
        raise UserError(f"{where} is empty: it has no header and no rows")
    if width > MAX_COLUMNS:
        raise UserError(f"{where} has {width:,} columns, more than the limit of {MAX_COLUMNS:,}")
    if limited and width * text.count("\n") > MAX_CELLS:
        raise UserError(
            f"{where} has more than the limit of {MAX_CELLS:,} cells; keep the rows and columns that matter"
        )
    columns, rows, ragged = _read_rows(text, separator, width, where, pad)
    keep = (rows > start) & ~_is_filler(columns, top[start - 1] if header else [], header)
    if not keep.all():
        columns, rows = [column.filter(keep) for column in columns], rows[keep]
    return CellGrid(header, columns, rows, separator, [row for row in ragged if row[0] > start])


def _records(text: str, separator: str) -> list[list[str]]:
    """The first rows, with comments emptied and cells trimmed."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        records = [[cell.strip() for cell in row] for row in itertools.islice(reader, HEAD_ROWS)]
    except csv.Error:
        return []
    return [row if any(row) and not re.match(r"#(\s|#|$)|sep=|```", row[0]) else [] for row in records]


def _usual_width(records: list[list[str]]) -> int:
    counts = Counter(len(row) for row in records if row)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_separator(head: str) -> str:
    def rows_split(separator: str) -> int:
        records = _records(head, separator)
        width = _usual_width(records)
        return sum(len(row) == width for row in records) if width > 1 else 0

    counts = {separator: rows_split(separator) for separator in _SEPARATORS if separator in head}
    best = max(counts, key=counts.__getitem__, default=",")
    if best == "," and all(len(row) == 1 for row in [row for row in _records(head, ",") if row][:1]):
        values = [line for line in head.splitlines()[:HEAD_ROWS] if _VALUE.match(line)]
        if values and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in values):
            return ";"  # one column, with decimal commas
    return best


def _find_header(top: list[list[str]], headed: bool) -> tuple[list[str], int]:
    """The column names, and how many rows come before the data."""
    filled = [sum(map(bool, row)) for row in top]
    usual = max(Counter(count for count in filled if count).most_common(1), default=(0, 0))[0]
    is_data = [2 * count > usual and any(map(_VALUE.match, row)) for row, count in zip(top, filled, strict=True)]
    for number, row in enumerate(top[:-1]):  # "Exported, 2024-01-31" above a header of at least its width
        below = next((later for later in range(number + 1, len(top)) if filled[later]), number)
        if is_data[number] and not is_data[below] and filled[below] >= max(filled[number], usual) and row[0]:
            is_data[number] = bool(_VALUE.match(row[0])) or any(is_data[:number])
    if not any(is_data):  # nothing but text: the header is the first full row
        first = next((number for number, count in enumerate(filled) if count >= usual > 0), None)
        return (top[first], first + 1) if first is not None and headed else ([], 0)
    start = is_data.index(True)
    above = [number for number in range(start) if 2 * filled[number] > usual]
    if not above:
        return [], start
    start = next((number for number in above[1:] if any(map(_ABSENT.fullmatch, top[number]))), start)
    above = [number for number in above if number < start]
    at = max(above, key=lambda number: (not all(map(_UNIT.fullmatch, top[number])), filled[number], -number))
    header = top[at]
    if at + 1 < start and top[at + 1] and top[at + 1] != header and all(map(_UNIT.fullmatch, top[at + 1])):
        units = [unit.strip("[]()-") for unit in top[at + 1]] + [""] * len(header)
        return [f"{name} [{unit}]" if unit else name for name, unit in zip(header, units, strict=False)], at + 2
    return header, at + 1


def _read_rows(
    text: str, separator: str, width: int, where: object, pad: bool
) -> tuple[list[Cells], NDArray[np.int64], list[tuple[int, str]]]:
    odd: list[tuple[int, str]] = []

    def set_aside(row: Any) -> str:
        odd.append((row.number, row.text))
        return "skip" if len(odd) <= MAX_RAGGED_ROWS else "error"

    names = [str(column) for column in range(width)]
    data = text.encode()
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            # Arrow numbers the rows only when it reads them in one thread.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values='"' in text,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        cause = f"from row {odd[0][0]} on, many rows do not have {width} cells" if odd else "a quote is never closed"
        raise UserError(f"{where} is not a table: {cause}") from None
    rows = np.delete(np.arange(1, parsed.num_rows + len(odd) + 1), [number - 1 for number, _ in odd])
    mended, ragged = _mend(odd, separator, width, pad)
    if mended:
        parsed = pa.concat_tables([parsed, pa.table(list(zip(*mended.values(), strict=True)), schema=parsed.schema)])
        rows = np.concatenate([rows, list(mended)])
        order = np.argsort(rows)
        parsed, rows = parsed.take(order), rows[order]
    padding = ' \t\xa0"' if f'{separator} "' in text else " \t\xa0"  # Arrow keeps quotes that follow a space
    return [pc.utf8_trim(column.combine_chunks(), padding) for column in parsed.columns], rows, ragged


def _mend(
    odd: list[tuple[int, str]], separator: str, width: int, pad: bool
) -> tuple[dict[int, list[str]], list[tuple[int, str]]]:
    """Sort rows of another width into those that only seem so, and those that are ragged."""
    mended, ragged = {}, []
    for number, line in odd:
        cells = next(iter(_records(line, separator)), None)
        if cells and (pad or len(cells) >= width) and not any(cells[width:]):
            mended[number] = (cells + [""] * width)[:width]
        elif cells != []:
            ragged.append((number, line))
    return mended, ragged


def _is_filler(columns: list[Cells], last_above: Sequence[str], header: Sequence[str]) -> Flags:
    def equal(cells: Sequence[str]) -> Flags:
        same = np.ones(len(columns[0]), dtype=bool)
        for column, cell in zip(columns, cells, strict=False):
            same &= np.asarray(pc.or_(pc.equal(column, cell), pc.equal(column, f"\ufeff{cell}")), dtype=bool)
            if not same.any():
                break
        return same

    filler: Flags = equal([""] * len(columns)) | np.asarray(pc.starts_with(columns[0], "# "), dtype=bool)
    if header:
        filler |= equal(last_above)
        if header != last_above:
            filler |= equal([name.rsplit(" [", 1)[0] for name in header])
    last = np.flatnonzero(~filler)[-1:]
    filler[last] |= matches(columns[0].take(last), r"(?i)^((grand )?totals?|sum):?$")
    return filler
