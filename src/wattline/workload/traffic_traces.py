"""Traces with a row for each request: Azure's CSV, Mooncake's JSON Lines, and users' own tables."""

import functools
import itertools
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from wattline.core.errors import UserError
from wattline.core.files import parse_json
from wattline.core.tables import SECONDS, Column, Table, name_key, parse_table
from wattline.workload.traffic import MAX_REQUESTS, MAX_TOKENS, Counts, Prefixes, Traffic

TIME_NAMES = (
    *("timestamp", "arrival_s", "time", "date_time", "arrival", "arrival_time", "arrived_at", "request_time"),
    *("start_time", "started_at", "start", "created_at", "created", "ts", "t", "date"),
)
INPUT_NAMES = (
    *("input_tokens", "prompt_tokens", "ContextTokens", "input_length", "request_tokens", "num_prefill_tokens"),
    *("input_len", "prompt_length", "prompt_len", "tokens_in", "in_tokens", "isl", "input", "prompt"),
)
OUTPUT_NAMES = (
    *("output_tokens", "completion_tokens", "GeneratedTokens", "output_length", "response_tokens"),
    *("num_decode_tokens", "generation_tokens", "output_len", "completion_length", "response_length"),
    *("tokens_out", "out_tokens", "osl", "output", "completion", "response"),
)
_TIME_NAMES = (*TIME_NAMES, *(f"{name}_{unit}" for name in TIME_NAMES for unit in SECONDS))
_TOKEN_UNITS = {"tokens": 1.0, "token": 1.0, "tok": 1.0}
_MIXER = 0x5851F42D4C957F2D  # any large odd number: products wrap around
_BLOCK_TOKENS = (512, 16, 32, 64, 128, 256, 1024, 2048, 8, 4, 1)  # Mooncake's comes first, to win a tie


def trace_from_table(text: str, where: object, timed: bool = True) -> Traffic:
    """Without `timed`, only the lengths are read, and every request arrives at 0."""
    return _trace(parse_table(text, where), None, timed)


def trace_from_json(text: str, where: object, timed: bool = True) -> Traffic:
    """One JSON object a line, or a list of them. Keys are named as a table's columns are."""
    import pyarrow as pa

    records, rows, warnings = _records(text, where)
    key = functools.cache(name_key)
    wanted = set(map(name_key, (*_TIME_NAMES, *INPUT_NAMES, *OUTPUT_NAMES, "hash_ids")))
    names: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise UserError(f"{where}, row {rows[index]}: a request must be a JSON object, with its time and lengths")
        usage = record.get("usage")  # where an OpenAI-compatible server's replies keep their lengths
        for name, value in (record | usage if isinstance(usage, dict) else record).items():
            if key(name) not in values and (key(name) in wanted or len(values) < 12):
                names[key(name)], values[key(name)] = name, [None] * len(records)
            if key(name) in values:
                values[key(name)][index] = value
    blocks = values.pop(name_key("hash_ids"), None)
    if not values:
        raise UserError(f"{where} holds no requests; each needs a timestamp, an input_length and an output_length")
    cells = [pa.array(["" if cell is None else str(cell).strip() for cell in column]) for column in values.values()]
    table = Table(where, [names[name] for name in values], cells, np.array(rows))
    table.warnings += warnings
    return _trace(table, blocks, timed)


def _records(text: str, where: object) -> tuple[list[Any], list[int], list[str]]:
    if text.lstrip().startswith("["):
        listed = parse_json(text, where)
        return listed, list(range(1, len(listed) + 1)), []
    records: list[Any] = []
    rows: list[int] = []
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        if (line := line.strip().removesuffix(",")) and not line.startswith(("#", "//", "```")):
            try:
                records.append(msgspec.json.decode(line))
            except (msgspec.DecodeError, RecursionError) as error:
                if records and number == len(lines) and not line.endswith("}"):
                    return records, rows, [f"{where}, row {number}: the last row is cut short, and was skipped"]
                raise UserError(f"{where}, row {number}: {error}; each line must be one whole JSON object") from None
            rows.append(number)
    return records, rows, []


def _trace(table: Table, blocks: list[Any] | None, timed: bool) -> Traffic:
    if len(table) > MAX_REQUESTS:
        raise UserError(f"{table.where} has more than the limit of {MAX_REQUESTS:,} requests; keep its busiest hours")
    inputs, outputs = (_tokens(table, table.require(*names)) for names in (INPUT_NAMES, OUTPUT_NAMES))
    time_s = _times_s(table, blocks is not None) if timed else np.zeros(len(table))
    order = _order(time_s, inputs, outputs)
    arrival_s = _arrivals_s(table, time_s[order]) if timed else time_s
    prefixes = _prefixes(table, blocks, inputs) if blocks else None
    return Traffic(
        arrival_s,
        inputs[order],
        outputs[order],
        prefixes and prefixes.take(order),
        source=str(table.where),
        warnings=tuple(table.warnings),
    )


