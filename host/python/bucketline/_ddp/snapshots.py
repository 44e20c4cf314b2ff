"""Lets rank 0 evaluate without waiting for the other ranks, which still get its buffers if they evaluate too.

Rank 0 cannot know whether they will. So the first rank to begin an evaluation decides, by one key in the group's store.
If that is rank 0, it leaves a snapshot of its buffers there and goes on. Otherwise the ranks broadcast as usual.

A rank that has called more collectives than rank 0 had at that snapshot is in a later evaluation, for which rank 0 may
have other buffers. So until all ranks have had theirs, rank 0 leaves a new snapshot after each further collective. A
log in the store gives those, and what the readers have done, one order.
"""

import enum
import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from .._backend.groups import store_of

_BROADCAST = b"broadcast"
# A TCPStore refuses values of more than 8 MiB.
_CHUNK_BYTES = 4 << 20
# A broadcast costs less than a snapshot, which counts if all ranks run a forward under `no_grad` in every step.
_HEAD_START_S = 0.01
_POLL_S = 0.0005
_LONGEST_PAUSE_S = 0.05
# Rank 0 may never come to a later evaluation, as when the ranks take turns.
_WAIT_FOR_RANK_0_S = 10.0


@dataclass(frozen=True)
class Snapshot:
    description: Any
    """Whatever JSON can hold."""
    data: bytes

    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


class _Event(str, enum.Enum):
    RENEWED = "renewed"
    READ = "read"
    STOPPED_WAITING = "stopped waiting"


class _Entry(NamedTuple):
    event: _Event
    collectives: int
    # For a rank that has stopped waiting, the digest of the buffers that it evaluates with.
    digest: str = ""


class Snapshots:
    """The arguments place an evaluation: `evaluation` is the ranks' name for the first since a training forward, `step`
    the number of steps before it, and `collectives` the number that the script has called since the last broadcast.
    """

    def __init__(self, group: dist.ProcessGroup, model_id: str) -> None:
        self._store: Any = PrefixStore(f"bucketline/{model_id}", store_of(group) or group.get_group_store())
        self._rank, self._readers = group.rank(), group.size() - 1
        self._steps_of_keys: dict[str, int] = {}
        # The place of the last snapshot, while some rank may still need another.
        self._unread: tuple[str, int, int] | None = None

    # Rank 0

    def offer(self, evaluation: str, step: int, collectives: int, take_snapshot: Callable[[], Snapshot]) -> bool:
        """Returns False if another rank came first, and waits in a broadcast."""
        self._delete_keys_before(step)
        self._steps_of_keys[evaluation], self._unread = step, None
        deadline = time.monotonic() + _HEAD_START_S
        while not self._store.check([evaluation]):
            if time.monotonic() > deadline:
                self._write(f"{evaluation}/{collectives}", step, take_snapshot())
                self._set(f"{evaluation}/log", step, "\n")
                if self._store.compare_set(evaluation, "", str(collectives)) == _BROADCAST:
                    return False
                self._unread = (evaluation, step, collectives)
                return True
            time.sleep(_POLL_S)
        return False

    def renew(self, collectives: int, take_snapshot: Callable[[], Snapshot]) -> None:
        """For each further forward before the next broadcast."""
        if self._unread is None or collectives == self._unread[2]:
            return
        (evaluation, step, _), self._unread = self._unread, None
        served = [entry for entry in self._log(evaluation) if entry.event != _Event.RENEWED]
        if sum(entry.event == _Event.READ or entry.collectives < collectives for entry in served) >= self._readers:
            return
        self._unread, snapshot = (evaluation, step, collectives), take_snapshot()
        self._write(f"{evaluation}/{collectives}", step, snapshot)
        self._append(evaluation, renewal := _Entry(_Event.RENEWED, collectives))
        log = self._log(evaluation)
        for entry in log[: log.index(renewal)]:
            if entry[:2] == (_Event.STOPPED_WAITING, collectives) and entry.digest != snapshot.digest():
                raise RuntimeError(
                    f"rank 0 came to this evaluation more than {_WAIT_FOR_RANK_0_S:g} s after another rank, which has "
                    f"gone on with the buffers that rank 0 evaluated alone with, and they have changed since. Call "
                    f"torch.distributed.barrier() just before this evaluation, or evaluate alone with model.module"
                )

    def _write(self, name: str, step: int, snapshot: Snapshot) -> None:
        starts = range(0, len(snapshot.data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._set(f"{name}/{number}", step, snapshot.data[start : start + _CHUNK_BYTES])
        self._set(name, step, json.dumps([snapshot.description, len(starts)]))

    def _set(self, key: str, step: int, value: str | bytes) -> None:
        self._store.set(key, value)
        self._steps_of_keys[key] = step

    def _delete_keys_before(self, step: int) -> None:
        """A step waits for all ranks, so none of them is still reading these."""
        for key in [key for key, made in self._steps_of_keys.items() if made < step]:
            self._store.delete_key(key)
            del self._steps_of_keys[key]

    # The other ranks

    def take(
        self, evaluation: str, collectives: int, apply: Callable[[Snapshot], None], take_own: Callable[[], Snapshot]
    ) -> bool:
        """Returns False if rank 0 has not come yet; it will then broadcast."""
        if (answer := self._store.compare_set(evaluation, "", _BROADCAST)) == _BROADCAST:
            return False
        first = int(answer)
        found = first if collectives <= first else self._await_renewal(evaluation, collectives)
        apply(self._read(f"{evaluation}/{first if found is None else found}"))
        if found is not None:
            self._append(evaluation, _Entry(_Event.READ, collectives))
            return True
        self._append(evaluation, _Entry(_Event.STOPPED_WAITING, collectives, take_own().digest()))
        # If rank 0 has come just before that entry, it has not seen it.
        if (found := self._find_renewal(evaluation, collectives)) is not None:
            apply(self._read(f"{evaluation}/{found}"))
        return True

    def _await_renewal(self, evaluation: str, collectives: int) -> int | None:
        start = time.monotonic()
        while (found := self._find_renewal(evaluation, collectives)) is None:
            if (waited := time.monotonic() - start) >= _WAIT_FOR_RANK_0_S:
                break
            time.sleep(min(waited / 4, _LONGEST_PAUSE_S))
        return found

    def _find_renewal(self, evaluation: str, collectives: int) -> int | None:
        renewals = (entry.collectives for entry in self._log(evaluation) if entry.event == _Event.RENEWED)
        return next((count for count in renewals if count >= collectives), None)

    def _read(self, name: str) -> Snapshot:
        description, chunks = json.loads(self._store.get(name))
        return Snapshot(description, b"".join(self._store.get(f"{name}/{number}") for number in range(chunks)))

    # The log

    def _append(self, evaluation: str, entry: _Entry) -> None:
        # Of equal lines that are appended at once, a FileStore keeps only one. The rank makes them differ.
        self._store.append(f"{evaluation}/log", f"{json.dumps([self._rank, *entry])}\n")

    def _log(self, evaluation: str) -> list[_Entry]:
        lines = self._store.get(f"{evaluation}/log").strip().splitlines()
        return [_Entry(_Event(event), *rest) for _, event, *rest in map(json.loads, lines)]
