"""Changes PyTorch and the trainers as they are imported. Nothing slow is imported before a script needs it."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._support import after_import, models
from .bases import replace_base

# A module with Lightning's or Fabric's DDPStrategy, and the module and the name of the strategy that replaces it.
_STRATEGIES = {
    "lightning.pytorch.strategies.ddp": ("lightning", "DDPStrategy"),
    "lightning.fabric.strategies.ddp": ("lightning", "FabricStrategy"),
    "pytorch_lightning.strategies.ddp": ("pytorch_lightning", "DDPStrategy"),
    "lightning_fabric.strategies.ddp": ("pytorch_lightning", "FabricStrategy"),
}


def install() -> None:
    after_import.run("torch", lambda _: models.expect_one())
    after_import.run("torch.nn.parallel.distributed", _replace_the_wrapper)
    after_import.run("accelerate.accelerator", _enable_for_accelerate)
    after_import.run("torch.distributed.fsdp._fully_shard._fsdp_state", _attach_to_sharded_models)
    after_import.run("torch.distributed._composable.replicate", _attach_to_replicated_models)
    for name, (ours, strategy) in _STRATEGIES.items():
        after_import.run(name, functools.partial(_replace_the_strategy, ours, strategy))


def _around(owner: type, method: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original method before that method's arguments."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, method, call)


def _ours(module: str) -> Any:
    return importlib.import_module(f"..{module}", __package__)


def _replace_the_wrapper(module: ModuleType) -> None:
    def initialise(*args: Any, **kwargs: Any) -> None:
        _ours("_run.wrapping").initialise(*args, **kwargs)

    _around(module.DistributedDataParallel, "__init__", initialise)


def _attach_to_sharded_models(module: ModuleType) -> None:
    def before_forward(original: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = original(state, *args, **kwargs)
        if state._is_root and not hasattr(state, "_bucketline_has_looked"):
            _ours("_run.attaching").before_sharded_forward(state)
        return inputs

    _around(module.FSDPState, "_root_pre_forward", before_forward)


def _attach_to_replicated_models(module: ModuleType) -> None:
    _around(module._ReplicateState, "lazy_init", lambda *args: _ours("_run.attaching").initialise_replicate(*args))


def _replace_the_strategy(ours: str, name: str, module: ModuleType) -> None:
    stock = module.DDPStrategy
    library = module.__name__.removesuffix("ddp")

    # Lightning's command line reads the arguments from this signature.
    @functools.wraps(stock.__init__)
    def new(kind: type, /, *_: Any, **__: Any) -> Any:
        replacement = getattr(_ours(ours), name)
        if kind is stock:
            return object.__new__(replacement)
        # Lightning's own subclasses, for DeepSpeed and XLA, have no use for the wrapper.
        is_other_engine = any(stock in each.__bases__ and each.__module__.startswith(library) for each in kind.__mro__)
        if replacement not in kind.__mro__ and not is_other_engine:
            replace_base(kind, stock, replacement)
        return object.__new__(kind)

    stock.__new__ = staticmethod(new)


def _enable_for_accelerate(module: ModuleType) -> None:
    def initialise(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.distributed_type.name.startswith("MULTI_"):
            _ours("accelerate")._keep_policy_state_in_checkpoints(accelerator)

    _around(module.Accelerator, "__init__", initialise)
