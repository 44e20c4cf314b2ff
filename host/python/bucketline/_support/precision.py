"""What clipping, loss scaling and master weights share: gradients of any layout, in at least f32."""

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def widened(gradient: Tensor) -> Tensor:
    """At least f32, with duplicate rows summed in that type. It shares `gradient`'s memory if nothing has to change."""
    wide = gradient.detach().to(torch.promote_types(gradient.dtype, torch.float32))
    return wide.coalesce() if wide.is_sparse else wide


def values_of(gradient: Tensor) -> Tensor:
    """A dense view of the elements that are stored."""
    if gradient.layout == torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def overwrite(gradient: Tensor, source: Tensor) -> None:
    """In place, as others may hold `gradient`. Both have one layout."""
    if gradient.is_sparse:
        gradient.data = source.to(gradient.dtype)
    else:
        gradient.detach().copy_(source)
