"""A policy's config, from `--config` and `--set`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from .errors import UserError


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


def read_config(whole: str | None, settings: Sequence[str]) -> dict[str, Any]:
    try:
        config = {} if whole is None else parse_json(whole)
    except ValueError as error:
        raise UserError(f"--config is not JSON ({error}); quote it, as in --config '{{\"cap_mb\": 5}}'") from None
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
