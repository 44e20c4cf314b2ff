"""Compares fingerprints among ranks that may not all come.

A rank that steps an optimizer cannot know that the others do: it may be training on alone. A collective would hang
there, so the ranks meet in the group's store, and wait only briefly.
"""

import contextlib
import logging
import time
import weakref
from dataclasses import dataclass

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .._backend.groups import store_of
from .fingerprint import first_difference

_EQUAL = b"equal"
_LONGEST_PAUSE_S = 0.02


@dataclass(frozen=True)
class Difference:
    key: int
    ranks: tuple[int, int]


@dataclass(frozen=True)
class Outcome:
    difference: Difference | None = None
    all_agree: bool = False
    is_alone: bool = False
    """Whether this rank waited, and no other came."""


class Comparisons:
    """The ranks pair their comparisons by the number of steps before them, and by their order since the last step."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        # A store that outlived its group would keep its port.
        self._group = weakref.ref(group)
        self._rank, self._size = group.rank(), group.size()
        self._name = name
        self._steps = self._since_step = 0
        self._waits = True
        self._unanswered: str | None = None
        self._previous: str | None = None

    def step_finished(self) -> None:
        self._steps += 1
        self._since_step = 0
        self._unanswered = None

    def catch_up(self) -> Outcome | None:
        """If the last comparison had no answer, this stands in for the next, which spares a lone rank the work."""
        if self._unanswered is None:
            return None
        outcome = Outcome()
        with contextlib.suppress(RuntimeError):
            if (store := self._store()) is not None:
                outcome = self._await(store, self._unanswered, 0) or outcome
        if outcome.all_agree:
            return None
        self._since_step += 1
        return outcome

    def compare(self, own: bytes, wait_s: float) -> Outcome:
        key = self._unanswered = f"bucketline/comparison/{self._name}/{self._steps}/{self._since_step}"
        self._since_step += 1
        waits, self._waits = self._waits, False
        # The store ends with the rank that serves it, which leaves nobody to compare with.
        with contextlib.suppress(RuntimeError):
            if (store := self._store()) is not None:
                self._post(store, key, own)
                if outcome := self._await(store, key, wait_s if waits else 0):
                    return outcome
                if waits:
                    logging.getLogger("bucketline").info("not all ranks came to compare an optimizer's gradients")
                    return Outcome(is_alone=store.add(f"{key}/count", 0) == 1)
        return Outcome()

    def _store(self) -> Store | None:
        group = self._group()
        return None if group is None else store_of(group)

    def _post(self, store: Store, key: str, own: bytes) -> None:
        first = store.compare_set(f"{key}/first", "", b"%d %b" % (self._rank, own))  # type: ignore[arg-type]
        rank, theirs = first.split(b" ", 1)
        is_last = False
        if (differing := first_difference(own, theirs)) is not None:
            store.compare_set(f"{key}/verdict", "", f"{differing} {int(rank)} {self._rank}")
        elif is_last := store.add(f"{key}/count", 1) == self._size:
            store.set(f"{key}/verdict", _EQUAL.decode())
        # No rank reads the previous comparison once all have come to this one, or have made a step since.
        if self._previous and (is_last or (self._since_step == 1 and int(rank) == self._rank)):
            for part in ("first", "count", "verdict"):
                store.delete_key(f"{self._previous}/{part}")
        self._previous = key

    def _await(self, store: Store, key: str, wait_s: float) -> Outcome | None:
        # The store's own wait logs an error when it runs out.
        start = time.monotonic()
        while not store.check([f"{key}/verdict"]):
            if (waited := time.monotonic() - start) >= wait_s:
                return None
            time.sleep(min(waited / 4, _LONGEST_PAUSE_S))
        # Unlike `get`, this does not wait for a key that has just been deleted.
        verdict = store.compare_set(f"{key}/verdict", "", _EQUAL.decode())
        self._waits, self._unanswered = True, None
        if verdict == _EQUAL:
            return Outcome(all_agree=True)
        differing, one, other = map(int, verdict.split())
        return Outcome(Difference(differing, (min(one, other), max(one, other))))
