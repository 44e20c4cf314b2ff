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


def with_state(models: Iterable[object]) -> list[DistributedDataParallel]:
    """The wrappers among `models`, compiled or not, whose policies keep state."""
    wrappers = (getattr(model, "_orig_mod", model) for model in models)
    ours = (each for each in wrappers if isinstance(each, DistributedDataParallel))
    return [each for each in ours if each.reducer.native.has_policy_state()]


def gather(own: dict[str, Any]) -> dict[str, Any]:
    """A collective call. Rank 0 gets all ranks' states in one dict, from which each rank can load its own."""
    states: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own, states)
    return {key: value for state in states or () for key, value in state.items()}


def restore(wrapper: DistributedDataParallel, state: Mapping[str, Any] | None) -> None:
    """A run may be resumed on other ranks or under another policy, so a state that does not fit is no error here."""
    cause = "the checkpoint has no state of the reduction policy"
    if state is not None:
        try:
            return wrapper.load_policy_state_dict(state)
        except ValueError as error:
            cause = str(error)
    warnings.warn(f"bucketline: {cause}. The policy starts afresh.", stacklevel=2)


def save_files(models: Iterable[object], folder: str | Path) -> None:
    """Each rank writes its own, as it does its random state."""
    for number, wrapper in enumerate(with_state(models)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(wrapper.policy_state_dict(), _file(folder, number, wrapper))


def load_files(models: Iterable[object], folder: str | Path) -> None:
    for number, wrapper in enumerate(with_state(models)):
        file = _file(folder, number, wrapper)
        restore(wrapper, torch.load(file, weights_only=True) if file.is_file() else None)


def _file(folder: str | Path, number: int, wrapper: DistributedDataParallel) -> Path:
    return Path(folder, f"policy_state_{number}_rank_{wrapper.process_group.rank()}.pt")
