"""A long run leaks nothing."""

import os
from pathlib import Path

import pytest
import torch

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, on_ranks
from reference import Custom, Tagger, tokens


def footprint():
    resident_kib = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return resident_kib, len(os.listdir("/proc/self/fd")), len(mappings)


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
    resident_kib, descriptors, mappings = (late - early for early, late in zip(before, after, strict=True))
    assert resident_kib < 1024 and descriptors <= 0 and mappings <= 4, (before, after)
