"""Gradient reduction for data-parallel training.

Importing the package registers the `torch.distributed` backend "bucketline".
"""

import importlib as _importlib
import os as _os
import typing as _typing

from ._native import __version__
from ._policy import Policy
from ._support import after_import as _after_import
from ._support import compiler as _compiler
from ._support import missing as _missing
from ._support import models as _models
from ._trainers import names as _strategy_names

__all__ = [
    "DistributedDataParallel",
    "GradScaler",
    "MasterWeights",
    "Policy",
    "__version__",
    "attach",
    "clip_grad_norm_",
    "clip_grad_value_",
]

if _typing.TYPE_CHECKING:
    from ._api import DistributedDataParallel, GradScaler, MasterWeights, clip_grad_norm_, clip_grad_value_
    from ._fsdp.attach import attach
else:

    def __getattr__(name: str) -> object:
        if name in ("accelerate", "lightning", "pytorch_lightning", "transformers"):
            return _importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _missing.needs(f"{__name__}.{name}", "torch", "torch"):
            _importlib.import_module("torch")
        # FSDP takes a second to import.
        return getattr(_importlib.import_module("._fsdp.attach" if name == "attach" else "._api", __name__), name)

    def __dir__() -> list[str]:
        return __all__


# NCCL asks for this where a device has two communicators, as a wrapper's and PyTorch's are. It reads it only once.
_os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
_compiler.register()
_strategy_names.register()
_after_import.run("torch", lambda _: _models.expect_one_if_asked_for())
_after_import.run("torch", lambda _: _importlib.import_module("._backend.registry", __name__).register())
_after_import.run(
    "torch.distributed.checkpoint.state_dict",
    lambda module: _importlib.import_module("._masters.by_name", __name__).adapt(module),
)
# What this package does in Python, PyTorch does in C++. `torch.compile` must call it as it is, and not trace it.
_after_import.run("torch._dynamo.trace_rules", lambda rules: rules.add(__name__))
