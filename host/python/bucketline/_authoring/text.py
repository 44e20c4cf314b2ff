"""Text for a terminal."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._support.command import printable


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def say_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def config_keys(schema: Any) -> Mapping[str, Any]:
    """The properties of a guest's schema, which may be any JSON at all."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
