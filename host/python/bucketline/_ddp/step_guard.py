"""Hooks on every optimizer's step, which stop it from applying gradients that were not reduced."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from .._masters.optimizer import MasterWeights
from . import sharded_join
from .unreduced import TRACKERS, Tracker

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Action = Callable[[Optimizer], None]


@dataclass(frozen=True)
class _TentativeStep:
    """A step on gradients that differ, by an optimizer that may yet reduce them itself. Its result decides."""

    tracker: Tracker
    error: str | None
    """About the gradients. Those of an optimizer that has been seen to reduce are not compared."""
    parameters: list[Tensor]
    before: list[Tensor]


# Both are keyed by optimizer.
_tentative_steps = WeakIdKeyDictionary()
# The steps that it has made since it was first seen to reduce the gradients itself.
_trusted_steps = WeakIdKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    is_outermost = bool(TRACKERS or _tentative_steps) and not _is_nested()
    actions: list[Action] = [_check_gradients] if is_outermost and TRACKERS else []
    if is_outermost and _tentative_steps:
        # A step that raised has left these.
        _tentative_steps.pop(optimizer, None)
    if sharded_join.is_needed(optimizer):
        actions.append(sharded_join.before_step)
    if not actions:
        return None
    # The first of `args` is the optimizer. A closure makes the gradients, so they are checked after it.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _CheckedClosure(optimizer, kwargs["closure"], actions)}
    if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
        return (args[0], _CheckedClosure(optimizer, args[1], actions), *args[2:]), kwargs
    for action in actions:
        action(optimizer)
    return None


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    sharded_join.after_step(optimizer)
    if not (_tentative_steps or _trusted_steps) or _is_nested():
        return
    if optimizer in _trusted_steps:
        _trusted_steps[optimizer] += 1
    errors = [error for tentative in _tentative_steps.pop(optimizer, ()) if (error := _judge(optimizer, tentative))]
    if errors:
        raise RuntimeError(f"{errors[0]} The weights are as they were before this step.")


def _is_nested() -> bool:
    """Whether another optimizer's step made this one, as ZeRO's does for its shard. A step that raises runs no hook."""
    steps, frame = 0, inspect.currentframe()
    while frame is not None:
        steps += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return steps > 1


_STEP_CODE = Optimizer.profile_hook_step(_is_nested).__code__


class _CheckedClosure:
    """A closure, followed by a look at its gradients. Some optimizers read the attributes of their closure."""

    def __init__(self, optimizer: Optimizer, closure: Callable[..., Any], actions: list[Action]) -> None:
        self._optimizer, self.__wrapped__, self._actions = optimizer, closure, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        for action in self._actions:
            action(self._optimizer)
        return loss


def _check_gradients(optimizer: Optimizer) -> None:
    # Between two calls of its closure, the optimizer may have moved the weights aside.
    starts = {each.tracker: each.before for each in _tentative_steps.pop(optimizer, ())}
    parameters = parameters_of(optimizer)
    held = frozenset(map(id, parameters))
    shares = [(tracker, own) for tracker in TRACKERS.copy() if (own := tracker.share_of(held))]
    for tracker, _ in shares:
        tracker.refuse_scaled_step_after_joining()
    maybe_unreduced = [tracker.maybe_unreduced(own) for tracker, own in shares]
    if any(maybe_unreduced) and not _is_trusted(optimizer):
        # Where wrappers share a parameter, one that has reduced it is enough. Otherwise the latest one compares it.
        to_compare = held.difference(*(own - some for (_, own), some in zip(shares, maybe_unreduced, strict=True)))
        for tracker, own in reversed(shares):
            if not to_compare.isdisjoint(own):
                _compare(optimizer, tracker, [each for each in parameters if id(each) in own], starts.get(tracker))
                to_compare -= own
    for tracker, own in shares:
        tracker.note_updated(own)


def _is_trusted(optimizer: Optimizer) -> bool:
    """Trust is tested ever more seldom. Changes can agree by chance, as when weights are clamped at a rate of zero."""
    steps: int = _trusted_steps.get(optimizer, 1)
    return steps.bit_count() > 1


def _compare(optimizer: Optimizer, tracker: Tracker, parameters: list[Tensor], start: list[Tensor] | None) -> None:
    error = None
    if optimizer not in _trusted_steps:
        if (error := tracker.compare_gradients(_gradients(optimizer, parameters))) is None:
            return
        if _applies_gradients_as_they_are(optimizer):
            raise RuntimeError(error)
    before = start or [each.detach().to("cpu", copy=True) for each in parameters]
    _tentative_steps.setdefault(optimizer, []).append(_TentativeStep(tracker, error, parameters, before))


def _gradients(optimizer: Optimizer, parameters: list[Tensor]) -> dict[int, Tensor | None]:
    gradients = {id(each): each.grad for each in parameters}
    for pair in optimizer._pairs if isinstance(optimizer, MasterWeights) else ():
        if id(pair.parameter) in gradients:
            gradients[id(pair.parameter)] = pair._latest_gradient()
    return gradients


@torch.no_grad()
def _judge(optimizer: Optimizer, tentative: _TentativeStep) -> str | None:
    """Returns what was wrong with the step, if anything, and then puts the weights back."""
    pairs = list(zip(tentative.parameters, tentative.before, strict=True))
    updates = {id(now): now.cpu() - before for now, before in pairs}
    if error := tentative.tracker.compare_updates(updates, tentative.error):
        for now, before in pairs:
            now.copy_(before)
    # A learning rate of zero, as at the start of a warm-up, proves nothing.
    elif any(update.any() for update in updates.values()):
        _trusted_steps.setdefault(optimizer, 1)
    return error


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        # Iterating over a group of master weights would widen its gradients.
        parameters += list.copy(group["params"]) if isinstance(group["params"], list) else group["params"]
    if isinstance(optimizer, MasterWeights):
        parameters += [pair.parameter for pair in optimizer._pairs]
    return parameters


def _applies_gradients_as_they_are(optimizer: Optimizer) -> bool:
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    if next(reversed(_global_optimizer_pre_hooks.values())).__module__ != __name__:
        return False
    if isinstance(optimizer, MasterWeights):
        return optimizer._is_plain()
    return type(optimizer).step.__module__.startswith(("torch.optim.", "torch.distributed.optim.zero"))
