"""What the wrapper's arguments mean for the reducer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._address import dashboard_address
from ._policy import Policy, PolicyLike, as_policy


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
    overlaps_on_device: bool


def settle(
    stock: Mapping[str, Any],
    bucketing: PolicyLike | None,
    reduction: PolicyLike | None,
    dashboard: bool | str | None,
    record: str | os.PathLike[str] | None,
) -> Settings:
    """`stock` holds the arguments that the wrapper shares with PyTorch's."""
    return Settings(
        model_name=type(stock["module"]).__name__,
        bucketing=_bucketing(stock, bucketing),
        reduction=as_policy("mean" if reduction is None else reduction),
        reduction_was_chosen=reduction is not None,
        dashboard=dashboard_address(dashboard),
        record=_record_path(record),
        in_place=bool(stock.get("gradient_as_bucket_view")),
        retain_buffers=not stock.get("lazy_bucket_allocation"),
        overlaps_on_device=_may_overlap_on_device(stock),
    )


def _may_overlap_on_device(stock: Mapping[str, Any]) -> bool:
    """Ranks that use different parameters would launch buckets at different points among backward's own NCCL
    collectives, and their devices could then wait for each other."""
    has_collectives = any(isinstance(layer, nn.SyncBatchNorm) for layer in stock["module"].modules())
    return bool(stock.get("static_graph")) or not (has_collectives or stock.get("find_unused_parameters"))


def _bucketing(stock: Mapping[str, Any], bucketing: PolicyLike | None) -> Policy:
    caps: dict[str, Any] = {}
    if stock.get("bucket_cap_mb") is not None:
        caps["cap_mb"] = _cap(stock["bucket_cap_mb"])
    if stock.get("bucket_cap_mb_list"):
        caps["cap_mb_list"] = [_cap(cap) for cap in stock["bucket_cap_mb_list"]]
    # NCCL's order of summation and a custom guest's chunks follow the buckets, which `auto` takes from timings.
    if bucketing is None and not caps and not torch.are_deterministic_algorithms_enabled():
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


def _record_path(record: str | os.PathLike[str] | None) -> str | None:
    if record is None:
        return None
    if not isinstance(record, str | os.PathLike):
        raise TypeError(f"record must be a path such as 'run.jsonl', or None, not {record!r}")
    if not os.fspath(record):
        raise ValueError("record is empty; give a path such as 'run.jsonl', or None")
    return os.path.expanduser(os.fsdecode(record))
