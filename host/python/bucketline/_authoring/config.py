"""A policy's config, from `--config` and `--set`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from .._support.command import UserError

_LONGEST_FILE = 1 << 20


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError for anything but plain JSON."""
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _parse_whole(given: str) -> Any:
    if given.lstrip().startswith(("{", "[")):
        try:
            return parse_json(given)
        except ValueError as error:
            raise UserError(f"--config is not JSON ({error}); quote it, as in --config '{{\"cap_mb\": 5}}'") from None
    try:
        with open(given, "rb") as file:
            saved = file.read(_LONGEST_FILE + 1)
    except FileNotFoundError:
        raise UserError(f"--config {given} is neither a file nor a JSON object, such as '{{\"cap_mb\": 5}}'") from None
    if len(saved) > _LONGEST_FILE:
        raise UserError(f"{given} is longer than the limit of {_LONGEST_FILE >> 20} MiB for a config")
    try:
        return parse_json(saved)
    except ValueError as error:
        raise UserError(f"{given} is not JSON in UTF-8, UTF-16 or UTF-32: {error}") from None


def read_config(whole: str | None, settings: Sequence[str]) -> dict[str, Any]:
    config = {} if whole is None else _parse_whole(whole)
    if not isinstance(config, dict):
        raise UserError("--config must be a JSON object, such as '{\"cap_mb\": 5}'")
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise UserError(f"--set takes KEY=VALUE, such as cap_mb=5, not {setting!r}")
        try:
            config[key] = parse_json(value)
        except ValueError:
            config[key] = value
    return config
