"""Keeps glibc from giving the memory of autograd's gradients back to the kernel in every step.

A step frees them all at once. Unless some other block happens to lie above them, glibc then shrinks its heap, and the
next backward takes a page fault for every 4 KiB of gradient, which can add half to a step.
"""

import ctypes
import os
from collections.abc import Sequence

from .declared import Declared

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its own threshold as far as this, but stops adapting once either is set. Larger blocks are always mapped.
_LARGEST_IN_HEAP = 32 << 20
_LEAST_WORTH_KEEPING = 8 << 20

_kept = 0


def keep_memory_for(declared: Sequence[Declared]) -> None:
    global _kept
    sizes = (
        each.shape.numel() * each.dtype.itemsize
        for each in declared
        if each.trainable and not each.device and not each.sparse
    )
    total = sum(size for size in sizes if size < _LARGEST_IN_HEAP)
    is_tuned = (
        any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ) or "GLIBC_TUNABLES" in os.environ
    )
    if total >= _LEAST_WORTH_KEEPING and not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        _kept = max(_kept, min(2 * (total + _LARGEST_IN_HEAP), 2**31 - 1))
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _kept)


def give_back() -> None:
    """Returns all free memory once. A new plan may need less, and early steps leave holes that no gradient fits."""
    if _kept and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
