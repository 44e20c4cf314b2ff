"""Ways to wait for a rank, and to hold one back."""

import contextlib
import time

import torch
import torch.distributed as dist

import bucketline
from reference import net_loss, small_net


def signals(me):
    """A way to hold a rank back that does not involve the group."""
    return dist.FileStore(str(me.folder / "signals"), -1)


def wait_for_the_others(me):
    signals(me).wait([f"done {rank}" for rank in range(me.size) if rank != me.rank])


@contextlib.contextmanager
def then_say_done(me):
    try:
        yield
    finally:
        signals(me).set(f"done {me.rank}", "")


def training():
    model = bucketline.DistributedDataParallel(small_net())
    for step in range(2):
        net_loss(model, dist.get_rank(), step).backward()
    return lambda: net_loss(model, dist.get_rank(), 2).backward()


def all_reduce(**options):
    return dist.all_reduce(torch.ones(3), **options)


# Each prepares on all ranks, and returns something that waits for the last rank.
WAITS = {
    "blocking": lambda: all_reduce,
    "background": lambda: lambda: all_reduce(async_op=True).wait(),
    "queued": lambda: lambda: (all_reduce(async_op=True), time.sleep(0.05), all_reduce()),
    "future": lambda: lambda: all_reduce(async_op=True).get_future().wait(),
    "recv": lambda: lambda: dist.recv(torch.ones(1), dist.get_world_size() - 1),
    "send": lambda: lambda: dist.send(torch.ones(1 << 20), dist.get_world_size() - 1),
    "backward": training,
}
