"""What becomes of a step whose gradients are infinite or NaN."""

import gc
import logging
import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

Action = Literal["report", "skip", "raise"]

_OUTCOMES = {
    "report": "The step goes ahead; on_nonfinite='skip' would leave it out",
    "skip": "No rank keeps a gradient of this step",
    "raise": "No rank keeps a gradient of this step",
}


class NonFinite(NamedTuple):
    step: int
    rank: int
    is_scaled: bool
    text: str


def checked_action(given: object) -> Action:
    for action in ("report", "skip", "raise"):
        if given == action:
            return action
    raise ValueError(f"on_nonfinite must be 'report', 'skip' or 'raise', not {given!r}")


def _find_pytorchs_scaler() -> "weakref.ref[torch.amp.GradScaler] | None":
    """It gives no sign of itself. This search takes a tenth of a second or so, which a rare event can afford."""
    for each in gc.get_objects():
        is_pytorchs = issubclass(type(each), torch.amp.GradScaler) and not hasattr(each, "_scale_in_use")
        if is_pytorchs and getattr(each, "_enabled", False):
            return weakref.ref(each)
    return None


class NonFiniteLog:
    """Sorts out the steps that a loss scaler handles, and words a warning for the others."""

    def __init__(self, action: Action) -> None:
        self._action = action
        self._scaler: weakref.ref[torch.amp.GradScaler] | None = None
        self._last_step: int | None = None
        self._in_a_row = 0

    def unhandled(self, findings: Sequence[NonFinite]) -> list[NonFinite]:
        """Those of `findings` that are new, and that no loss scaler will deal with."""
        unhandled = []
        for finding in findings:
            if self._last_step is not None and finding.step <= self._last_step:
                continue
            self._in_a_row = self._in_a_row + 1 if finding.step - 1 == self._last_step else 1
            self._last_step = finding.step
            if not finding.is_scaled and not self._has_pytorchs_scaler():
                unhandled.append(finding)
        return unhandled

    def warn(self, finding: NonFinite) -> str | None:
        """Logs `finding` and returns the line. Once the weights are NaN every step has one, so most are left out."""
        if str(self._in_a_row).rstrip("0") != "1":
            return None
        count = f" This is the {self._in_a_row}th such step in a row." if self._in_a_row > 1 else ""
        line = f"{finding.text}. {_OUTCOMES[self._action]}.{count}"
        logging.getLogger("bucketline").warning("%s", line)
        return line

    def _has_pytorchs_scaler(self) -> bool:
        if self._in_a_row == 1 and not (self._scaler and self._scaler()):
            self._scaler = _find_pytorchs_scaler()
        return self._scaler is not None
