"""A real job of three ranks with planted causes, one for each model: `python page_health_job.py FOLDER`.

It trains the models of `PLANTED` in turn, and then keeps them until it is killed.
"""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from page_support import MARKUP
from ranks import TEST_GUESTS, run_ranks, seeded

LATE_S = 0.12
STEPS = 14
NAN_STEP = 5
STEPS_A_SIDE = 21


def wrap(*layers, **options):
    module = nn.Sequential(*(layers or [nn.Linear(64, 64), nn.Linear(64, 64)]))
    options = {"bucketing": bucketline.Policy("size-cap", cap_mb=0), **options}
    return bucketline.DistributedDataParallel(module, dashboard="127.0.0.1:0", **options)


def train(me, model, steps=STEPS, before=lambda step: None, factor=lambda step: 1):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for step in range(steps):
        optimizer.zero_grad()
        if before(step) == "skip":
            model.skip_batch()
        else:
            inputs = torch.randn(16, model.module[0].in_features, generator=seeded(me.rank, step))
            (model(inputs).square().mean() * factor(step)).backward()
        optimizer.step()
    return model


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def nothing(me):
    """It has all that the other jobs have, but for their causes. No rank is always the one that a busy host delays."""
    model, jitter = wrap(nn.Linear(64, 64), nn.BatchNorm1d(64), bucketing="auto"), random.Random(me.rank)
    return train(me, model, before=lambda _: (time.sleep(0.2 + 0.01 * jitter.random()), dist.barrier()))


def late_before_buffers(me):
    return train(me, wrap(nn.Linear(64, 64), nn.BatchNorm1d(64)), before=lambda _: time.sleep(LATE_S * (me.rank == 1)))


def late_before_a_barrier(me):
    return train(me, wrap(), before=lambda _: (time.sleep(LATE_S * (me.rank == 1)), dist.barrier()))


def late_before_a_background_collective(me):
    def before(_):
        time.sleep(LATE_S * (me.rank == 1))
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    return train(me, wrap(), before=before)


def late_on_gloo(me, delay):
    group = dist.new_group(backend="gloo")
    return train(me, wrap(process_group=group), before=lambda _: (delay(LATE_S * (me.rank == 1)), dist.barrier(group)))


def nan(me):
    model = wrap(nn.Linear(64, 64), nn.Linear(64, 64, bias=False), record=Path(sys.argv[1]) / "run.jsonl")
    return train(me, model, factor=lambda step: torch.nan if (step, me.rank) == (NAN_STEP, 2) else 1)


def large_loss(me):
    return train(me, wrap(), factor=lambda _: 50 if me.rank == 1 else 1)


def replicas_differ(me):
    layer = nn.Linear(64, 64)
    layer.register_parameter(MARKUP, nn.Parameter(torch.zeros(())))
    layer.register_forward_hook(lambda _, __, output: output + getattr(layer, MARKUP))
    model = train(me, wrap(layer), steps=3)
    getattr(layer, MARKUP).data += me.rank == 2
    with contextlib.suppress(RuntimeError):
        train(me, model)
    return model


def skips(me):
    return train(me, wrap(), before=lambda step: "skip" if me.rank == 2 and step in (3, 8) else None)


def one_large_bucket(me):
    """Each rank passes for a host, so the bucket goes over TCP."""
    layers = [nn.Linear(1024, 1024) for _ in range(4)]
    layers[1].weight.register_hook(lambda _: time.sleep(0.004))
    with mock.patch.dict(os.environ, BUCKETLINE_HOST=str(me.rank)):
        model = wrap(*layers, bucketing=bucketline.Policy("size-cap", cap_mb=100))
    return train(me, model)


def lossy_after_many_plans(me):
    """Its first policy changes the plan every few steps, as `auto` may."""
    model = wrap(bucketing=bucketline.Policy(TEST_GUESTS / "misfit.wasm", behaviour="alternate", again_after=3))
    train(me, model, STEPS_A_SIDE, before=lambda _: time.sleep(0.005))
    model.set_policy(bucketing=bucketline.Policy("size-cap", cap_mb=0), reduction="quantize")
    return train(me, model, STEPS_A_SIDE)


PLANTED = {
    "nothing": nothing,
    "buffers": late_before_buffers,
    "barrier": late_before_a_barrier,
    "background": late_before_a_background_collective,
    "sleeps on gloo": lambda me: late_on_gloo(me, time.sleep),
    "computes on gloo": lambda me: late_on_gloo(me, compute),
    "nan": nan,
    "large loss": large_loss,
    "replicas": replicas_differ,
    "skips": skips,
    "one large bucket": one_large_bucket,
    "lossy": lossy_after_many_plans,
}


def main(me):
    models, folder = [plant(me) for plant in PLANTED.values()], Path(sys.argv[1])
    if me.rank == 0:
        (folder / "url.part").write_text(models[0].dashboard_url)
        (folder / "url.part").rename(folder / "url")
    signal.pause()


if __name__ == "__main__":
    run_ranks(main, 3, timeout=300, patience_s=900)
