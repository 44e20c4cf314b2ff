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
    weight: float | None = 1.0
    """None on a rank that has run out of input."""
    counts: bool = False
    """Whether the mean is taken over such a rank too."""
    hook: CommHook | None = None
    hook_may_overlap: bool = False
    loss_scale: float | None = None
    adds_to_last: bool = False
    """Whether `.grad` still holds the last step's result."""
    is_shared: bool = False
    """Whether another wrapper has some of the parameters."""
    forecast: Forecast | None = None
