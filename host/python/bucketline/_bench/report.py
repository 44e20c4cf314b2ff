"""The figures of a run, as a table that grows or as JSON at the end."""

import json
import statistics
from collections.abc import Sequence
from typing import Any, TextIO

from .timing import Peer

_ROW = "{:<26}{:<18}{:>9}  {:<20}{:>7}  {:<16}{}"


def summarise(work: str, peers: Sequence[Peer], times: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """The first peer is bucketline. A ratio is taken within a round, where both met the same machine."""
    return [
        {
            "work": work,
            "peer": peer.name,
            "options": peer.options,
            "seconds": _spread(rounds),
            "ratio": _spread([theirs / ours for theirs, ours in zip(rounds, times[0], strict=True)]),
        }
        for peer, rounds in zip(peers, times, strict=True)
    ]


def _spread(rounds: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(rounds), "min": min(rounds), "max": max(rounds), "rounds": rounds}


class Json:
    def __init__(self, setup: dict[str, Any], output: TextIO) -> None:
        self._setup, self._output = setup, output
        self._results: list[dict[str, Any]] = []

    def add(self, results: Sequence[dict[str, Any]]) -> None:
        self._results += results

    def end(self) -> None:
        print(json.dumps({**self._setup, "results": self._results}, indent=2), file=self._output, flush=True)


class Table:
    def __init__(self, setup: dict[str, Any], output: TextIO) -> None:
        self._output = output
        self._say(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in setup.items()) + "\n")
        self._say(_ROW.format("work", "peer", "ms", "range", "ratio", "range", "options"))

    def add(self, results: Sequence[dict[str, Any]]) -> None:
        for number, result in enumerate(results):
            work, ratio = ("", _cells(result["ratio"], 1)) if number else (result["work"], ("", ""))
            options = " ".join(f"{key}={value}" for key, value in result["options"].items())
            self._say(_ROW.format(work, result["peer"], *_cells(result["seconds"], 1000), *ratio, options))

    def end(self) -> None:
        self._say("\nEach figure is the median over the rounds. A ratio above 1 means that bucketline was faster.")

    def _say(self, line: str) -> None:
        print(line.rstrip(" "), file=self._output, flush=True)


def _cells(spread: dict[str, Any], factor: float) -> tuple[str, str]:
    median, least, most = (_three_digits(spread[key] * factor) for key in ("median", "min", "max"))
    return median, f"{least} to {most}"


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:#.3g}"
