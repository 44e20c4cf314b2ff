"""Which reduction to use, from the measured speeds and losses."""

from collections.abc import Sequence
from typing import Any

STOCK = "stock DDP"
# As `bucketline run --reduction` takes them. Of those that are about as fast, the earlier one is the safer choice.
REDUCTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "mean": ("mean", {}),
    "half": ("half", {}),
    "quantize": ("quantize", {}),
    "adaptive": ("adaptive", {}),
    "quantize:bits=4": ("quantize", {"bits": 4}),
    "low-rank": ("low-rank", {}),
    "top-k": ("top-k", {}),
}
_MOST_ADDED_LOSS = 0.01
_LEAST_GAIN = 1.1


def advise(results: Sequence[dict[str, Any]]) -> dict[str, str]:
    seconds = {result["peer"]: result["seconds"]["median"] for result in results}
    losses = {result["peer"]: result["loss"] for result in results}
    added = {peer: loss / losses[STOCK] - 1 for peer, loss in losses.items()}
    fit = [peer for peer in seconds if peer in ("mean", STOCK) or added[peer] <= _MOST_ADDED_LOSS]
    ours = [peer for peer in REDUCTIONS if peer in fit]
    chosen = next(peer for peer in ours if seconds[peer] <= _LEAST_GAIN * min(map(seconds.__getitem__, ours)))
    rival = min((peer for peer in fit if peer not in REDUCTIONS), key=seconds.__getitem__)

    def against(peer: str) -> str:
        return f"{seconds[peer] / seconds[chosen]:.2f} times as fast as {peer}"

    if chosen == "mean":
        text = f"Keep the default, which is exact and {against(STOCK)}. Compression gains little here."
    else:
        text = f"Use `bucketline run --reduction {chosen}`. It is {against(STOCK)}, for {added[chosen]:+.1%} of loss."
    if rival != STOCK:
        text += f" It is {against(rival)}, which costs {added[rival]:+.1%}."
    return {"reduction": chosen, "text": text}
