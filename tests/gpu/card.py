"""Gives a rank its CUDA device: a real one under `tests/gpu/run`, and otherwise the stand-in.

On the stand-in, CPU tensors pose as the device's, so all of bucketline runs but for its few calls to `torch.cuda`.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bucketline._support import cuda
from rank_processes import BEFORE_GROUP
from ranks import cases_on_ranks, on_ranks

CARDS = int(os.environ.get("BUCKETLINE_TEST_CARDS", "0"))
IS_REAL = CARDS > 0
SEVERAL = max(2, CARDS) if IS_REAL else 3
SIZES = (1, SEVERAL) if IS_REAL else (2, SEVERAL)
DEVICE = "cuda" if IS_REAL else "cpu"
# On a card, one hang must not use up the time of all the other tests.
PATIENCE_S = 45 if IS_REAL else 280

needs_a_card = pytest.mark.skipif(not IS_REAL, reason="PyTorch's own CUDA code does not run on the stand-in")
needs_the_stand_in = pytest.mark.skipif(IS_REAL, reason="it looks into the stand-in")


@functools.cache
def stand_in_path():
    return subprocess.check_output([Path(__file__).parents[1] / "stand_in" / "build"], text=True).strip()


class StandIn:
    def __init__(self):
        os.environ["BUCKETLINE_NCCL_LIBRARY"] = stand_in_path()
        self.library = ctypes.CDLL(stand_in_path())
        self.library.stand_in_fault.restype = ctypes.c_char_p
        self.library.stand_in_count.restype = ctypes.c_uint64
        self.stream = 0
        device = cuda.Device(torch.device("cpu"), 0, lambda: self.stream)
        cuda.device_of = lambda tensor: None if hasattr(tensor, "stays_on_cpu") else device
        cuda.future_on = lambda _: torch.futures.Future()
        cuda.side_stream = lambda _: contextlib.nullcontext()
        cuda.mark_stream = self._mark_stream

    def _mark_stream(self, _):
        def follow():
            assert self.library.cuStreamWaitEvent(ctypes.c_void_p(self.stream), event, 0) == 0

        # The host waits for the default stream's work.
        if not self.stream:
            return lambda: None
        assert self.library.cuEventCreate(ctypes.byref(event := ctypes.c_void_p()), 0) == 0
        assert self.library.cuEventRecord(event, ctypes.c_void_p(self.stream)) == 0
        return follow

    def count(self, what):
        return self.library.stand_in_count(what.encode())


@functools.cache
def claim(me):
    """To be called in a rank, before it uses CUDA. Returns the stand-in, if that is what it runs on."""
    if not IS_REAL:
        return StandIn()
    if me.size > CARDS:
        # NCCL refuses two ranks on one card unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{me.rank}", NCCL_MNNVL_ENABLE="0")
        os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(me.rank % CARDS)
    torch.backends.cudnn.allow_tf32 = False
    return None


BEFORE_GROUP.append(claim)


@contextlib.contextmanager
def on_card(me):
    stand_in = claim(me)
    yield stand_in
    if stand_in:
        assert stand_in.library.stand_in_fault() is None
    else:
        torch.cuda.synchronize()


def cases_on_cards(*sizes, **options):
    return cases_on_ranks(*(sizes or SIZES), around=on_card, patience_s=PATIENCE_S, **options)


def on_cards(*sizes, **options):
    return on_ranks(*sizes, patience_s=PATIENCE_S, **options)


def keep_on_cpu(module):
    for tensor in [*module.cpu().parameters(), *module.buffers()]:
        tensor.stays_on_cpu = True
    return module


def bytes_of(tensor):
    """A sparse tensor's indices come first."""
    parts = [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor.detach()]
    return torch.cat([part.new_empty(part.numel()).copy_(part.flatten()).view(torch.uint8).cpu() for part in parts])


def assert_same_on_all_cards(tensors):
    """Bit for bit. An entry may be None."""
    own = torch.cat([torch.ones(1, dtype=torch.uint8) if each is None else bytes_of(each) for each in tensors]).to(
        DEVICE
    )
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    assert all(other.equal(own) for other in gathered), "the ranks differ"
