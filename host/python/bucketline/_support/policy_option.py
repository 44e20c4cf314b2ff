"""Checks a command's `--bucketing` or `--reduction` before any rank is started."""

import json
from pathlib import Path

from .. import _native
from .._policy import Policy
from .command import UserError
from .environment import parse_policy

_TRIAL_MODEL = json.dumps([{"name": "weight", "shape": [2], "dtype": "float32", "layout": "dense"}])


def checked_policy(text: str, role: str, name: str) -> Policy:
    """`name` is that of the option or the variable that gave `text`."""
    try:
        return _checked(parse_policy(text), role)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{name}: {error}") from None


def _checked(policy: Policy, role: str) -> Policy:
    """A built-in is tried now. A file need be only on the host of rank 0, and may suit only the real model."""
    source = Path(policy._source).expanduser()
    if source.suffix or len(source.parts) > 1 or source.is_file():
        return Policy(source.absolute(), **json.loads(policy._config_json))
    world = json.loads(_native.check_policy(policy._source, policy._config_json, _TRIAL_MODEL, 2))["policy"]["world"]
    if not world.endswith(role):
        raise ValueError(f"{source} is not a {role} policy; give it to --{world.rpartition('-')[2]}")
    return policy
