"""What is asked of a process group, whatever its backend."""

import contextlib
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .collectives import Collectives


def store_of(group: dist.ProcessGroup) -> Store | None:
    """The store that the group formed in. None if it was destroyed, or not made by `torch.distributed`."""
    known = dist.distributed_c10d._world.pg_map.get(group)
    return known[1] if known else None


def count_collectives(group: dist.ProcessGroup) -> int:
    """A number that grows with each collective that this rank calls. Gloo counts messages too."""
    if isinstance(group, Collectives):
        return group.collectives_called
    count = 0
    for device in group._device_types:
        backend: Any = group._get_backend(device)
        # Not every backend keeps a count.
        with contextlib.suppress(RuntimeError, AttributeError):
            count += backend._get_sequence_number_for_group()
    return count
