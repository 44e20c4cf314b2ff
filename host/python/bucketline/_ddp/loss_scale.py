"""The factor that a model's gradients are scaled by, for policies that keep state from step to step.

It is that of the scaled loss which the backward pass runs through. A model that is reached in a later pass, as with
cached gradients, has no such loss. It shows when a scaler unscales its gradients, and follows that scaler from then on.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .backward import in_backward


class Scaler(Protocol):
    _scale_in_use: float | None
    """None from the scaler's `update` until it scales the next loss."""


class _ScaledBackward:
    """Autograd calls this when the backward pass ends, and drops it if that raises."""

    def __init__(self, task: int, scale: float) -> None:
        self.task, self.scale = task, scale

    def __call__(self) -> None:
        _running.pop(self.task, None)


@dataclass
class _Model:
    parameters: Sequence[Tensor]
    scaler: Callable[[], Scaler | None] = lambda: None
    scale: float | None = None
    is_checked: bool = True


_running: "weakref.WeakValueDictionary[int, _ScaledBackward]" = weakref.WeakValueDictionary()
_models: "weakref.WeakKeyDictionary[object, _Model]" = weakref.WeakKeyDictionary()


def mark_scaled(loss: Tensor, scale: float) -> None:
    def on_backward(_: object) -> None:
        backward = _ScaledBackward(torch._C._current_graph_task_id(), scale)
        _running[backward.task] = backward
        torch.autograd.Variable._execution_engine.queue_callback(backward)

    if loss.grad_fn is not None:
        loss.grad_fn.register_prehook(on_backward)


def of_step(reducer: object, parameters: Sequence[Tensor]) -> float | None:
    """The scale of the step that `reducer` is beginning, if it is known."""
    model = _models.setdefault(reducer, _Model(parameters))
    scaler, task = model.scaler(), torch._C._current_graph_task_id()
    # A pass that is nested in another, as under a reentrant checkpoint, has a higher number.
    around = max((each for each in _running.values() if each.task <= task), key=lambda each: each.task, default=None)
    model.scale = (scaler._scale_in_use if scaler else None) or (around.scale if around else None)
    model.is_checked = not in_backward()
    return model.scale


def find_misjudged(scaler: Scaler, unscaled: Sequence[Tensor]) -> list[Tensor]:
    """The parameters of the models whose last step went by another scale than `scaler` now takes out of it."""
    misjudged: list[Tensor] = []
    ids = set(map(id, unscaled))
    for model in list(_models.values()):
        if model.is_checked or scaler._scale_in_use is None or ids.isdisjoint(map(id, model.parameters)):
            continue
        model.is_checked = True
        if model.scale != scaler._scale_in_use:
            model.scaler = weakref.ref(scaler)
            misjudged += model.parameters
    return misjudged
