"""Begins and ends a model's steps, and looks after `.grad` around the native reducer's part in them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._support import profiler, widening
from .._support.instances import start_scalers
from . import allocator, loss_scale
from .comm_hook import CommHook
from .declared import Declared
from .earlier_totals import EarlierTotals
from .forecast import Forecaster
from .layouts import raise_if_buffers_differ
from .nonfinite import NonFinite, NonFiniteHandler
from .optimizer_steps import OptimizerSteps
from .settings import Settings
from .start import Rivals, Start
from .unreduced import Tracker

_FIRST_STEP_TO_TRIM = 32
_NO_RIVALS = Rivals()


class Steps:
    def __init__(self, declared: Sequence[Declared], settings: Settings, tracker: Tracker) -> None:
        self._parameters = [each.tensor for each in declared]
        self._settings = settings
        self._tracker = tracker
        self._nonfinite = NonFiniteHandler(settings.on_nonfinite)
        self._next_weight = 1.0
        self._has_partial_gradients = False
        self._drops_gradients = False
        self._plan_version = 0
        # Those of a rank that has run out of input, while it is given the other ranks' results.
        self._own_gradients: list[Tensor | None] | None = None
        self.forecaster = Forecaster(self._parameters, settings) if any(each.device for each in declared) else None
        self.optimizer_steps = OptimizerSteps(self._parameters)
        self.totals = EarlierTotals(declared)
        # Whether a policy was chosen, or can be over HTTP.
        self.may_have_policy = False
        self.comm_hook: CommHook | None = None
        self.futures: list[torch.futures.Future[Any]] = []
        self.after_each: Callable[[_native.Reducer], None] = lambda _: None
        self.finished = 0

    @property
    def has_joined(self) -> bool:
        return self._own_gradients is not None

    def set_weight(self, weight: float) -> None:
        if not 0 <= weight < math.inf:
            raise ValueError(f"a rank's weight must be finite and not negative, but is {weight}")
        self._next_weight = weight

    def note_partial_gradients(self) -> None:
        """A backward that raised has added to only some of them, so the rank has no weight in the coming step."""
        self._has_partial_gradients = True

    def look_for_cleared_gradients(self) -> None:
        """Before a backward adds to them."""
        if self._has_partial_gradients:
            gradients = (each.grad for each in self._parameters if each.grad is not None)
            self._has_partial_gradients = any((each._values() if each.is_sparse else each).any() for each in gradients)

    def forward_began(self) -> None:
        self.look_for_cleared_gradients()
        if self.forecaster:
            self.forecaster.forward_began()
        if self.comm_hook:
            self.comm_hook.forward_began()

    def forward_ended(self) -> None:
        if self.forecaster:
            self.forecaster.forward_ended()
        if self.comm_hook:
            self.comm_hook.forward_ended()

    def begin_backward(self, native: _native.Reducer, rivals: Rivals) -> None:
        weight = 0.0 if self._has_partial_gradients else self._next_weight
        self._next_weight, self._has_partial_gradients = 1.0, False
        self._tracker.step_began()
        widening.before_reduction(self._parameters, has_backward=weight != 0)
        self.totals.take_out(is_skipping=False)
        if weight == 0:
            self._copy_out_of_buckets()
        self._begin(native, weight, rivals=rivals)

    def skip(self, native: _native.Reducer) -> None:
        """The step of a rank that drops its batch."""
        if not self.finished:
            start_scalers()
        self._next_weight, self._has_partial_gradients = 1.0, False
        self._tracker.step_began()
        widening.before_reduction(self._parameters, has_backward=False)
        self.totals.take_out(is_skipping=True)
        self._copy_out_of_buckets()
        self._begin(native, 0.0)
        self.finish(native)

    def shadow(self, native: _native.Reducer, counts: bool) -> None:
        """The step of a rank that has run out of input. It gets the result, as a sharded optimizer steps there."""
        if self._own_gradients is None:
            widening.before_reduction(self._parameters, has_backward=False)
            self._copy_out_of_buckets()
            self._own_gradients = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        self._begin(native, None, counts=counts)
        self.finish(native)

    def end_join(self, native: _native.Reducer) -> None:
        if self._own_gradients is not None:
            for parameter, gradient in zip(self._parameters, self._own_gradients, strict=True):
                parameter.grad = gradient
            self._own_gradients = None
            self.follow_sums(native)

    def abandon_join(self) -> None:
        """After a `Join` that ended with an exception, since when the user may have cleared the gradients."""
        for parameter in self._parameters if self.has_joined else ():
            parameter.grad = None
        self._own_gradients = None

    def _copy_out_of_buckets(self) -> None:
        """A rank that brings no gradients fills its buckets with zeros."""
        for parameter in self._parameters if self._settings.in_place else ():
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()

    def _begin(
        self, native: _native.Reducer, weight: float | None, *, counts: bool = False, rivals: Rivals = _NO_RIVALS
    ) -> None:
        """A rank that has run out of input has no `weight`, and says whether it `counts`."""
        is_due = self.finished >= _FIRST_STEP_TO_TRIM and self.finished.bit_count() == 1
        if is_due or self._plan_version != native.plan_version:
            self._plan_version = native.plan_version
            allocator.give_back()
        self._drops_gradients = weight == 0
        forecast = self.forecaster.of_running_backward(rivals.gives_way) if self.forecaster and weight else None
        scale, adds_to_last = loss_scale.of_step(self, self._parameters), False
        if self.may_have_policy and weight is not None and native.has_policy_state():
            if self.optimizer_steps.was_discarded():
                native.undo_policy_state()
            adds_to_last = self.optimizer_steps.begin_pass()
            scale = scale or self.optimizer_steps.scale_of_pytorchs_scaler()
        hook = self.comm_hook
        overlaps = hook is not None and hook.begin_step(has_backward=bool(weight)) and rivals.is_alone
        try:
            native.begin(Start(weight, counts, hook, overlaps, scale, adds_to_last, rivals.is_shared, forecast))
        except dist.DistBackendError as error:
            raise_if_buffers_differ(native, error)
            raise

    def finish(self, native: _native.Reducer) -> None:
        for index in native.unreduced() if self._drops_gradients else ():
            self._parameters[index].grad = None
        with profiler.event("reduce", self._settings.model_name):
            findings = native.finish()
        self.finished += 1
        self.totals.put_back()
        self._tracker.step_finished()
        self.follow_sums(native)
        self.after_each(native)
        while self.futures:
            self.futures.pop().wait()
        if findings:
            self._nonfinite.handle([*map(NonFinite._make, findings)], native, self._parameters, self.has_joined)

    def follow_sums(self, native: _native.Reducer) -> None:
        if self.finished and self.may_have_policy:
            self.totals.follow(native)
