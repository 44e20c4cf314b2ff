"""All-reduce and whole steps on 2 ranks, beside Gloo and stock DDP. Run it on an otherwise idle machine."""

import functools
import os
import statistics
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import run_ranks, seeded

ROUNDS = 5
SECONDS_A_ROUND = 0.5


def dense(me, backend, kib):
    tensor = torch.zeros(kib * 256)
    return lambda: dist.all_reduce(tensor)


def sparse(me, backend, lookups):
    rows, values = torch.randint(1_000_000, (1, lookups), generator=seeded(me.rank)), torch.ones(lookups, 64)
    shape = (1_000_000, 64)
    # The result replaces a sparse tensor's parts, and does not overwrite them.
    return lambda: dist.all_reduce(torch.sparse_coo_tensor(rows, values, shape, check_invariants=False))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(200_000, 32, sparse=True) for _ in range(16))
        self.head = nn.Linear(32, 1)

    def forward(self, rows):
        return self.head(sum(table(rows) for table in self.tables))


def large_layers(me):
    return nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(8))), torch.ones(16, 1536)


def small_layers(me):
    return nn.Sequential(*(nn.Linear(96, 96) for _ in range(150))), torch.ones(16, 96)


def tables(me):
    return Tables(), torch.randint(200_000, (2000,), generator=seeded(me.rank))


def step(me, backend, make):
    model, inputs = make(me)
    wrap = nn.parallel.DistributedDataParallel if backend == "gloo" else bucketline.DistributedDataParallel
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0)

    def one_step():
        optimizer.zero_grad()
        wrapped(inputs).sum().backward()
        optimizer.step()

    return one_step


WORK = {
    "all-reduce, 4 KiB": (dense, 4),
    "all-reduce, 64 KiB": (dense, 64),
    "all-reduce, 1 MiB": (dense, 1024),
    "all-reduce, 25 MiB": (dense, 25 * 1024),
    "all-reduce, 100 MiB": (dense, 100 * 1024),
    "sparse all-reduce, 1,000 of 10⁶ rows of 64": (sparse, 1000),
    "sparse all-reduce, 50,000 of 10⁶ rows of 64": (sparse, 50_000),
    "step, 8 layers of 9 MiB": (step, large_layers),
    "step, 150 layers of 36 KiB": (step, small_layers),
    "step, 16 sparse tables": (step, tables),
}


def seconds(me, backend, prepare, argument):
    action = prepare(me, backend, argument)

    def timed(repeats):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        return (time.perf_counter() - start) / repeats

    timed(3)
    repeats = torch.tensor(max(3, round(SECONDS_A_ROUND / timed(3))))
    dist.broadcast(repeats, 0)
    return timed(int(repeats))


def in_fresh_processes(backend, prepare, argument):
    return run_ranks(functools.partial(seconds, backend=backend, prepare=prepare, argument=argument), 2, backend)[0]


if __name__ == "__main__":
    print("| work | stock, ms | bucketline, ms | ratio | its range |\n|---|--:|--:|--:|--:|")
    for name, work in WORK.items():
        rounds = [[in_fresh_processes(backend, *work) for backend in ("gloo", "bucketline")] for _ in range(ROUNDS)]
        theirs, ours = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
        ratios = [stock / bucketline for stock, bucketline in rounds]
        print(f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.3g} | {min(ratios):.3g} to {max(ratios):.3g} |")
