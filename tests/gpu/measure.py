"""Ways to measure work on a card."""

import time

import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

ROUNDS = 7


def settle():
    torch.cuda.synchronize()
    dist.barrier()
    torch.cuda.synchronize()


def seconds(work, repeats, host_only=False):
    """For one call. With `host_only`, the clock stops when the last is queued."""
    settle()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if not host_only:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def in_turns(measure, *contenders):
    """Each round's figure for every contender, after a round to warm up."""
    return [tuple(map(measure, contenders)) for _ in range(1 + ROUNDS)][1:]


def device_work(work):
    """The name and the microseconds of each kernel and copy that `work` queues."""
    settle()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return [(event.name, event.device_time) for event in events if not event.is_user_annotation]
