"""Attaches to a model under `fully_shard` or `replicate` at its first forward, unless the script has done that."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from .._ddp.backward import in_backward
from .._fsdp import composable, layout
from .._fsdp.attach import attach


def before_sharded_forward(state: Any) -> None:
    """`state` is that of a root module. A forward without gradients may be one rank's alone."""
    if not torch.is_grad_enabled() or in_backward():
        return
    model = state._modules[0]
    # It may be unfrozen later, as a GAN's discriminator is.
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return
    state._bucketline_has_looked = True
    if not any(hasattr(group.fsdp, "_bucketline") for group in layout.find_groups(model)):
        try:
            attach(model)
        except ValueError as refusal:
            logging.getLogger("bucketline").warning("this model is left as it is: %s", refusal)


def initialise_replicate(original: Callable[[Any], None], state: Any) -> None:
    """Stands for the `lazy_init` of its state. `attach` calls that too, and has then chosen the wrapper."""
    mesh = state._init_kwargs.get("device_mesh")
    is_supported = state._init_kwargs.get("mixed_precision") is None and (mesh is None or composable.is_whole(mesh))
    if composable.is_wrapping() or not is_supported:
        original(state)
    else:
        composable.wrap(state, lambda: original(state), {})
