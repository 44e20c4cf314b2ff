"""PyTorch's composable `replicate`, which keeps a wrapper out of sight and calls it from the model's hooks."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._ddp.wrapper import DistributedDataParallel
from .._support import models

MODULE = "torch.distributed._composable.replicate"


def state_of(model: nn.Module) -> Any:
    """None if `model` is not under `replicate`."""
    module = sys.modules.get(MODULE)
    return module.replicate.state(model) if module and isinstance(model, module.DDP) else None


def is_whole(mesh: Any) -> bool:
    """Whether a mesh is just a process group, and no part of one with other kinds of parallelism."""
    return bool(mesh.ndim == 1 and mesh._get_root_mesh() == mesh)


def is_wrapping() -> bool:
    return not isinstance(sys.modules[MODULE].DistributedDataParallel, type)


def wrap(state: Any, initialise: Callable[[], None], options: Mapping[str, Any]) -> DistributedDataParallel:
    """`initialise` makes the wrapper of `state`, and finds its class under a global name."""

    def make(parameters: nn.ParameterList, device_mesh: Any = None, **theirs: Any) -> DistributedDataParallel:
        if device_mesh is not None:
            theirs |= (
                {"process_group": device_mesh.get_group()} if is_whole(device_mesh) else {"device_mesh": device_mesh}
            )
        named = _by_name(type(state.module).__name__, dict(zip(state._param_names, parameters, strict=True)))
        return DistributedDataParallel(named, **{**theirs, **options})

    module: Any = sys.modules[MODULE]
    stock, module.DistributedDataParallel = module.DistributedDataParallel, make
    try:
        initialise()
    finally:
        module.DistributedDataParallel = stock
    # PyTorch queues communication hooks, and hands them over only while it makes the wrapper.
    state.module.register_forward_pre_hook(lambda *_: state.register_comm_hook(), prepend=True)
    wrapper: DistributedDataParallel = state._ddp
    models.add(state.module, wrapper)
    return wrapper


def _by_name(model_name: str, parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """`replicate` gives the wrapper a list, in which policies and the page would see only numbers."""
    root: nn.Module = type(model_name, (nn.Module,), {})()
    for name, parameter in parameters.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_parameter(last, parameter)
    return root
