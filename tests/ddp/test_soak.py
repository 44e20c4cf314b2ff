"""A long run leaks nothing."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, on_ranks
from reference import Custom, Tagger, tokens


class MallocInfo(ctypes.Structure):
    NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = tuple((name, ctypes.c_int) for name in NAMES)


def footprint():
    """Memory is counted as what is allocated. What is resident moves by megabytes as the kernel drops library code."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    gc.collect()
    heap, descriptors = mallinfo(), [*Path("/proc/self/fd").iterdir()]
    shared = [link.stat().st_blocks * 512 for link in descriptors if "memfd:" in os.path.realpath(link)]
    assert shared
    return {
        "heap KiB": (heap.uordblks + heap.hblkhd) // 1024,
        "shared KiB": sum(shared) // 1024,
        "objects": sys.getallocatedblocks(),
        "descriptors": len(descriptors),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


@pytest.mark.timeout(900)
@on_ranks(2, patience_s=850)
def test_20_000_steps_leave_memory_descriptors_and_mappings_flat(me):
    large = torch.nn.Parameter(torch.zeros(8192))
    model = Custom(lambda self, ids: self.tagger(ids).sum() + self.large.sum(), tagger=Tagger(), large=large)
    wrapped, ids = DistributedDataParallel(model), tokens(me.rank, 0)

    def run(steps):
        kept = None
        for step in range(steps):
            # A kept gradient makes the reducer replace a buffer, which must then be freed.
            kept = large.grad if step % 100 == 0 else kept
            wrapped.zero_grad()
            wrapped(ids).backward()
        return footprint()

    before, after = run(5_000), run(15_000)
    assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())
    allowed = {"heap KiB": 512, "shared KiB": 512, "objects": 1000, "descriptors": 0, "mappings": 4}
    assert all(after[what] - before[what] <= growth for what, growth in allowed.items()), (before, after)
