"""A summary as a flat dict of numbers, which any logger takes."""

from collections.abc import Mapping
from typing import Any


def flatten(summary: Mapping[str, Any]) -> dict[str, float]:
    """A figure that is not known yet, or does not apply, is left out."""
    if not summary["steps"]:
        return {}
    times = {**(summary["mean"] or {}), "communication_us": _median(summary["communication_us"])}
    figures = {f"{name.removesuffix('_us')}_ms": us / 1000 for name, us in times.items() if us is not None}

    def of_buckets(key: str) -> list[float]:
        return [bucket[key] for bucket in summary["buckets"] if bucket[key] is not None]

    figures |= {
        "exposed_share": summary["exposed_share"],
        "lost_share": summary["lost_share"],
        "gradient_norm": _median(summary["gradient_norm"]),
        "hidden_share": _median(summary["hidden_share"]),
        "bytes_sent": sum(of_buckets("bytes_sent")),
        "bytes_saved": sum(saved) if (saved := of_buckets("bytes_saved")) else None,
        "error": max(of_buckets("error"), default=None),
        "buckets": len(summary["buckets"]),
        "skipped_steps": summary["skipped_steps"],
        "findings": len(summary["findings"]),
    }
    return {f"bucketline/{name}": float(value) for name, value in figures.items() if value is not None}


def _median(spread: Mapping[str, float] | None) -> float | None:
    return None if spread is None else spread["p50"]
