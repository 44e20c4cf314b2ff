"""What the native reducer is told as a step begins."""

from typing import NamedTuple

from .forecast import Forecast


class Start(NamedTuple):
    weight: float | None
    """None on a rank that has run out of input."""
    counts: bool
    """Whether the mean is taken over such a rank too."""
    is_hooked: bool
    loss_scale: float | None
    adds_to_last: bool
    """Whether `.grad` still holds the last step's result."""
    is_shared: bool
    """Whether another wrapper has some of the parameters."""
    forecast: Forecast | None
