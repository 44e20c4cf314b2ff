"""Lets a benchmark's contenders take turns, on ranks whose default group is Gloo's."""

import statistics

import torch
import torch.distributed as dist

from bucketline._bench.timing import Clock, Peer


def take_turns(actions, rounds=7, turn_s=0.3, warm_up=2):
    """For each of the named `actions`, its seconds in each round."""
    peers = [Peer(name, action, lambda: True, warm_up) for name, action in actions.items()]
    return dict(zip(actions, Clock(torch.device("cpu"), turn_s).rounds(peers, rounds), strict=True))


def ms(rounds):
    return f"{statistics.median(rounds) * 1e3:.4g}"


def ratio(over, under):
    """The median of the rounds' ratios, and their range."""
    ratios = [one / other for one, other in zip(over, under, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def row(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)
