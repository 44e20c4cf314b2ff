"""Once a model is wrapped, the heap keeps as much freed memory as its gradients take."""

import resource

import pytest
from torch import nn

import bucketline
from bucketline._ddp import allocator
from ranks import on_ranks

BLOCK_BYTES, BLOCKS = 4 << 20, 16


def faults_to_allocate_again():
    """Unlike tensors, these blocks are not aligned, so they leave no fragments that would keep the heap by chance."""
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [bytearray(BLOCK_BYTES) for _ in range(BLOCKS)]
        blocks.clear()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@on_ranks(3)
def test_freed_memory_is_not_faulted_in_again_unless_the_user_has_tuned_the_heap(me):
    def wrap():
        bucketline.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(BLOCKS))))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
        wrap()
    assert allocator._kept == 0
    wrap()
    assert faults_to_allocate_again() < BLOCK_BYTES / resource.getpagesize()
