"""The work that can be measured, and the settings of a run. It needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._native import did_you_mean
from .._support.command import UserError


@dataclass(frozen=True)
class Dense:
    bytes: int


@dataclass(frozen=True)
class Sparse:
    lookups: int
    """On each rank, with repeats."""
    rows: int
    skewed: bool


@dataclass(frozen=True)
class Step:
    model: str


@dataclass(frozen=True)
class Reductions:
    """The built-in reductions beside stock DDP's hooks."""


WORK: dict[str, Dense | Sparse | Step | Reductions] = {
    "dense/4KiB": Dense(4 << 10),
    "dense/64KiB": Dense(64 << 10),
    "dense/1MiB": Dense(1 << 20),
    "dense/25MiB": Dense(25 << 20),
    "dense/100MiB": Dense(100 << 20),
    "sparse/1k-of-1M-skewed": Sparse(1_000, 1_000_000, skewed=True),
    "sparse/100k-of-1M-skewed": Sparse(100_000, 1_000_000, skewed=True),
    "sparse/20k-of-1M": Sparse(20_000, 1_000_000, skewed=False),
    "sparse/100k-of-100k": Sparse(100_000, 100_000, skewed=False),
    "step/wide": Step("wide"),
    "step/deep": Step("deep"),
    "step/convolutional": Step("convolutional"),
    "step/recommender": Step("recommender"),
    "reductions": Reductions(),
}


@dataclass(frozen=True)
class Settings:
    work: list[str]
    """If it is empty, the usual work."""
    device: str
    rounds: int
    turn_s: float
    as_json: bool


def choose(patterns: Sequence[str]) -> list[str]:
    """A pattern is a name in `WORK` or its part before the slash, in any case."""
    meanings = {name: [name] for name in WORK}
    for name in WORK:
        meanings.setdefault(name.partition("/")[0], []).append(name)
    by_lower_case = {pattern.lower(): names for pattern, names in meanings.items()}
    for pattern in patterns:
        if pattern.lower() not in by_lower_case:
            raise UserError(f"there is no work {pattern!r}{did_you_mean(pattern, [*meanings])}; --help lists it all")
    return [*dict.fromkeys(name for pattern in patterns for name in by_lower_case[pattern.lower()])]


def usual_work(hosts: int) -> list[str]:
    """Compression cannot pay on one host."""
    return [name for name, work in WORK.items() if hosts > 1 or not isinstance(work, Reductions)]