def _order(time_s: NDArray[np.float64], inputs: Counts, outputs: Counts) -> NDArray[np.intp]:
    """By time. Requests of one instant go by a hash of their lengths, so that the order of the rows never matters."""
    shuffle = (inputs * _MIXER + outputs) * _MIXER
    order: NDArray[np.intp] = np.lexsort((shuffle, time_s))
    again = np.append(False, (np.diff(time_s[order]) == 0) & (np.diff(shuffle[order]) == 0))
    if not again.any():
        return order
    # Each repeat of the same lengths gets another hash, or all the long requests would come in one false burst.
    places = np.arange(len(order))
    repeat = places - np.maximum.accumulate(np.where(again, 0, places))
    mixed: NDArray[np.intp] = np.lexsort((shuffle[order] + repeat**2 * _MIXER, time_s[order]))
    return order[mixed]


def _tokens(table: Table, column: Column) -> Counts:
    tokens = table.numbers(column, _TOKEN_UNITS, whole=True)
    table.refuse(column, np.isnan(tokens), "is missing; fill in the number of tokens, or remove the row")
    table.refuse(column, tokens < 0, "is negative; a length is a count of tokens")
    table.refuse(column, tokens > MAX_TOKENS, f"is above the limit of {MAX_TOKENS:,} tokens")
    table.refuse(column, tokens != np.rint(tokens), "is not a whole number of tokens")
    if zeros := np.count_nonzero(tokens == 0):
        row = table.rows[np.argmin(tokens)]
        table.warnings.append(f"{table.where}: {column.name} is 0 in {zeros:,} rows, from row {row}, and counts as 1")
    return np.maximum(tokens, 1).astype(np.int64)


def _times_s(table: Table, has_blocks: bool) -> NDArray[np.float64]:
    if table.find(*_TIME_NAMES) is None and table.has_header:
        raise UserError(
            f"{table.where} has no column of times, such as timestamp or arrival_s; "
            "add one, or give the load with --rate or --concurrency"
        )
    column = table.require(*_TIME_NAMES)
    mooncake = name_key(column.name) == "timestamp" and table.find("input_length") is not None
    time_s = table.times_s(column, assume_unit="ms" if mooncake else None)
    table.refuse(column, np.isnan(time_s), "is missing; fill in when the request arrived, or remove the row")
    table.refuse(column, np.abs(time_s) > 1e11, "is too far from now to be a request's time")
    if (
        mooncake
        and not column.unit
        and time_s.max() < 1e6
        and (not has_blocks or (np.round(time_s * 1e3, 6) % 1).any())
    ):
        table.warnings.append(
            f"{table.where}: timestamp was read in milliseconds, as in Mooncake's traces; for seconds, name it time_s"
        )
    day = table.find("date")
    if day is not None and day != column and time_s.max() < 1e9:  # a spreadsheet's date and time, in two columns
        day_s = table.times_s(day)
        table.refuse(day, np.isnan(day_s), "is missing; fill in the date, or remove the row")
        if day_s.max() < 1e8:  # bare numbers, which are a spreadsheet's count of days if anything
            table.refuse(day, (day_s < 36526) | (day_s > 73050), "is not a date; write it as 2024-01-31")
            day_s = (np.floor(day_s) - 25569) * 86400
        return day_s + time_s % 86400
    return time_s


def _arrivals_s(table: Table, time_s: NDArray[np.float64]) -> NDArray[np.float64]:
    arrival_s: NDArray[np.float64] = np.round(time_s - time_s[0], 6)
    instants, first, together = np.unique(arrival_s, return_index=True, return_counts=True)
    tick_s = next((tick for tick in (3600, 60, 1) if not (time_s % tick).any()), None)
    if tick_s and time_s[0] > 1e9 and len(instants) < len(arrival_s):  # a clock's readings, cut to whole ticks
        place = np.arange(len(arrival_s)) - np.repeat(first, together)
        arrival_s = arrival_s + tick_s * place / np.repeat(together, together)
        tick = {1: "second", 60: "minute", 3600: "hour"}[tick_s]
        table.warnings.append(f"{table.where}: times are cut to the {tick}, so requests are spread evenly over each")
    elif len(instants) == 1 and len(arrival_s) > 1:
        table.warnings.append(f"{table.where}: all requests arrive at the same time")
    if len(instants) > 20 and (gap_s := np.diff(instants).max()) > 0.9 * instants[-1]:
        table.warnings.append(f"{table.where}: one gap of {gap_s:,.0f} s is most of the trace; is a time mistyped?")
    return arrival_s


def _prefixes(table: Table, blocks: list[Any], inputs: Counts) -> Prefixes | None:
    blocks = [[] if ids is None else ids for ids in blocks]
    numbers: dict[str, int] = {}
    for row, ids in zip(table.rows, blocks, strict=True):
        if not isinstance(ids, list):
            raise UserError(f"{table.where}, row {row}: hash_ids must be a list of block ids")
    every = map(str, itertools.chain.from_iterable(blocks))  # hashes may be text, or wider than 64 bits
    ids = np.fromiter((numbers.setdefault(block, len(numbers)) for block in every), dtype=np.int64)
    sizes = np.fromiter(map(len, blocks), dtype=np.int64)
    if not len(ids):
        return None
    fits = {tokens: np.mean(np.abs(sizes - inputs / tokens)[sizes > 0] < 1) for tokens in _BLOCK_TOKENS}
    block_tokens = max(fits, key=fits.__getitem__)
    if fits[block_tokens] < 0.9:
        table.warnings.append(f"{table.where}: hash_ids fit no one block size, so no prefix is reused")
        return None
    return Prefixes(block_tokens, ids, np.concatenate([[0], np.cumsum(sizes)]))
