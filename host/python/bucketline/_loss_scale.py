"""The factor that a loss scaler has last scaled a loss by, for policies that keep state from step to step."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import _cuda

current: float | None = None
"""None from a scaler's `update` until it scales the next loss."""

_remembered = WeakIdKeyDictionary()


def remember(scale: Tensor) -> None:
    """Reading a scale on a device just before backward would make the host wait for the whole forward."""
    if scale.is_cuda and not scale.is_inference():
        _remembered[scale] = scale._version, _cuda.read_later(scale)


def recall(scale: Tensor | None) -> float | None:
    """The value of `scale`, if it has not changed since it was remembered."""
    if scale is None or scale not in _remembered:
        return None
    read: Callable[[], float]
    version, read = _remembered[scale]
    return read() if version == scale._version else None
