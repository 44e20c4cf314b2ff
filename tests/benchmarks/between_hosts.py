"""Two hosts on a link shaped to 1 Gbit/s, beside Gloo and stock DDP. Run it as root on an otherwise idle machine."""

import functools
import os
import statistics
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import seeded

LINK_BYTES_A_SECOND = 125e6
DENSE_BYTES = 25 << 20
PAIR, TWO_BY_TWO = [0, 1], [0, 0, 1, 1]
# The table's rows, each rank's lookups, and whether a few rows get most of them.
TABLES = {
    "1k of 1M rows, skewed": (1_000_000, 1_000, True),
    "100k of 1M rows, skewed": (1_000_000, 100_000, True),
    "20k of 1M rows, uniform": (1_000_000, 20_000, False),
    "100k of 100k rows, uniform": (100_000, 100_000, False),
}


def dense(me):
    tensor = torch.zeros(DENSE_BYTES // 4)
    return lambda: dist.all_reduce(tensor)


def sparse(me, rows, lookups, is_skewed):
    draws = torch.rand(1, lookups, dtype=torch.float64, generator=seeded(me.rank))
    # A row's chance falls with its popularity rank, and a prime step spreads the popular ones over the table.
    indices = (rows**draws - 1).long() * 7919 % rows if is_skewed else (rows * draws).long()
    values = torch.ones(lookups, 64)
    return lambda: dist.all_reduce(torch.sparse_coo_tensor(indices, values, (rows, 64), check_invariants=False))


def step(me):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.LayerNorm(2048)) for _ in range(6)))
    if dist.get_backend() == "gloo":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        wrapped = bucketline.DistributedDataParallel(model)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(32, 2048, generator=seeded(me.rank))

    def one_step():
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        optimizer.step()

    return one_step


def median_seconds(me, prepare):
    action, times = prepare(me), []
    for _ in range(7):
        dist.barrier()
        start = time.perf_counter()
        action()
        # The last bytes may still be in this rank's kernel.
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def compare(site, title, layout, prepare):
    measure = functools.partial(median_seconds, prepare=prepare)
    theirs, ours = (run_on_hosts(measure, layout, site, backend)[0] for backend in ("gloo", "bucketline"))
    shape = f"2 x {len(layout) // 2}"
    print(f"{title:38} {shape}  {ours * 1e3:8.1f} ms  Gloo {theirs * 1e3:8.1f} ms  {theirs / ours:5.2f}x", flush=True)
    return theirs, ours


def main():
    if not has_namespaces():
        sys.exit("shaping a link needs root and iproute2")
    with make_site(2, rate="1gbit") as site:
        for layout in (PAIR, TWO_BY_TWO):
            times = compare(site, "all_reduce of 25 MiB", layout, dense)
            theirs, ours = (DENSE_BYTES / seconds / LINK_BYTES_A_SECOND for seconds in times)
            print(f"{'  share of the link':46}{ours:8.0%}     Gloo {theirs:8.0%}")
        for title, (rows, lookups, is_skewed) in TABLES.items():
            for layout in (PAIR, TWO_BY_TWO):
                prepare = functools.partial(sparse, rows=rows, lookups=lookups, is_skewed=is_skewed)
                compare(site, f"sparse, {title}", layout, prepare)
        compare(site, "step of 25M parameters", PAIR, step)


if __name__ == "__main__":
    main()
