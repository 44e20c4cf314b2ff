"""A real job of two ranks for the page's tests: `python page_job.py FOLDER`. Files in FOLDER steer it.

Rank 1 is always late, and every tenth step overflows. While `stall` exists, rank 1 stays away; `second` wraps a second
model; `end` drops the models, and `exit` then ends the process.
"""

import gc
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from page_support import MARKUP
from ranks import run_ranks, wait_until

LATE_S = 0.03


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 32, sparse=True)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        self.register_parameter(MARKUP, nn.Parameter(torch.ones(32)))

    def forward(self, rows):
        return (self.layers(self.table(rows)) * getattr(self, MARKUP)).mean()


def wrap(module):
    return bucketline.DistributedDataParallel(module, bucketing="size-cap", dashboard="127.0.0.1:0")


def train(me, folder):
    torch.sparse.check_sparse_tensor_invariants.disable()
    model, second = wrap(Network()), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    scaler = bucketline.GradScaler("cpu", growth_interval=9)
    if me.rank == 0:
        (folder / "url.part").write_text(model.dashboard_url)
        (folder / "url.part").rename(folder / "url")
    for step in range(sys.maxsize):
        while me.rank == 1 and (folder / "stall").exists():
            time.sleep(0.05)
        orders = torch.tensor([(folder / name).exists() for name in ("second", "end")])
        dist.broadcast(orders, 0)
        if orders[1]:
            return
        if orders[0] and second is None:
            second = wrap(nn.Linear(2, 2))
        optimizer.zero_grad()
        loss = model(torch.arange(5) + 5 * me.rank) * (torch.inf if step % 10 == 9 else 1)
        time.sleep(LATE_S * me.rank)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def main(me):
    train(me, Path(sys.argv[1]))
    gc.collect()
    wait_until(Path(sys.argv[1], "exit").exists)


if __name__ == "__main__":
    run_ranks(main, 2, timeout=300, patience_s=900)
