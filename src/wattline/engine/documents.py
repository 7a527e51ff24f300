"""Users' files of text and of JSON records. Nothing here needs PyTorch."""

import re
from pathlib import Path
from typing import Any

from wattline.core.errors import UserError
from wattline.core.files import parse_json, read_text

LIMIT_MIB = 256
_OPENS_A_RECORD = re.compile(r'\s*(?:\[\s*)?\{\s*"')


def read_document(path: Path) -> str:
    """With plain line ends."""
    text = read_text(path, LIMIT_MIB).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text or text.count("\ufffd") > len(text) / 20:
        raise UserError(f"{path} is not text in UTF-8; give plain text or JSON Lines, unpacked")
    return text


def holds_json(text: str, path: Path) -> bool:
    """By its name, or by how it starts, as a pipe has no telling name."""
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(_OPENS_A_RECORD.match(text))


def numbered_lines(text: str) -> dict[int, str]:
    """Those that are not blank."""
    return {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def json_records(text: str, path: Path) -> tuple[str, dict[int, Any]]:
    """What the records are counted in, and each by its number: a list's items, one value, or a value a line."""
    try:
        whole = parse_json(text, path)
    except UserError:
        lines = numbered_lines(text)
        if next(iter(lines.values()), "") in ("[", "{"):  # one value over many lines
            raise
        return "line", {number: parse_json(line, f"{path}, line {number},") for number, line in lines.items()}
    return ("item", dict(enumerate(whole, 1))) if isinstance(whole, list) else ("line", {1: whole})
