"""Lets a reduction undo what a look at master weights' gradients has done.

Such a look turns the model's gradients into f32 until a backward reaches them. Ranks differ in whether they look and in
what their backward reaches, but must all go on in one type, or their weights drift apart.
"""

from collections.abc import Collection
from typing import Protocol
from weakref import WeakValueDictionary

from torch import Tensor


class Widener(Protocol):
    def narrow_for_reduction(self, parameters: set[Tensor], has_backward: bool) -> None: ...


# Those that have wide gradients now, by their `id`.
WIDENERS: WeakValueDictionary[int, Widener] = WeakValueDictionary()


def before_reduction(parameters: Collection[Tensor], has_backward: bool) -> None:
    for widener in list(WIDENERS.values()) if WIDENERS else ():
        widener.narrow_for_reduction(set(parameters), has_backward)
