"""Gives `ZeroRedundancyOptimizer`, on a rank that has joined, what it is given on the ranks that still train.

A joined rank steps its shard but does not run the script's loop, which may clip gradients, move the learning rate or
change weights. That optimizer's step is a collective of its group, so further collectives can go before it.
"""

import copy
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .unreduced import TRACKERS, Tracker

# For each group of parameters, all but the parameters.
Hyperparameters = list[dict[str, Any]]


@dataclass
class _History:
    """Of an optimizer that has stepped inside `Join`."""

    # From the first step in which a rank has joined.
    compares_rates: bool = False
    before_step: Hyperparameters = field(default_factory=list)
    # Some optimizers keep statistics of their own shard among the hyperparameters.
    set_by_step: set[str] = field(default_factory=set)
    own_gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)


_histories = WeakIdKeyDictionary()


def is_needed(optimizer: Optimizer) -> bool:
    """The answer is the same on all ranks of the optimizer's group."""
    # Importing that module is slow, and a script that has such an optimizer has done so.
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not isinstance(optimizer, module.ZeroRedundancyOptimizer) or optimizer._overlap_with_ddp:
        return False
    return (optimizer in _histories and _histories[optimizer].compares_rates) or bool(_in_join(optimizer))


def _in_join(optimizer: Any) -> list[Tracker]:
    return [tracker for tracker in TRACKERS.copy() if tracker.is_in_join_of(optimizer.process_group)]


@torch.no_grad()
def before_step(optimizer: Any) -> None:
    trackers, history = _in_join(optimizer), _histories.setdefault(optimizer, _History())
    rates = _gather_rates(optimizer, history, any(tracker.has_joined() for tracker in trackers))
    is_uneven = 0 < len(rates) < optimizer.world_size
    history.compares_rates |= is_uneven and all(tracker.is_enabled for tracker in trackers)
    if history.compares_rates:
        _check_rates(rates)
    if is_uneven:
        _send_to_joined_ranks(optimizer, history, training=[*rates])
    history.before_step = _hyperparameters(optimizer)


def after_step(optimizer: Optimizer) -> None:
    if not _histories or (history := _histories.get(optimizer)) is None:
        return
    earlier, history.before_step = history.before_step, []
    for before, after in zip(earlier, _hyperparameters(optimizer), strict=True) if earlier else ():
        history.set_by_step |= {name for name, value in after.items() if repr(value) != repr(before.get(name))}
    while history.own_gradients:
        parameter, gradient = history.own_gradients.pop()
        parameter.grad = gradient


def _hyperparameters(optimizer: Optimizer) -> Hyperparameters:
    return [
        {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]


def _small_tensors_device(optimizer: Any) -> torch.device:
    cpu = torch.device("cpu")
    return cpu if cpu in optimizer.process_group._device_types else torch.device(optimizer.join_device)


def _gather_rates(optimizer: Any, history: _History, has_joined: bool) -> dict[int, list[float]]:
    """The learning rates of each rank that still trains. One that the script does not set is NaN."""
    is_own = "lr" in history.set_by_step
    rates = [math.nan if is_own or group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups]
    own = torch.tensor([has_joined, *rates], dtype=torch.float64, device=_small_tensors_device(optimizer))
    gathered = [torch.empty_like(own) for _ in range(optimizer.world_size)]
    dist.all_gather(gathered, own, group=optimizer.process_group)
    return {rank: theirs for rank, (joined, *theirs) in enumerate(torch.stack(gathered).tolist()) if not joined}


def _check_rates(rates: dict[int, list[float]]) -> None:
    """The ranks share out the weights after each step, so comparing replicas cannot find this."""
    first = min(rates, default=0)
    for rank, theirs in rates.items():
        for one, other in zip(rates[first], theirs, strict=True):
            if abs(one - other) > 1e-6 * abs(one):
                raise RuntimeError(
                    f"ZeroRedundancyOptimizer would step its shards with different learning rates: {one:g} on rank "
                    f"{first} and {other:g} on rank {rank}. A rank's scheduler stands still while that rank has "
                    f"joined. Step the scheduler outside Join, or call skip_batch() in place of joining. If the ranks "
                    f"are meant to differ, wrap the model with check_replicas=False."
                )


def _send_to_joined_ranks(optimizer: Any, history: _History, training: list[int]) -> None:
    group, source, owners = optimizer.process_group, training[0], optimizer._param_to_rank
    is_source, has_joined = optimizer.rank == source, optimizer.rank not in training
    parameters = [p for each in optimizer.param_groups for p in each["params"] if owners[p] not in training]

    message: list[Any] = [None, None]
    if is_source:
        message = [_hyperparameters(optimizer), [_describe(parameter.grad) for parameter in parameters]]
    dist.broadcast_object_list(message, group=group, group_src=source, device=_small_tensors_device(optimizer))
    hyperparameters, descriptions = message
    if has_joined:
        _set_hyperparameters(optimizer, hyperparameters, history.set_by_step)

    for parameter, description in zip(parameters, descriptions, strict=True):
        values = _broadcast(parameter if is_source else None, parameter, parameter.dtype, group, source)
        gradient = description
        if isinstance(description, torch.dtype):
            gradient = _broadcast(parameter.grad if is_source else None, parameter, description, group, source)
        if owners[parameter] == optimizer.rank:
            history.own_gradients.append((parameter, parameter.grad))
            parameter.copy_(values)
            parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)


def _describe(gradient: Tensor | None) -> Tensor | torch.dtype | None:
    """A sparse gradient cannot be broadcast, so it travels in place of its description."""
    if gradient is None:
        return None
    return gradient.detach().to("cpu", copy=True) if gradient.is_sparse else gradient.dtype


def _broadcast(given: Tensor | None, like: Tensor, dtype: torch.dtype, group: dist.ProcessGroup, source: int) -> Tensor:
    tensor = like.new_empty(like.shape, dtype=dtype) if given is None else given.detach().contiguous()
    dist.broadcast(tensor, group=group, group_src=source)
    return tensor


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.is_sparse or parameter.is_contiguous():
        return gradient.to(parameter.device)
    return torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)


def _set_hyperparameters(optimizer: Optimizer, given: Hyperparameters, kept: set[str]) -> None:
    for group, theirs in zip(optimizer.param_groups, given, strict=True):
        for name in theirs.keys() - kept:
            if isinstance(group.get(name), Tensor):
                group[name].copy_(theirs[name])
            else:
                group[name] = theirs[name]
