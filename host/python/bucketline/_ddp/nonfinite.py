"""What becomes of a step whose gradients are infinite or NaN."""

import logging
import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .._support.instances import find_scalers

Action = Literal["report", "skip", "raise"]


class NonFinite(NamedTuple):
    step: int
    rank: int | None
    parameter: str
    is_scaled: bool
    text: str


class Monitored(Protocol):
    def note_skipped(self) -> None: ...
    def publish_nonfinite(self, found: NonFinite, is_dropped: bool) -> None: ...
    def publish_warning(self, step: int, rank: int, text: str) -> None: ...


def checked_action(given: object) -> Action:
    for action in ("report", "skip", "raise"):
        if given == action:
            return action
    raise ValueError(f"on_nonfinite must be 'report', 'skip' or 'raise', not {given!r}")


class NonFiniteHandler:
    def __init__(self, action: Action) -> None:
        self._action = action
        self._scaler: weakref.ref[torch.amp.GradScaler] | None = None
        self._last_step: int | None = None
        self._in_a_row = 0

    def handle(
        self, findings: Sequence[NonFinite], native: Monitored, parameters: Sequence[Tensor], has_joined: bool
    ) -> None:
        for finding in filter(self._is_unhandled, findings):
            native.publish_nonfinite(finding, self._action != "report")
            # Once the weights are NaN every step has a finding, so only the 1st, 10th, 100th... is told.
            if str(self._in_a_row).rstrip("0") == "1":
                self._warn(finding, native)
            if self._action != "report":
                native.note_skipped()
                for parameter in parameters:
                    parameter.grad = None
            # Nobody could catch an error on a rank that has run out of input.
            if self._action == "raise" and not has_joined:
                raise RuntimeError(finding.text)

    def _is_unhandled(self, finding: NonFinite) -> bool:
        """Whether it is new, and no loss scaler will deal with it."""
        if self._last_step is not None and finding.step <= self._last_step:
            return False
        self._in_a_row = self._in_a_row + 1 if finding.step - 1 == self._last_step else 1
        self._last_step = finding.step
        return not finding.is_scaled and not self._has_pytorchs_scaler()

    def _warn(self, finding: NonFinite, native: Monitored) -> None:
        outcome = "No rank keeps a gradient of this step"
        if self._action == "report":
            outcome = "The step goes ahead; on_nonfinite='skip' would leave it out"
        count = f" This is the {self._in_a_row}th such step in a row." if self._in_a_row > 1 else ""
        line = f"{finding.text}. {outcome}.{count}"
        logging.getLogger("bucketline").warning("%s", line)
        native.publish_warning(finding.step, finding.rank or 0, line)

    def _has_pytorchs_scaler(self) -> bool:
        if self._in_a_row == 1 and not (self._scaler and self._scaler()):
            # Our own tells each step its scale.
            theirs = (each for each in find_scalers() if not hasattr(each, "_scale_in_use"))
            self._scaler = next(map(weakref.ref, theirs), None)
        return self._scaler is not None
