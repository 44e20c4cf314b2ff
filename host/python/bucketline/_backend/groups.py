"""What is asked of a process group, whatever its backend."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .carrier import choose_carrier
from .collectives import Collectives
from .registry import ProcessGroup
from .rendezvous import Rendezvous


def store_of(group: dist.ProcessGroup) -> Store | None:
    """The store that the group formed in. None if it was destroyed, or not made by `torch.distributed`."""
    known = dist.distributed_c10d._world.pg_map.get(group)
    return known[1] if known else None


def rendezvous_of(group: dist.ProcessGroup) -> Rendezvous:
    """A wrapper has a channel of its own, so it needs only the store and the timeout of `group`."""
    timeout = dist.distributed_c10d.default_pg_timeout
    if isinstance(group, ProcessGroup):
        timeout = group.timeout
    elif group._device_types:
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", timeout)
    if torch.device("cpu") in group._device_types:
        # A store cannot tell that a rank has died, but the group can.
        options = dist.BarrierOptions()
        options.device, options.asyncOp = torch.device("cpu"), False
        if (work := group.barrier(opts=options)) is not None:
            work.wait()
    # The very store that our own group formed in, by which the new channel asks that group who is alive.
    store = (None if isinstance(group, ProcessGroup) else store_of(group)) or group.get_group_store()
    return Rendezvous(store, group.rank(), group.size(), timeout.total_seconds(), choose_carrier(group))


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


def count_unseen_collectives(group: dist.ProcessGroup) -> int:
    """The same for `group` and the default group, as far as they are another backend's, whose waits cannot be timed."""
    groups = {group, dist.group.WORLD}
    return sum(count_collectives(each) for each in groups if each is not None and not isinstance(each, Collectives))


def count_all_collectives() -> int:
    """The same for all of the process's groups."""
    return sum(map(count_collectives, [*dist.distributed_c10d._world.pg_map]))
