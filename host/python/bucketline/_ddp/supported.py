"""The arguments of PyTorch's wrapper, and those among them that bucketline's refuses."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch._dynamo
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as Stock

from .declared import shared_parameters

_STOCK_SIGNATURE = inspect.signature(Stock.__init__)


def stock_arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those that were given, by name."""
    arguments = dict(_STOCK_SIGNATURE.bind(None, *args, **kwargs).arguments)
    del arguments["self"]
    return arguments


def refuse(feature: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"bucketline.DistributedDataParallel does not support {feature}; {remedy}")


def check_supported(arguments: Mapping[str, Any]) -> None:
    if _is_sharded(arguments["module"]):
        raise refuse("a model under fully_shard", "call bucketline.attach(model) in place of wrapping it")
    if arguments.get("device_mesh") is not None:
        raise refuse("device_mesh", "pass process_group=device_mesh.get_group()")
    if arguments.get("mixed_precision") is not None:
        raise refuse("mixed_precision", "use torch.autocast, or bucketline.MasterWeights")
    if torch._dynamo.utils.get_optimize_ddp_mode() == "python_reducer":  # type: ignore[no-untyped-call]
        raise refuse('optimize_ddp="python_reducer"', "leave torch._dynamo.config.optimize_ddp at its default")
    if (arguments.get("delay_all_reduce_named_params") is None) != (arguments.get("param_to_hook_all_reduce") is None):
        raise ValueError("delay_all_reduce_named_params and param_to_hook_all_reduce need to be set at the same time")


def _is_sharded(module: nn.Module) -> bool:
    """A sharded part whose parameters the wrapper is told to ignore does not count."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None or not isinstance(module, nn.Module):
        return False
    parts = (part for part in module.modules() if isinstance(part, fsdp.FSDPModule))
    sharded = {id(parameter) for part in parts for parameter in part.parameters()}
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return any(id(parameter) in sharded for parameter in shared_parameters(module, ignored).values())
