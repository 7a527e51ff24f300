"""What one step of the network works on: a row for each token, and where each row's sequence is cached."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wattline.engine.decoding.pages import SCRATCH_PAGE

TILE_QUERIES = 128  # tokens × the heads that share a key, in one tile of a prompt's attention
FIXED_OUTPUTS = 128  # one of the buckets
_SMALL_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


class Span(NamedTuple):
    """Tokens that follow the `start` cached ones of a sequence. The token -1 - i stands for the last step's i-th."""

    tokens: Sequence[int]
    start: int
    pages: "array[int]"


class Batch(NamedTuple):
    """Tensors of int32. The rows that decode come first, then those of prompts, then padding."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    starts: Tensor  # [rows]: where in `tables` the row's sequence begins
    tables: Tensor  # the pages of each sequence, one sequence after another
    tiles: Tensor  # the first row and the count of rows of each tile, in turn
    outputs: Tensor  # the rows that need logits; empty for all
    decoding: int  # rows that attend one by one, and not in tiles


def bucket(rows: int) -> int:
    """Rows are padded to one of few sizes, each of which has its kernels compiled and its graph captured."""
    return next((size for size in _SMALL_BUCKETS if size >= rows), rows + -rows % (64 if rows <= 1024 else 128))


def buckets(most_rows: int) -> list[int]:
    return sorted({bucket(rows) for rows in range(1, most_rows + 1)})


def lay_out(
    decodes: Sequence[Span],
    prompts: Sequence[Span],
    group: int,
    padded: bool,
    into: Tensor | None = None,
    fixed: bool = False,
) -> Batch:
    """Every row of `decodes` gets logits, and the last row of each of `prompts`.

    All goes to the buffer `into` in one copy. Without prompts, the place and size of each part in that buffer depend
    only on the number of rows, so a CUDA graph finds it there again. With `fixed` that holds beside prompts too, for
    up to FIXED_OUTPUTS rows that get logits: every span is then cut into tiles, and empty tiles follow.
    """
    tokens, positions, starts, tiles = (array("i") for _ in range(4))
    tables, tile_rows = array("i", [SCRATCH_PAGE]), max(1, TILE_QUERIES // group)
    decoding = sum(len(span.tokens) for span in decodes)
    outputs = array("i", range(decoding if prompts else 0))
    for span in (*decodes, *prompts):
        begin, end = len(tokens), len(tokens) + len(span.tokens)
        tokens.extend(span.tokens)
        positions.extend(range(span.start, span.start + len(span.tokens)))
        starts.extend([len(tables)] * len(span.tokens))
        tables.extend(span.pages)
        if fixed or begin >= decoding:
            tiles.extend(
                each for first in range(begin, end, tile_rows) for each in (first, min(tile_rows, end - first))
            )
        if begin >= decoding:
            outputs.append(end - 1)
    for part in (tokens, positions, starts, outputs):
        _pad(part, bucket(len(part)) if padded and part else 0)
    if fixed:
        _pad(outputs, min(len(tokens), FIXED_OUTPUTS))
        _pad(tiles, 2 * min(len(tokens), len(tokens) // tile_rows + FIXED_OUTPUTS))

    flat, cuts = array("i"), []
    for part in (tokens, positions, starts, tiles, outputs, tables):
        cuts.append(slice(len(flat), len(flat) + len(part)))
        flat.extend(part)
        flat.extend([0] * (-len(flat) % 4))  # Triton compiles a kernel anew for a pointer off 16 bytes
    whole = torch.frombuffer(flat, dtype=torch.int32)
    if into is not None:
        whole = into[: len(whole)].copy_(whole.pin_memory(), non_blocking=True)
    rows, places, firsts, tiled, wanted, pages = (whole[cut] for cut in cuts)
    return Batch(rows, places, firsts, pages, tiled, wanted, 0 if fixed else decoding if prompts else len(tokens))


def _pad(part: "array[int]", size: int) -> None:
    part.extend([0] * (size - len(part)))
