"""Finds objects of PyTorch's that give no sign of themselves. It is slow, and so only for rare events."""

import gc
import weakref
from typing import TypeVar

import torch
from torch.optim import Optimizer

Kind = TypeVar("Kind")

# Python freezes some hundred objects by itself.
_FROZEN_BY_THE_USER = 10_000


def _find(kind: type[Kind]) -> list[Kind]:
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_THE_USER
    if is_frozen:
        gc.unfreeze()
    found = [weakref.ref(each) for each in gc.get_objects() if issubclass(type(each), kind)]
    if found:
        # One that the user has dropped must not count.
        gc.collect()
    if is_frozen:
        gc.freeze()
    return [each for reference in found if (each := reference()) is not None]


def find_scalers() -> list[torch.amp.GradScaler]:
    """All that are enabled."""
    return [scaler for scaler in _find(torch.amp.GradScaler) if getattr(scaler, "_enabled", False)]


def start_scalers() -> None:
    """A scaler refuses to step before it has scaled a loss, which a rank that skips its first batch has not."""
    for scaler in find_scalers():
        if scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))


def has_optimizer() -> bool:
    return bool(_find(Optimizer))
