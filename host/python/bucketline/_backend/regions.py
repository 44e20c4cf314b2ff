"""Which memory a tensor's elements lie in, to tell whether two tensors share any."""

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


def regions_of(tensor: Tensor) -> list[Region]:
    # No tensor's memory overlaps a Python object, so the object's address can stand for memory that is out of sight.
    itself = Region(id(tensor), 1)
    if tensor.is_sparse:
        return [itself, *regions_of(tensor._values())]
    if tensor.numel() == 0:
        return []
    if tensor.data_ptr() == 0:
        return [itself]
    width, axes = tensor.element_size(), zip(tensor.shape, tensor.stride(), strict=True)
    moving = tuple((length, stride * width) for length, stride in axes if length > 1 and stride)
    return [Region(tensor.data_ptr(), width, moving)]
