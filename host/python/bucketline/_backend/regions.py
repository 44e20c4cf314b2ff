"""Which memory a tensor's elements lie in, to tell whether two tensors share any."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Region(NamedTuple):
    """Runs of `width` bytes, repeated from `start` along `axes`, each a length and a stride in bytes."""

    start: int
    width: int
    axes: tuple[tuple[int, int], ...] = ()

    def overlaps(self, other: "Region") -> bool:
        """True if they share a byte. Rarely it is also true of two that interleave in an irregular way."""
        gap = other.start - self.start
        if not (self.width and other.width and -other._reach() < gap < self._reach()):
            return False
        # Columns of one matrix lie in the same span, but in different parts of each row.
        periods = {stride for _, stride in self.axes + other.axes}
        return not any(self._reach(period) <= gap % period <= period - other._reach(period) for period in periods)

    def _reach(self, period: int | None = None) -> int:
        """The bytes from the first to the last, leaving out the axes that move by whole periods."""
        return self.width + sum((length - 1) * stride for length, stride in self.axes if not period or stride % period)


def has_memory(tensor: Tensor) -> bool:
    """A subclass that wraps another tensor, such as a functional collective's result, has its offset for an address."""
    return tensor.numel() == 0 or tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()


def may_share_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether any two of `tensors` lie in spans that overlap."""
    regions = sorted(region for tensor in tensors for region in regions_of(tensor))
    return any(later.start < earlier.start + earlier._reach() for earlier, later in itertools.pairwise(regions))


def regions_of(tensor: Tensor) -> list[Region]:
    # No tensor's memory overlaps a Python object, so the object's address can stand for memory that is out of sight.
    itself = Region(id(tensor), 1)
    if tensor.is_sparse:
        return [itself, *regions_of(tensor._values())]
    if tensor.numel() == 0:
        return []
    if not has_memory(tensor):
        return [itself]
    width, axes = tensor.element_size(), zip(tensor.shape, tensor.stride(), strict=True)
    moving = tuple((length, stride * width) for length, stride in axes if length > 1 and stride)
    return [Region(tensor.data_ptr(), width, moving)]
