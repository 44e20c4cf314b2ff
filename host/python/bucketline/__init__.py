"""Gradient reduction for data-parallel training.

Importing the package registers the `torch.distributed` backend "bucketline".
"""

from . import _backend
from ._ddp import DistributedDataParallel
from ._native import __version__
from ._policy import Policy

__all__ = ["DistributedDataParallel", "Policy", "__version__"]

_backend.register()
