"""Lets rank 0 evaluate without waiting for the other ranks, which still get its buffers if they evaluate too.

Rank 0 cannot know whether they will. So the first rank to begin an evaluation decides, by one key in the group's store.
If that is rank 0, it leaves a snapshot of its buffers there and goes on. Otherwise the ranks broadcast as usual.
"""

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

_BROADCAST = b"broadcast"
# A TCPStore refuses values of more than 8 MiB.
_CHUNK_BYTES = 4 << 20
# A broadcast costs less than a snapshot, which counts if all ranks run a forward under `no_grad` in every step.
_HEAD_START_S = 0.01
_POLL_S = 0.0005

# A description that JSON can hold, and the bytes of the buffers.
Snapshot = tuple[Any, bytes]


class Snapshots:
    """`occasion` is a name that the ranks give to the same evaluation, and `step` the number of steps before it."""

    def __init__(self, group: dist.ProcessGroup, model_id: str) -> None:
        known = dist.distributed_c10d._world.pg_map.get(group)
        store = known[1] if known else group.get_group_store()
        self._store: Any = PrefixStore(f"bucketline/{model_id}", store)
        self._steps_of_keys: dict[str, int] = {}

    def offer(self, occasion: str, step: int, take_snapshot: Callable[[], Snapshot]) -> bool:
        """For rank 0. Returns False if another rank came first, and waits in a broadcast."""
        self._delete_keys_before(step)
        self._steps_of_keys[occasion] = step
        deadline = time.monotonic() + _HEAD_START_S
        while not self._store.check([occasion]):
            if time.monotonic() > deadline:
                return self._leave(occasion, step, *take_snapshot())
            time.sleep(_POLL_S)
        return False

    def _leave(self, occasion: str, step: int, description: Any, data: bytes) -> bool:
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{occasion}/{number}", data[start : start + _CHUNK_BYTES])
            self._steps_of_keys[f"{occasion}/{number}"] = step
        return bool(self._store.compare_set(occasion, "", json.dumps([description, len(starts)])) != _BROADCAST)

    def _delete_keys_before(self, step: int) -> None:
        """A step waits for all ranks, so none of them is still reading these."""
        for key in [key for key, made in self._steps_of_keys.items() if made < step]:
            self._store.delete_key(key)
            del self._steps_of_keys[key]

    def take(self, occasion: str) -> Snapshot | None:
        """For the other ranks. Returns None if rank 0 has not come yet; it will then broadcast."""
        answer = self._store.compare_set(occasion, "", _BROADCAST)
        if answer == _BROADCAST:
            return None
        description, chunks = json.loads(answer)
        return description, b"".join(self._store.get(f"{occasion}/{number}") for number in range(chunks))
