"""Makes each of a group's collectives see the results of those before it.

The native queue keeps that order for tensors that it uses in place. But any other tensor is copied when the call is
made, and its result is copied back when the work is seen done. So a call first waits for the unfinished work that
writes its tensors, unless both use them in place.
"""

from collections.abc import Sequence

from torch import Tensor

from .. import _native
from .regions import Region, regions_of
from .work import Work

_LEAST_TO_PRUNE = 32


class PendingWork:
    """A group's background work. Futures' threads use it too, so it is only ever gone through in a copy."""

    def __init__(self) -> None:
        # Work whose results still have to be copied to the caller's tensors, and where those lie.
        self.to_copy_back: dict[Work, list[Region]] = {}
        # Calls that write in place, with the address and the length of each tensor. Many of them are done.
        self._in_place: dict[_native.Work, list[tuple[int, int]]] = {}
        self._prune_at = _LEAST_TO_PRUNE

    def add_copying(self, work: Work, targets: Sequence[Tensor]) -> None:
        """It stays until it is seen done, so that its results arrive even if the caller drops it."""
        work.keep_in(self.to_copy_back, [each for tensor in targets for each in regions_of(tensor)])

    def add_in_place(self, running: Sequence[_native.Work], targets: Sequence[Tensor]) -> None:
        spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in targets]
        for call in running:
            self._in_place[call] = spans
        if len(self._in_place) >= self._prune_at:
            self._prune()

    def before_use_in_place(self, tensor: Tensor) -> None:
        used = regions_of(tensor)
        for work, written in self.to_copy_back.copy().items():
            if any(one.overlaps(other) for one in used for other in written):
                work.conclude()

    def before_copying(self, tensor: Tensor) -> None:
        if self.to_copy_back:
            self.before_use_in_place(tensor)
        if self._in_place:
            self._prune()
            used = regions_of(tensor)
            for call, spans in self._in_place.copy().items():
                if any(one.overlaps(Region(*span)) for one in used for span in spans):
                    call.wait(None)

    def after_blocking_call(self) -> None:
        """All ranks have then made the earlier calls. A device may still be at them, and its stream waits for that."""
        for work in self.to_copy_back.copy():
            if not work.is_completed() and work.is_on_device():
                work.conclude()

    def copy_back_finished(self) -> None:
        for work in self.to_copy_back.copy():
            work.is_completed()

    def _prune(self) -> None:
        for call in self._in_place.copy():
            if call.is_done():
                self._in_place.pop(call, None)
        self._prune_at = max(_LEAST_TO_PRUNE, 2 * len(self._in_place))
