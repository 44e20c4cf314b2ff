"""Turns PyTorch's wrapper into bucketline's as it is made, so that it does not matter how the class was imported."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as Stock

from .._ddp.supported import check_supported, stock_arguments
from .._ddp.wrapper import DistributedDataParallel
from .bases import replace_base


def initialise(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands for the `__init__` of PyTorch's class, which our own calls too, once it has its settings."""
    # `isinstance` would remember its answer for a class whose bases are about to change.
    is_ours = DistributedDataParallel in type(wrapper).__mro__
    if is_ours and "_settings" in vars(wrapper):
        return original(wrapper, *args, **kwargs)
    if not is_ours:
        try:
            check_supported(stock_arguments(*args, **kwargs))
        except NotImplementedError as refusal:
            logging.getLogger("bucketline").warning("%s. This model keeps PyTorch's own wrapper.", refusal)
            _name_class(Stock)
            return original(wrapper, *args, **kwargs)
        _change_class(wrapper)
    DistributedDataParallel.__init__(wrapper, *args, **kwargs)


def _change_class(wrapper: Any) -> None:
    if type(wrapper) is Stock:
        wrapper.__class__ = DistributedDataParallel
        _name_class(DistributedDataParallel)
    else:
        replace_base(type(wrapper), Stock, DistributedDataParallel)


def _name_class(kind: type) -> None:
    """For scripts that compare a model's type with this name, in place of `isinstance`."""
    nn.parallel.DistributedDataParallel = kind  # type: ignore[assignment, misc]
