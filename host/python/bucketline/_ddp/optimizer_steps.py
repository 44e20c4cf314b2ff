"""What a policy with state must know of the optimizer: which backward passes its step takes, and their scale."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._support.instances import find_scalers, has_optimizer
from .step_guard import parameters_of

_WATCHES: "weakref.WeakSet[OptimizerSteps]" = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    def note_step(optimizer: Optimizer, *_: Any) -> None:
        for watch in _WATCHES:
            watch.note_step(optimizer)

    register_optimizer_step_post_hook(note_step)


class OptimizerSteps:
    """It is asked only under such a policy, since it searches all objects once."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._is_open = False
        self._knows_own_optimizer = False
        # Whether another model's optimizer has stepped since the last pass, and this one's has not.
        self._is_passed_over = False

    @functools.cached_property
    def _ids(self) -> frozenset[int]:
        return frozenset(map(id, self._parameters))

    @functools.cached_property
    def _shows_steps(self) -> bool:
        return has_optimizer()

    @functools.cached_property
    def _scalers(self) -> list["weakref.ref[torch.amp.GradScaler]"]:
        # Our own tells each step its scale.
        return [weakref.ref(each) for each in find_scalers() if not hasattr(each, "_scale_in_use")]

    def note_step(self, optimizer: Optimizer) -> None:
        is_own = not self._ids.isdisjoint(map(id, parameters_of(optimizer)))
        self._knows_own_optimizer |= is_own
        # An optimizer of the user's may hold copies of the parameters.
        if is_own or not self._knows_own_optimizer:
            self.note_end()
        else:
            self._is_passed_over = self._is_open

    def note_end(self) -> None:
        """The optimizer has made its step, or will leave it out."""
        self._is_open = self._is_passed_over = False

    def was_discarded(self) -> bool:
        """Whether the last pass served only another model, as a GAN's generator's does through its discriminator."""
        return self._is_passed_over and all(each.grad is None for each in self._parameters)

    def begin_pass(self) -> bool:
        """Says whether it adds to the last one."""
        return self.follows_a_pass() and any(each.grad is not None for each in self._parameters)

    def follows_a_pass(self) -> bool:
        """A pass begins. Says whether there has been another since the optimizer's last step."""
        _watch_optimizers()
        _WATCHES.add(self)
        was_open, self._is_open, self._is_passed_over = self._is_open, True, False
        return was_open and self._shows_steps

    def scale_of_pytorchs_scaler(self) -> float | None:
        scales = {scaler.get_scale() for ref in self._scalers if (scaler := ref()) and scaler._scale is not None}
        if len(scales) > 1:
            raise RuntimeError(
                "the reduction policy keeps state from step to step, and cannot tell which of several "
                "torch.amp.GradScalers has scaled this loss; use bucketline.GradScaler in their place"
            )
        return scales.pop() if scales else None
