"""The figures of a run, as a table that grows or as JSON at the end."""

import json
import statistics
from collections.abc import Sequence
from typing import Any, TextIO

from .advice import STOCK
from .timing import Peer

_ROW = "{:<26}{:<18}{:>9}  {:<20}{:>7}  {:<16}{}"
_REDUCTION_ROW = "{:<44}{:>9}  {:<20}{:>7}  {:<16}{}"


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
        self._advice: dict[str, Any] = {}

    def add(self, results: Sequence[dict[str, Any]]) -> None:
        self._results += results

    def add_reductions(self, results: Sequence[dict[str, Any]], advice: dict[str, str]) -> None:
        self.add(results)
        self._advice = {"advice": advice}

    def end(self) -> None:
        report = {**self._setup, "results": self._results, **self._advice}
        print(json.dumps(report, indent=2), file=self._output, flush=True)


class Table:
    def __init__(self, setup: dict[str, Any], output: TextIO) -> None:
        self._output = output
        self._say(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in setup.items()) + "\n")
        self._has_rows = False
        self._reductions: list[str] = []

    def add(self, results: Sequence[dict[str, Any]]) -> None:
        if not self._has_rows:
            self._say(_ROW.format("work", "peer", "ms", "range", "ratio", "range", "options"))
            self._has_rows = True
        for number, result in enumerate(results):
            work, ratio = ("", _cells(result["ratio"], 1)) if number else (result["work"], ("", ""))
            options = " ".join(f"{key}={value}" for key, value in result["options"].items())
            self._say(_ROW.format(work, result["peer"], *_cells(result["seconds"], 1000), *ratio, options))

    def add_reductions(self, results: Sequence[dict[str, Any]], advice: dict[str, str]) -> None:
        """They have other columns, so they come last."""
        stock, lines = next(result for result in results if result["peer"] == STOCK), self._reductions
        lines.append(_REDUCTION_ROW.format("reduction", "ms", "range", "gain", "range", "held-out loss"))
        for result in results:
            times = zip(stock["seconds"]["rounds"], result["seconds"]["rounds"], strict=True)
            gain = _cells(_spread([theirs / own for theirs, own in times]), 1)
            loss = f"{result['loss']:.3f} ({result['loss'] / stock['loss'] - 1:+.1%})"
            lines.append(_REDUCTION_ROW.format(result["peer"], *_cells(result["seconds"], 1000), *gain, loss))
        lines += ["", f"A gain is {STOCK}'s time over the reduction's, for a small transformer.", advice["text"]]
        lines.append("A model that computes longer for each parameter gains less, and a longer run can lose more.")

    def end(self) -> None:
        if self._has_rows:
            self._say("\nEach figure is the median over the rounds. A ratio above 1 means that bucketline was faster.")
        if self._reductions:
            self._say("\n" * self._has_rows + "\n".join(self._reductions))

    def _say(self, line: str) -> None:
        print(line.rstrip(" "), file=self._output, flush=True)


def _cells(spread: dict[str, Any], factor: float) -> tuple[str, str]:
    median, least, most = (_three_digits(spread[key] * factor) for key in ("median", "min", "max"))
    return median, f"{least} to {most}"


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:#.3g}"
