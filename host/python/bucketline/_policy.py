"""A policy, as a user names it."""

import json
import os
from typing import Any


class Policy:
    """A built-in policy's name or the path of a `.wasm` component, with its config.

    Only rank 0 reads the file. For example: `Policy("size-cap", cap_mb=5)`, or `Policy("mine.wasm")`.
    """

    def __init__(self, source: str | os.PathLike[str], /, **config: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"a policy is a name, a path or a bucketline.Policy, not {type(source).__name__}")
        self._source = os.fspath(source)
        try:
            self._config_json = json.dumps(config, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the config of the policy {self._source!r} must be plain JSON: {error}") from None

    def __repr__(self) -> str:
        keys = "".join(f", {key}={value!r}" for key, value in json.loads(self._config_json).items())
        return f"Policy({self._source!r}{keys})"


PolicyLike = Policy | str | os.PathLike[str]


def as_policy(policy: PolicyLike) -> Policy:
    return policy if isinstance(policy, Policy) else Policy(policy)
