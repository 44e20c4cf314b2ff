"""What the wrapper's arguments mean for the reducer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._policy import Policy, PolicyLike, as_policy
from .._support import environment
from .._support.address import dashboard_address
from .._support.switches import parse_switch
from .nonfinite import Action, checked_action


@dataclass(frozen=True)
class Settings:
    model_name: str
    bucketing: Policy
    reduction: Policy
    reduction_was_chosen: bool
    dashboard: str | None
    record: str | None
    in_place: bool
    retain_buffers: bool
    finds_unused: bool
    is_static: bool
    check_replicas: bool
    on_nonfinite: Action
    groups: list[list[str]] | None = None
    """Only between a sharded model's replicas: the names in each of its groups, which are then the buckets."""


def settle(
    stock: Mapping[str, Any],
    bucketing: PolicyLike | None,
    reduction: PolicyLike | None,
    dashboard: bool | str | None,
    record: str | os.PathLike[str] | None,
    check_replicas: bool | None,
    on_nonfinite: Action,
) -> Settings:
    """`stock` holds the arguments that the wrapper shares with PyTorch's."""
    reduction = environment.read_policy(environment.REDUCTION) if reduction is None else reduction
    return Settings(
        model_name=type(stock["module"]).__name__,
        bucketing=_bucketing(stock, bucketing),
        reduction=as_policy("mean" if reduction is None else reduction),
        reduction_was_chosen=reduction is not None,
        dashboard=dashboard_address(dashboard),
        record=record_path(record),
        in_place=bool(stock.get("gradient_as_bucket_view")),
        retain_buffers=not stock.get("lazy_bucket_allocation"),
        finds_unused=bool(stock.get("find_unused_parameters")),
        is_static=bool(stock.get("static_graph")),
        check_replicas=_checks_replicas(check_replicas),
        on_nonfinite=checked_action(on_nonfinite),
    )


def _checks_replicas(given: bool | None) -> bool:
    if given is None:
        text = os.environ.get("BUCKETLINE_CHECK_REPLICAS", "").strip() or "1"
        if (is_on := parse_switch(text)) is None:
            raise ValueError(f"BUCKETLINE_CHECK_REPLICAS must be 1 or 0, not {text!r}")
        return is_on
    if not isinstance(given, bool):
        raise TypeError(f"check_replicas must be True or False, not {given!r}")
    return given


def _wants_fixed_buckets(stock: Mapping[str, Any]) -> bool:
    # NCCL's order of summation and a custom guest's chunks follow the buckets, which `auto` takes from timings.
    if torch.are_deterministic_algorithms_enabled():
        return True
    # On a device, a bucket's gradients move into it when it is full, so a large one would save no memory.
    return bool(stock.get("gradient_as_bucket_view")) and any(each.is_cuda for each in stock["module"].parameters())


def _bucketing(stock: Mapping[str, Any], bucketing: PolicyLike | None) -> Policy:
    # It goes over a cap, which a script written for PyTorch's wrapper may give.
    if bucketing is None and (chosen := environment.read_policy(environment.BUCKETING)):
        return chosen
    caps: dict[str, Any] = {}
    if stock.get("bucket_cap_mb") is not None:
        caps["cap_mb"] = _cap(stock["bucket_cap_mb"])
    if stock.get("bucket_cap_mb_list"):
        caps["cap_mb_list"] = [_cap(cap) for cap in stock["bucket_cap_mb_list"]]
    if bucketing is None and not caps and not _wants_fixed_buckets(stock):
        return Policy("auto")
    if bucketing is None or bucketing == "size-cap":
        return Policy("size-cap", **caps)
    if caps:
        raise ValueError(
            f"bucket_cap_mb and bucket_cap_mb_list select the policy 'size-cap', so they cannot go with "
            f"bucketing={bucketing!r}; put the size in that policy's config"
        )
    return as_policy(bucketing)


def _cap(given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        raise ValueError(
            f"a bucket's cap must be a number of MiB, not {given!r}; for a size with a unit, pass "
            f"bucketing=bucketline.Policy('size-cap', cap_mb='5 MB')"
        ) from None


def record_path(record: str | os.PathLike[str] | None) -> str | None:
    if record is None and (record := environment.read(environment.RECORD)) is None:
        return None
    if not isinstance(record, str | os.PathLike):
        raise TypeError(f"record must be a path such as 'run.jsonl', or None, not {record!r}")
    if not os.fspath(record):
        raise ValueError("record is empty; give a path such as 'run.jsonl', or None")
    return os.path.expanduser(os.fsdecode(record))
