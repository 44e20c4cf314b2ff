"""Speed and held-out loss together, on two hosts with a slow link. Run it as root on an otherwise idle machine.

Each contender trains the same small transformer to predict the next byte of Python's help topics.
"""

import argparse
import functools
import os
import pydoc_data.topics
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

import bucketline
from bucketline import Policy
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import seeded

WIDTH, CONTEXT, BATCH = 192, 32, 8
HOOKS = {
    "stock DDP": None,
    "its fp16 hook": (None, fp16_compress_hook),
    "its PowerSGD hook, rank 16": (PowerSGDState(None, 16, start_powerSGD_iter=2), powerSGD_hook),
}
POLICIES = {
    "half": Policy("half"),
    "quantize": Policy("quantize"),
    "quantize, 4 bits": Policy("quantize", bits=4),
    "low-rank": Policy("low-rank"),
    "top-k": Policy("top-k"),
    "adaptive": Policy("adaptive"),
}


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 6, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 3, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, windows):
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1)
        scores = self.head(self.body(self.table(windows[:, :-1]) + self.positions, future))
        return nn.functional.cross_entropy(scores.mT, windows[:, 1:])


def windows_of(topics):
    return torch.tensor(list("".join(topics).encode())).unfold(0, CONTEXT + 1, 1)


def wrap(model, name):
    if name in POLICIES:
        return bucketline.DistributedDataParallel(model, reduction=POLICIES[name])
    # With several buckets, the collectives in PowerSGD's callbacks can come in different orders and hang.
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1000 if "PowerSGD" in name else None)
    if HOOKS[name]:
        wrapped.register_comm_hook(*HOOKS[name])
    return wrapped


def train(me, name, steps):
    """The mean time of a step, the first ones included, and the held-out loss."""
    topics = sorted(set(pydoc_data.topics.topics.values()))
    held_out, training = windows_of(topics[::8]), windows_of(each for n, each in enumerate(topics) if n % 8)
    torch.manual_seed(0)
    wrapped = wrap(model := Predictor(), name)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    start = time.perf_counter()
    for rows in torch.randint(len(training), (steps, BATCH), generator=seeded(me.rank)):
        optimizer.zero_grad()
        wrapped(training[rows]).backward()
        optimizer.step()
        schedule.step()
    seconds = (time.perf_counter() - start) / steps
    with torch.no_grad():
        return seconds, model(held_out[:: len(held_out) // 512]).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--steps", type=int, default=200)
    options, stock = parser.parse_args(), None
    if not has_namespaces():
        sys.exit("shaping a link needs root and iproute2")
    with make_site(2, rate=options.rate) as site:
        for name in [*HOOKS, *POLICIES]:
            work = functools.partial(train, name=name, steps=options.steps)
            backend = "gloo" if name in HOOKS else "bucketline"
            seconds, loss = run_on_hosts(work, [0, 1], site, backend, patience_s=600)[0]
            stock = stock or (seconds, loss)
            speed = f"{seconds * 1e3:6.1f} ms {stock[0] / seconds:5.2f}x"
            print(f"{name:28} {speed}   loss {loss:.4f} {loss / stock[1] - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
