"""Says how the ranks' lists of tensors differ. A layout has each tensor's description under its name."""

import re
from collections.abc import Collection, Mapping
from itertools import zip_longest

import torch.distributed as dist
from torch import nn

from .. import _native

Layout = Mapping[str, str]

# The name of a collective holds no more.
_MOST_CHANGES_DESCRIBED = 2
_REMEDIES = {
    "parameters": "all ranks must build the same model",
    "buffers": (
        "if each rank is to keep its own, pass broadcast_buffers=False, or list it in the model's "
        "_ddp_params_and_buffers_to_ignore"
    ),
}


def unset_buffers(module: nn.Module) -> list[str]:
    """The names of the buffers that are None."""
    return [
        f"{prefix}.{name}" if prefix else name
        for prefix, layer in module.named_modules()
        for name, buffer in layer._buffers.items()
        if buffer is None
    ]


def describe_changes(before: Layout, after: Layout) -> str:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    if 0 < len(names) <= _MOST_CHANGES_DESCRIBED:
        return " and ".join(f"{name} became {after.get(name)}" for name in names)
    return f"a change to {', '.join(names) or 'their order'}"


def check_layout(what: str, first: Layout, other: Layout, rank: int, unset: Collection[str]) -> None:
    """Raises unless the `other` layout, that of `rank`, fits rank 0's. `unset` names what is None on either."""
    if difference := _difference(first, other, rank, unset):
        raise RuntimeError(f"the ranks' {what} differ: {difference}; {_REMEDIES[what]}")


def raise_if_buffers_differ(native: _native.Reducer, error: Exception) -> None:
    """A device whose broadcast was in vain knows only that a rank has stopped. The channel may know why."""
    if re.search("broadcast of buffers.*(left the group|gave up)", str(error)):
        try:
            # After that this cannot wait, and a channel that has failed repeats its first error.
            native.gather("broadcast of buffers", "")
        except dist.DistBackendError as first:
            if "the ranks disagree" in str(first):
                raise first from error


def _difference(first: Layout, other: Layout, rank: int, unset: Collection[str]) -> str | None:
    # As in PyTorch, tensors are paired by position, so a model may call its layers by other names on other ranks.
    is_renamed = [*first.values()] == [*other.values()]
    for name in {**first, **other}:
        is_on_both = name in first and name in other
        if first.get(name) != other.get(name) and (is_on_both or name in unset or not is_renamed):
            absent = "None" if name in unset else "missing"
            return f"{name} is {first.get(name, absent)} on rank 0 and {other.get(name, absent)} on rank {rank}"
    for ours, theirs in zip_longest(first, other):
        if ours != theirs and ours in other:
            return f"rank {rank} has {theirs} in the place where rank 0 has {ours}"
    return None
