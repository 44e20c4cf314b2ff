"""How the ranks of a loss scaler agree on overflow, also while some of them have joined."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._backend import registry

# Far from the tags that users choose.
_TAG = 0x626C5343
_CLEAN, _OVERFLOWED, _JOINED = range(3)
_JOIN_REMEDY = (
    "enter a new `Join([model, scaler])`, from torch.distributed.algorithms, for each loop in place of `model.join()`"
)


class _Round:
    """One message to and from each peer. Messages do not count in the order of the group's collectives."""

    def __init__(self, group: dist.ProcessGroup, peers: Sequence[int], message: int) -> None:
        self._sent = torch.tensor([message], device="cpu")
        self._received = {peer: torch.empty_like(self._sent) for peer in peers}
        self._works = [group.recv([answer], peer, _TAG) for peer, answer in self._received.items()]
        self._works += [group.send([self._sent], peer, _TAG) for peer in peers]

    def answers(self) -> dict[int, int]:
        for work in self._works:
            work.wait()
        return {peer: int(answer) for peer, answer in self._received.items()}


@dataclass(frozen=True)
class _SavedGroup:
    """What is pickled in place of a group."""

    name: str
    ranks: list[int]

    def find(self) -> dist.ProcessGroup:
        known = dist.distributed_c10d._world.pg_group_ranks
        alike: list[Any] = [group for group, ranks in known.items() if list(ranks) == self.ranks]
        if not alike:
            raise RuntimeError(
                f"this GradScaler was pickled with a process group of the ranks {self.ranks}; make such a group "
                f"before using it, or load its state_dict() into a new scaler"
            )
        found: dist.ProcessGroup = next((group for group in alike if group.group_name == self.name), alike[0])
        return found


class Voters:
    """The ranks that share a verdict.

    A joined rank cannot know how many verdicts follow a forward, so it cannot shadow them. Under `Join` the ranks
    therefore vote by messages, and one that joins sends a last message which takes it out of all later votes.
    """

    def __init__(self, group: dist.ProcessGroup | _SavedGroup | None) -> None:
        self._group = group
        self._active_peers: list[int] | None = None
        self._farewell: _Round | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        group = self._group
        if group is dist.group.WORLD:
            group = None
        elif isinstance(group, dist.ProcessGroup):
            group = _SavedGroup(group.group_name, dist.get_process_group_ranks(group))
        return Voters, (group,)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """Looked up late, as a scaler may be made or unpickled before its group."""
        if isinstance(self._group, _SavedGroup):
            self._group = self._group.find()
        if dist.distributed_c10d._rank_not_in_group(self._group):
            raise RuntimeError("this rank is not in the GradScaler's process_group; give it a group that it is in")
        return dist.group.WORLD if self._group is None else self._group

    @property
    def device(self) -> torch.device:
        """Where the group takes tensors: the CPU if it can."""
        group, cpu = self.group, torch.device("cpu")
        devices = [] if group is None else group._device_types
        return cpu if not devices or cpu in devices else devices[0]

    def any(self, overflowed: bool) -> bool:
        """Whether any rank that is still training overflowed."""
        group = self.group
        if group is None or group.size() == 1:
            return overflowed
        if self._active_peers is None:
            return self._any_by_collective(group, overflowed)
        answers = _Round(group, self._active_peers, _OVERFLOWED if overflowed else _CLEAN).answers()
        self._active_peers = [peer for peer, answer in answers.items() if answer != _JOINED]
        return overflowed or _OVERFLOWED in answers.values()

    def _any_by_collective(self, group: dist.ProcessGroup, overflowed: bool) -> bool:
        size = group.size()
        votes = torch.tensor([_native.ballot(size, overflowed)], dtype=torch.float32, device=self.device)
        dist.all_reduce(votes, group=group)
        any_overflowed, missing = _native.count_ballots(size, float(votes))
        if missing:
            if isinstance(group, registry.ProcessGroup):
                # The joined ranks expect something else, so they raise too, and quote this.
                with contextlib.suppress(RuntimeError):
                    group._native.barrier((f"a GradScaler's verdict ({_JOIN_REMEDY})", "", False, None))
            raise RuntimeError(
                f"{missing} of {size} ranks did not vote on overflow, as happens when they have run out of "
                f"input in a join that does not list the GradScaler; {_JOIN_REMEDY}"
            )
        return any_overflowed

    def expect_joins(self, expected: bool) -> None:
        self._active_peers = self._farewell = None
        if expected and (group := self.group) is not None:
            if self.device.type != "cpu":
                raise RuntimeError(
                    "under Join, a GradScaler needs a process group that takes CPU tensors, such as one with the "
                    'backend "cpu:gloo,cuda:nccl"'
                )
            self._active_peers = [peer for peer in range(group.size()) if peer != group.rank()]

    def join(self) -> None:
        """Does not wait: a peer answers only at its next vote, or when it joins too."""
        if self._active_peers is not None and self._farewell is None and (group := self.group) is not None:
            self._farewell = _Round(group, self._active_peers, _JOINED)

    def reunite(self, state: Sequence[float], is_last_joiner: bool) -> list[float]:
        """Ends a join on all ranks. Returns the `state`, which is not negative, of a rank that trained longest."""
        self.join()
        if self._farewell is not None:
            self._farewell.answers()
        self.expect_joins(False)
        offered: Tensor = torch.tensor(state, dtype=torch.float64, device=self.device) * is_last_joiner
        dist.all_reduce(offered, dist.ReduceOp.MAX, group=self.group)
        return offered.tolist()
