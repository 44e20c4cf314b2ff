"""The backend's collectives, beside PyTorch's own."""

import functools

import torch
import torch.distributed as dist

from card import DEVICE, claim
from measure import in_turns, seconds
from ranks import seeded

TABLE, LOOKUPS = (1_000_000, 64), (1_000, 50_000)


def small_collectives(me):
    """The host's time, which is all of a small collective's cost that two ranks on one card can show."""
    claim(me)
    groups, tensor = (None, dist.new_group(backend="nccl")), torch.zeros(256, device=DEVICE)
    gathered = tensor.repeat(me.size)
    calls = {
        "all_reduce": lambda group: dist.all_reduce(tensor, group=group),
        "all_reduce in the background": lambda group: dist.all_reduce(tensor, group=group, async_op=True).wait(),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(gathered, tensor, group=group),
    }
    return {
        f"us of the host for {name} of 1 KiB, against PyTorch's NCCL backend": in_turns(
            lambda work: 1e6 * seconds(work, 30, host_only=True), *(functools.partial(call, group) for group in groups)
        )
        for name, call in calls.items()
    }


def sparse_all_reduce(me):
    def reducer(group, lookups):
        rows = torch.randint(TABLE[0], (1, lookups), generator=seeded(me.rank)).to(DEVICE)
        values = torch.randn(lookups, TABLE[1], device=DEVICE)
        return lambda: dist.all_reduce(
            torch.sparse_coo_tensor(rows, values, TABLE, check_invariants=False), group=group
        )

    claim(me)
    gloo = dist.new_group(backend="gloo")
    return {
        f"ms for a sparse all-reduce of {count} rows, against Gloo": in_turns(
            lambda work: 1e3 * seconds(work, 3), reducer(None, count), reducer(gloo, count)
        )
        for count in LOOKUPS
    }
