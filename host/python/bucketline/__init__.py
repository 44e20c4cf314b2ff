"""Gradient reduction for data-parallel training.

Importing the package registers the `torch.distributed` backend "bucketline".
"""

from . import _backend, _compiler
from ._clip import clip_grad_norm_, clip_grad_value_
from ._ddp import DistributedDataParallel
from ._master_weights import MasterWeights
from ._native import __version__
from ._policy import Policy
from ._scaler import GradScaler

__all__ = [
    "DistributedDataParallel",
    "GradScaler",
    "MasterWeights",
    "Policy",
    "__version__",
    "clip_grad_norm_",
    "clip_grad_value_",
]

_backend.register()
_compiler.register()
