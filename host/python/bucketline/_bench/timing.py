"""Checks peers and times them in turns. The default group, on Gloo, keeps the ranks in step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from .._support.command import UserError

OURS = "bucketline"


@dataclass(frozen=True)
class Peer:
    """One way of doing a piece of work, ready to run."""

    name: str
    act: Callable[[], object]
    is_right: Callable[[], bool]
    """Looks at this rank's result, for which it may act once."""
    warm_up: int = 2
    options: dict[str, object] = field(default_factory=dict)
    """Those that a reader needs to repeat the figure."""


class Clock:
    def __init__(self, device: torch.device, turn_s: float) -> None:
        self._device = device
        self._turn_s = turn_s

    def rounds(self, peers: Sequence[Peer], count: int) -> list[list[float]]:
        """For each peer, the seconds that one action took in each round."""
        return self._take_turns(peers, [self._prepare(peer) for peer in peers], count)

    def rounds_of(self, repeats: int, peers: Sequence[Peer], count: int) -> list[list[float]]:
        """The same with that many actions in every turn, and none besides. The peers are checked afterwards."""
        times = self._take_turns(peers, [repeats] * len(peers), count)
        for peer in peers:
            _check(peer)
        return times

    def _take_turns(self, peers: Sequence[Peer], repeats: Sequence[int], count: int) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in peers]
        for number in range(count):
            # Each round starts with another peer, so that none always has the caches as the same other one left them.
            for turn in range(number, number + len(peers)):
                index = turn % len(peers)
                times[index].append(self._seconds_each(peers[index], repeats[index]))
        return times

    def _prepare(self, peer: Peer) -> int:
        """Returns how many actions fill a turn."""
        self._seconds_each(peer, peer.warm_up)
        _check(peer)
        repeats = 1
        while (each := self._seconds_each(peer, repeats)) * repeats < self._turn_s / 10:
            repeats *= 4
        return max(1, round(self._turn_s / each))

    def _seconds_each(self, peer: Peer, repeats: int) -> float:
        """The slowest rank's, so all ranks get the same figure and draw the same conclusions."""
        self._wait_for_device()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            peer.act()
        self._wait_for_device()
        elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item() / repeats

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _check(peer: Peer) -> None:
    is_wrong = torch.zeros(dist.get_world_size())
    is_wrong[dist.get_rank()] = not peer.is_right()
    dist.all_reduce(is_wrong)
    if ranks := is_wrong.nonzero().flatten().tolist():
        raise UserError(f"{peer.name} gave a wrong result on ranks {ranks}, so it has no figure; please report this")
