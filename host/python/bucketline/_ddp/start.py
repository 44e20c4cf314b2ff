"""What the native reducer is told as a step begins."""

from typing import NamedTuple

from .comm_hook import CommHook
from .forecast import Forecast


class Rivals(NamedTuple):
    """What other wrappers mean for a step. The fields are explained in `host/core/src/arming.rs`."""

    is_shared: bool = False
    gives_way: bool = False
    is_alone: bool = True


class Start(NamedTuple):
    weight: float | None
    """None on a rank that has run out of input."""
    counts: bool
    """Whether the mean is taken over such a rank too."""
    hook: CommHook | None
    hook_may_overlap: bool
    loss_scale: float | None
    adds_to_last: bool
    """Whether `.grad` still holds the last step's result."""
    is_shared: bool
    """Whether another wrapper has some of the parameters."""
    forecast: Forecast | None
