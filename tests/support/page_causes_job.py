"""A real job of two ranks on Gloo, with planted causes: `python page_causes_job.py FOLDER`.

It trains each model of `PLANTED` for a few steps and keeps it. The next model trains for good, with a record, and files
in FOLDER steer it: while `hang` exists, rank 1 stays away from the script's own all-reduce, and `die` kills that rank.
While `hurry` exists, steps are as short as they can be.
"""

import contextlib
import gc
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import run_ranks

LAYER_S = 0.01
SPIKE_STEP = 9


@dataclass(frozen=True)
class Cause:
    steps: int
    forward_s: float = 0
    late_every: int | None = None
    late_s: float = 0
    """How much later than rank 0 rank 1 is, in every `late_every`th step."""
    slow_layers: dict[int, int] | None = None
    """Of 12 layers that each take `LAYER_S` in backward, these take so many times as long."""
    spike_s: float = 0
    """How much longer backward takes in `SPIKE_STEP`."""


PLANTED = {
    "every third": Cause(steps=19, forward_s=0.03, late_every=3, late_s=0.15),
    "every eighth": Cause(steps=137, forward_s=0.005, late_every=8, late_s=0.15),
    "one slow layer": Cause(steps=15, slow_layers={4: 6}),
    "two slow layers": Cause(steps=15, slow_layers={4: 12, 9: 8}),
    "spike": Cause(steps=16, spike_s=0.6),
}
STEERED = len(PLANTED)


def wrap(layers, **options):
    module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    return bucketline.DistributedDataParallel(module, dashboard="127.0.0.1:0", **options)


def train_with(cause, rank):
    model = wrap(12, bucketing="size-cap", bucket_cap_mb=0)

    def delay(layer):
        if cause.slow_layers is not None:
            time.sleep(LAYER_S * cause.slow_layers.get(layer, 1))
        elif (layer, step) == (0, SPIKE_STEP):
            time.sleep(cause.spike_s)

    for number, layer in enumerate(model.module):
        layer.register_full_backward_pre_hook(lambda *_, number=number: delay(number))
    for step in range(cause.steps):
        is_late = rank == 1 and cause.late_every is not None and step % cause.late_every == 0
        time.sleep(cause.forward_s + cause.late_s * is_late)
        model.zero_grad()
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
    return model


def train_as_steered(rank, folder):
    model = wrap(1, bucketing="size-cap", record=folder / "run.jsonl")
    if rank == 0:
        (folder / "pid").write_text(str(os.getpid()))
        (folder / "url.part").write_text(model.dashboard_url)
        (folder / "url.part").rename(folder / "url")
    while True:
        while rank == 1 and (folder / "hang").exists():
            time.sleep(0.05)
        if rank == 1 and (folder / "die").exists():
            os._exit(1)
        dist.all_reduce(torch.ones(1))
        time.sleep(0.001 if (folder / "hurry").exists() else 0.02)
        model.zero_grad()
        # A policy whose fallback is to raise does so in each backward, until it is swapped out.
        with contextlib.suppress(RuntimeError):
            model(torch.ones(2, 4)).sum().backward()


def main(me):
    _kept = [train_with(cause, me.rank) for cause in PLANTED.values()]
    # Gloo raises once rank 1 has died.
    with contextlib.suppress(RuntimeError):
        train_as_steered(me.rank, Path(sys.argv[1]))
    gc.collect()
    # As long as a script takes to exit.
    time.sleep(3)


if __name__ == "__main__":
    run_ranks(main, 2, backend="gloo", timeout=300, dies=(1,), patience_s=900)
