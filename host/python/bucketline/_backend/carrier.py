"""`BUCKETLINE_NETWORK=torch`: the job's own process group carries a wrapped model's bytes between hosts."""

import logging
import os
import time

import torch
import torch.distributed as dist

_POLL_S = 0.0002


class TorchCarrier:
    """Called from the network's threads. It uses only tagged messages, which have no order among the collectives."""

    def __init__(self, group: dist.ProcessGroup, polls: bool) -> None:
        self._group = group
        self._polls = polls

    def send(self, rank: int, tag: int, payload: bytearray) -> None:
        self._wait(self._group.send([torch.frombuffer(payload, dtype=torch.uint8)], rank, tag))

    def receive(self, rank: int, tag: int, size: int) -> bytearray:
        payload = bytearray(size)
        self._wait(self._group.recv([torch.frombuffer(payload, dtype=torch.uint8)], rank, tag))
        return payload

    def _wait(self, work: dist.Work) -> None:
        while self._polls and not work.is_completed():
            time.sleep(_POLL_S)
        work.wait()


def choose_carrier(group: dist.ProcessGroup) -> TorchCarrier | None:
    """None stands for bucketline's own TCP."""
    network = os.environ.get("BUCKETLINE_NETWORK") or "tcp"
    if network not in ("tcp", "torch"):
        raise ValueError(f"BUCKETLINE_NETWORK must be 'tcp' or 'torch', not {network!r}")
    if network == "tcp":
        return None
    cpu = torch.device("cpu")
    backend = type(group._get_backend(cpu)).__name__ if cpu in group._device_types else None
    if backend not in ("ProcessGroupGloo", "ProcessGroupMPI"):
        logging.getLogger("bucketline").warning(
            "BUCKETLINE_NETWORK=torch needs a group with a Gloo or MPI backend for the CPU, such as "
            "'cpu:gloo,cuda:nccl'; this model's has none, so it uses bucketline's own TCP"
        )
        return None
    # A wait under MPI holds the lock that every other call needs, and under Gloo only a wait finishes a message.
    return TorchCarrier(group, polls=backend == "ProcessGroupMPI")
