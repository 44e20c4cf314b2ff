"""Puts a reduction policy's state into the checkpoints of Lightning, Accelerate and the Transformers Trainer."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._ddp.wrapper import DistributedDataParallel

# In a checkpoint that is one dict.
KEY = "bucketline_policy_state"


def wrappers_among(models: Iterable[object]) -> list[DistributedDataParallel]:
    """They may be compiled."""
    wrappers = (getattr(model, "_orig_mod", model) for model in models)
    return [each for each in wrappers if isinstance(each, DistributedDataParallel)]


def state_of(wrapper: DistributedDataParallel) -> dict[str, Any] | None:
    """None under the exact default, on all ranks alike. A policy that keeps nothing may still count its steps."""
    return None if wrapper.plan().reduction == "mean" else wrapper.policy_state_dict()


def gather(own: dict[str, Any]) -> dict[str, Any]:
    """A collective call. Rank 0 gets all ranks' states in one dict, from which each rank can load its own."""
    if dist.get_rank() != 0:
        dist.send_object_list([own], 0)
        return {}
    whole = dict(own)
    # One at a time, since on NCCL they pass through the card's memory.
    for rank in range(1, dist.get_world_size()):
        received: list[Any] = [None]
        dist.recv_object_list(received, rank)
        whole |= received[0]
    return whole


def restore(wrapper: DistributedDataParallel, state: Mapping[str, Any] | None) -> None:
    """A run may be resumed on other ranks or under another policy, so a state that does not fit is no error here."""
    cause = "the checkpoint has no state of the reduction policy"
    if state is not None:
        try:
            return wrapper.load_policy_state_dict(state)
        except ValueError as error:
            cause = str(error)
    elif not wrapper.reducer.native.has_policy_state():
        return
    warnings.warn(f"bucketline: {cause}. The policy starts afresh.", stacklevel=2)


def save_files(models: Iterable[object], folder: str | Path) -> None:
    """Each rank writes its own, as it does its random state."""
    for number, wrapper in enumerate(wrappers_among(models)):
        if (state := state_of(wrapper)) is None:
            # The folder may have had an earlier checkpoint.
            _file(folder, number, wrapper).unlink(missing_ok=True)
        else:
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(state, _file(folder, number, wrapper))


def load_files(models: Iterable[object], folder: str | Path) -> None:
    for number, wrapper in enumerate(wrappers_among(models)):
        file = _file(folder, number, wrapper)
        restore(wrapper, torch.load(file, weights_only=True) if file.is_file() else None)


def _file(folder: str | Path, number: int, wrapper: DistributedDataParallel) -> Path:
    return Path(folder, f"policy_state_{number}_rank_{wrapper.process_group.rank()}.pt")
