"""What a loss scaler tells the reducers, for the sake of policies that keep state from step to step."""

import weakref

from . import _native

_scale: float | None = None
_reducers: "weakref.WeakSet[_native.Reducer]" = weakref.WeakSet()


def scaling_by(scale: float) -> None:
    global _scale
    _scale = scale


def scale_for(reducer: _native.Reducer) -> float | None:
    """The scale of the backward that `reducer` is beginning, if a scaler has scaled a loss since its last update."""
    if _scale is not None:
        _reducers.add(reducer)
    return _scale


def step_ended(skipped: bool) -> None:
    global _scale
    _scale = None
    while _reducers:
        reducer = _reducers.pop()
        if skipped:
            reducer.note_skipped()
