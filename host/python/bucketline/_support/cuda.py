"""All that the package asks of `torch.cuda`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future


@dataclass(frozen=True, eq=False)
class Device:
    """A CUDA device, as the native module is told of it."""

    torch_device: torch.device
    ordinal: int
    current_stream: Callable[[], int]


def device_of(tensor: Tensor) -> Device | None:
    """None for the CPU."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise RuntimeError(f"bucketline works on the CPU and on CUDA, but this tensor is on {tensor.device}")
    return _device(tensor.get_device())


@functools.cache
def _device(ordinal: int) -> Device:
    return Device(
        torch.device("cuda", ordinal), ordinal, functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)
    )


def nccl_counters() -> list[Callable[[], int]]:
    """For each of PyTorch's groups whose kernels wait for other ranks, what gives its number of collectives so far."""
    cuda, groups = torch.device("cuda"), dist.distributed_c10d._world.pg_map
    backends = [group._get_backend(cuda) for group in groups if cuda in group._device_types]
    return [_counter_of(backend) for backend in backends if backend.name() != "gloo"]


def _counter_of(backend: Any) -> Callable[[], int]:
    counter: Callable[[], int] = backend._get_sequence_number_for_group
    try:
        counter()
    except RuntimeError:
        # One that keeps no count may have made a collective at any time.
        return itertools.count().__next__
    return counter


def mark_stream(device: Device) -> Callable[[], None]:
    """Returns what makes the stream that is current later wait for the work that the current one has now."""
    event = torch.cuda.current_stream(device.torch_device).record_event()
    return lambda: torch.cuda.current_stream(device.torch_device).wait_event(event)


def future_on(device: Device) -> Future[Any]:
    """Whoever takes its result has their stream wait for the one that was current when it was set."""
    return Future(devices=[device.torch_device])


@contextlib.contextmanager
def side_stream(device: Device) -> Iterator[None]:
    """Makes a stream current that the trainer's work is not on."""
    with torch.cuda.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: Device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device.torch_device)
