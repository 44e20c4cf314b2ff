"""HSDP with a slow link between its replicas. Run it as root on an otherwise idle machine.

Two hosts each hold one replica, in two shards. The model and its text are those of `slow_link`.
"""

import argparse
import functools
import pydoc_data.topics
import statistics
import sys
import time

from slow_link import BATCH, Predictor, windows_of  # isort: skip  (it sets the number of threads)

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bucketline
from bucketline import Policy
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import seeded

STOCK = "stock HSDP on Gloo"
POLICIES = {"attached, no policy": None, "quantize, 4 bits": Policy("quantize", bits=4)}
WARM_UP = 3


def train(me, name, steps, batch):
    """The median time of a step, and the last ten losses' mean."""
    windows = windows_of(sorted(set(pydoc_data.topics.topics.values())))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    torch.manual_seed(0)
    model = Predictor()
    for module in [*model.body.layers, model]:
        fully_shard(module, mesh=mesh)
    if name != STOCK:
        bucketline.attach(model, reduction=POLICIES[name])
    optimizer, seconds, losses = torch.optim.AdamW(model.parameters(), fused=True), [], []
    for rows in torch.randint(len(windows), (steps, batch), generator=seeded(me.rank)):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(windows[rows])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return statistics.median(seconds[WARM_UP:]), statistics.mean(losses[-10:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=BATCH // 2, help="for each rank; a host's is slow_link's")
    options, stock = parser.parse_args(), None
    if not has_namespaces():
        sys.exit("shaping a link needs root and iproute2")
    with make_site(2, rate=options.rate) as site:
        for name in [STOCK, *POLICIES]:
            work = functools.partial(train, name=name, steps=options.steps, batch=options.batch)
            backend = "gloo" if name == STOCK else "bucketline"
            seconds, loss = run_on_hosts(work, [0, 0, 1, 1], site, backend, patience_s=3600)[0]
            stock = stock or seconds
            print(f"{name:22} {seconds * 1e3:6.1f} ms {stock / seconds:5.2f}x   loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
