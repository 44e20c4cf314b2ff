"""A size in a config."""

import string
from dataclasses import dataclass

MIB = 1 << 20
_UNIT_BYTES = {"": MIB, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmg", 1) for suffix in ("", "b", "ib")
}


@dataclass(frozen=True, order=True)
class Size:
    """A number of bytes, which a config gives as `25` (MiB), `"25MB"` or `"25 MiB"`. The units are powers of 1024."""

    bytes: int

    @classmethod
    def mib(cls, count: float) -> "Size":
        """`count` times 2**20 bytes. A fraction of a byte is dropped."""
        return cls(int(count * MIB))


def read_size(written: object) -> Size | None:
    """None unless it is a size."""
    text = str(written).strip().lower()
    count = text.rstrip(string.ascii_lowercase)
    try:
        exact = float(count) * _UNIT_BYTES[text.removeprefix(count)]
        return Size(int(exact)) if exact >= 0 else None
    except (KeyError, OverflowError, ValueError):
        return None
