"""What Fabric's DDP strategy does differently on bucketline. Fabric comes under two names, which share this."""

from abc import ABC
from collections.abc import Callable
from typing import Any

from torch import nn

from .._ddp.wrapper import DistributedDataParallel
from . import checkpoints


# Python lets a strategy with this mixin replace Lightning's as a base only if both have the same root.
class WrapsForFabric(ABC):
    _determine_ddp_device_ids: Callable[[], list[int] | None]
    _ddp_kwargs: dict[str, Any]

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(module, device_ids=self._determine_ddp_device_ids(), **self._ddp_kwargs)

    def wrapper_of(self, model: nn.Module) -> DistributedDataParallel:
        """The wrapper inside a `model` that `fabric.setup` has returned."""
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                return module
        raise ValueError("this model has no wrapper; pass the one that fabric.setup returned")

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        own = {key: checkpoints.state_of(wrapper) for key, wrapper in _wrappers(state).items()}
        states = {key: checkpoints.gather(each) for key, each in own.items() if each is not None}
        whole = {**state, checkpoints.KEY: states} if states else state
        super().save_checkpoint(path, whole, *args, **kwargs)  # type: ignore[misc]

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        rest: dict[str, Any] = super().load_checkpoint(path, state, *args, **kwargs)  # type: ignore[misc]
        if isinstance(state, dict):
            states = rest.pop(checkpoints.KEY, {})
            for key, wrapper in _wrappers(state).items():
                checkpoints.restore(wrapper, states.get(key))
        return rest


def _wrappers(state: dict[str, Any]) -> dict[str, DistributedDataParallel]:
    return {key: wrapper for key, value in state.items() for wrapper in checkpoints.wrappers_among([value])}
