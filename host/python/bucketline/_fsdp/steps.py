"""Finds a sharded model's steps in what its groups do, and ends each together with the other ranks."""

from typing import Any

import torch
from torch import nn

from .. import _native
from .._ddp import loss_scale
from .._ddp.backward import in_backward
from .._ddp.nonfinite import Action, NonFinite, NonFiniteHandler
from .._support import profiler
from .hooks import GroupHooks
from .layout import Group
from .replicas import Replicas
from .times import Clock, Measurements


class ShardedSteps:
    """A step is a backward pass in which FSDP reduces gradients over all ranks. It ends when FSDP ends that pass."""

    def __init__(
        self,
        model: nn.Module,
        groups: list[Group],
        native: _native.ShardedModel,
        replicas: Replicas | None,
        on_nonfinite: Action,
    ) -> None:
        self._model, self._groups, self._native, self._replicas = model, groups, native, replicas
        self._members = [member for group in groups for member in group.members.values()]
        self._nonfinite, self._acts_on_nonfinite = NonFiniteHandler(on_nonfinite), on_nonfinite != "report"
        self.measurements = Measurements(Clock(groups[0].fsdp.device))
        self._unread: list[Measurements] = []
        self._finalized: set[int] = set()
        self.is_reducing = False
        first = 0
        for number, group in enumerate(groups):
            GroupHooks(self, group, number, first)
            first += len(group.members)

    # What the hooks tell

    @property
    def is_training(self) -> bool:
        """An evaluation's gathers are no part of a step."""
        return self._model.training or torch.is_grad_enabled() or in_backward()

    def forward_began(self) -> None:
        self.measurements.began = None
        self.measurements.reached.clear()
        self._finalized.clear()

    def backward_began(self) -> None:
        if self.measurements.began is None:
            self.measurements.began = self.measurements.clock.now()
            self.measurements.loss_scale = loss_scale.of_step(self, ())

    def reduction_began(self) -> None:
        self.is_reducing = True

    def takes_over(self, group: Group, op: Any) -> bool:
        return self._replicas is not None and self._replicas.take_over(group, op)

    def group_finalized(self, number: int) -> None:
        self._finalized.add(number)
        if len(self._finalized) == len(self._groups):
            self._finalized.clear()
            if self.is_reducing:
                self.is_reducing = False
                self._end_step()

    def step_dropped(self) -> None:
        self.measurements = Measurements(self.measurements.clock, self.measurements.step)
        self.is_reducing = False
        if self._replicas is not None:
            self._replicas.forget()

    # The end of a step

    def _end_step(self) -> None:
        self.backward_began()
        ended, replicas = self.measurements, self._replicas
        has_state = replicas is not None and replicas.native.has_policy_state()
        try:
            with profiler.event("reduce", type(self._model).__name__):
                if replicas is not None:
                    ended.loss_scale = replicas.step(ended.loss_scale)
        finally:
            self.measurements = ended.close()
        # A device is left one step to work on, unless what follows depends on this one's gradients being finite.
        self._unread.append(ended)
        count = len(self._unread) - (ended.clock.runs_ahead and not (self._acts_on_nonfinite or has_state))
        due, self._unread = self._unread[:count], self._unread[count:]
        findings = [*map(NonFinite._make, self._native.end_step([each.read(len(self._groups)) for each in due]))]
        if replicas is not None and any(finding.step == ended.step for finding in findings):
            # Only some shards may hold the overflow, but a loss scaler skips the step for all.
            replicas.native.note_skipped()
        if findings:
            self._nonfinite.handle(findings, self, [member.sharded_param for member in self._members], False)

    # What the handler of non-finite gradients tells

    def note_skipped(self) -> None:
        self._native.note_skipped(self.measurements.step - 1)

    def publish_nonfinite(self, found: NonFinite, is_dropped: bool) -> None:
        self._native.publish_nonfinite(found, is_dropped)

    def publish_warning(self, step: int, rank: int, text: str) -> None:
        self._native.publish_warning(step, rank, text)
