"""The options that a job can be given through its environment. It needs no PyTorch."""

import json
import os
import re
from typing import Any

from .._policy import Policy

BUCKETING, REDUCTION = "BUCKETLINE_BUCKETING", "BUCKETLINE_REDUCTION"
DASHBOARD, RECORD = "BUCKETLINE_DASHBOARD", "BUCKETLINE_RECORD"
# A path may have a colon of its own.
_WITH_CONFIG = re.compile(r"(.*?):(\{.*|[\w-]+(?:=.*)?)", re.DOTALL)


def read(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def read_policy(variable: str) -> Policy | None:
    if (text := read(variable)) is None:
        return None
    try:
        return parse_policy(text)
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def parse_policy(text: str) -> Policy:
    """From a name or a path, which may be followed by `:KEY=VALUE,KEY=VALUE` or by a colon and a JSON object."""
    source, config = found.groups() if (found := _WITH_CONFIG.fullmatch(text)) else (text, "{}")
    if not source:
        raise ValueError(f"expected a policy's name or path, as in quantize:bits=4, not {text!r}")
    if not config.startswith("{"):
        return Policy(source, **dict(map(_parse_setting, config.split(","))))
    try:
        return Policy(source, **json.loads(config))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the config of {source} is not JSON ({error}); put the whole in single quotes") from None


def format_policy(policy: Policy) -> str:
    return f"{policy._source}:{policy._config_json}"


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    if not key or not equals:
        raise ValueError(
            f"expected KEY=VALUE, not {setting!r}; give a config with a list as JSON, as in 'NAME:{{\"KEY\": [1, 2]}}'"
        )
    try:
        return key.strip(), json.loads(value)
    except (json.JSONDecodeError, RecursionError):
        return key.strip(), value
