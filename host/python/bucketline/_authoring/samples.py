"""The models that a policy is checked against, as lists of parameters in model order."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._native import did_you_mean
from .._support.command import UserError
from .config import parse_json

Parameter = dict[str, Any]

_LONGEST_FILE = 64 << 20
_RECORD_OPENING = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"bucketline_record"')


def _parameter(name: str, *shape: int, dtype: str = "float32", layout: str = "dense") -> Parameter:
    return {"name": name, "shape": list(shape), "dtype": dtype, "layout": layout}


def _layer(name: str, *shape: int, dtype: str = "float32") -> Iterator[Parameter]:
    yield _parameter(f"{name}.weight", *shape, dtype=dtype)
    yield _parameter(f"{name}.bias", shape[0], dtype=dtype)


def _transformer(matrices: str = "float32") -> Iterator[Parameter]:
    width = 512
    yield _parameter("tokens.weight", 16_000, width, dtype=matrices)
    for block in range(6):
        yield from _layer(f"blocks.{block}.norm1", width)
        yield from _layer(f"blocks.{block}.attention.qkv", 3 * width, width, dtype=matrices)
        yield from _layer(f"blocks.{block}.attention.out", width, width, dtype=matrices)
        yield from _layer(f"blocks.{block}.norm2", width)
        yield from _layer(f"blocks.{block}.mlp.up", 4 * width, width, dtype=matrices)
        yield from _layer(f"blocks.{block}.mlp.down", width, 4 * width, dtype=matrices)
    yield from _layer("norm", width)
    yield _parameter("head.weight", 16_000, width, dtype=matrices)


def _recommender() -> Iterator[Parameter]:
    for table, rows in {"users": 200_000, "items": 50_000, "shops": 2_000, "countries": 200}.items():
        yield _parameter(f"tables.{table}.weight", rows, 64, layout="sparse")
    for number, shape in enumerate([(1024, 256), (512, 1024), (256, 512), (1, 256)]):
        yield from _layer(f"mlp.{number}", *shape)


SAMPLES: dict[str, Callable[[], Iterator[Parameter]]] = {
    "transformer": _transformer,
    "mixed-precision": lambda: _transformer(matrices="bfloat16"),
    "recommender": _recommender,
}


def read_model(source: str) -> list[Any]:
    """A sample by its name, or a saved model or a run record by its path. The host checks the entries."""
    if source in SAMPLES:
        return list(SAMPLES[source]())
    try:
        with Path(source).open("rb") as file:
            saved = file.read(_LONGEST_FILE + 1)
    except FileNotFoundError:
        known = ", ".join(SAMPLES)
        raise UserError(
            f"--model {source}{did_you_mean(source, [*SAMPLES])} is neither a file nor one of {known}"
        ) from None
    if _RECORD_OPENING.match(saved):
        return _recorded(source)
    if len(saved) > _LONGEST_FILE:
        raise UserError(f"{source} is longer than {_LONGEST_FILE >> 20} MiB; save the parameters' shapes, not values")
    expected = 'a JSON list of {"name", "shape", "dtype", "layout"}, one for each parameter, or be a run record'
    try:
        parameters = parse_json(saved)
    except ValueError as error:
        raise UserError(f"{source} is not JSON ({error}); it must hold {expected}") from None
    if not isinstance(parameters, list) or not parameters:
        raise UserError(f"{source} must hold {expected}")
    return parameters


def _recorded(path: str) -> list[Any]:
    try:
        parameters: list[Any] = json.loads(_native.recorded_parameters(path))
    except RuntimeError as error:
        raise UserError(str(error)) from None
    return parameters
