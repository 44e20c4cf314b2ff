"""A plan, as `DistributedDataParallel.plan` returns it."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bucket:
    parameters: list[str]
    """The names of its parameters."""
    bytes: int
    """The size of their gradients when dense."""
    dtype: str
    layout: str
    """Either "dense" or "sparse"."""
    recipe: dict[str, Any]
    """How it is reduced, with the fields of the dashboard's `plan` route."""
    tail: bool
    """Whether it only lists parameters that have had no gradient yet."""


@dataclass(frozen=True)
class Plan:
    version: int
    bucketing: str
    reduction: str
    buckets: list[Bucket]
    """In launch order."""


def parse_plan(text: str) -> Plan:
    fields = json.loads(text)
    return Plan(**{**fields, "buckets": [Bucket(**bucket) for bucket in fields["buckets"]]})
