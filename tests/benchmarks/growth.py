"""How a step's time and memory grow at ten times the bytes, the parameters and the rows, beside stock DDP.

Run it on an otherwise idle machine.
"""

import argparse
import functools
import os
import re
import statistics
import threading
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import run_ranks, seeded

SETTLING_STEPS = 28
WRAPPERS = {
    "no sync": (lambda model: model, 3),
    "stock": (nn.parallel.DistributedDataParallel, 3),
    "bucketline": (bucketline.DistributedDataParallel, SETTLING_STEPS),
}
# With no warm-up, the steps that are watched include those in which `auto` tries plans.
FROM_THE_START = {name: (WRAPPERS[name][0], 0) for name in ("stock", "bucketline")}
REDUCTIONS = {
    name: (functools.partial(bucketline.DistributedDataParallel, reduction=name, bucket_cap_mb=25), 3)
    for name in ("mean", "quantize", "low-rank", "top-k")
}


def layers(count, width):
    return lambda me: (nn.Sequential(*(nn.Linear(width, width) for _ in range(count))), torch.ones(4, width))


def table(lookups):
    return lambda me: (
        nn.Embedding(500_000, 64, sparse=True),
        torch.randint(500_000, (lookups,), generator=seeded(me.rank)),
    )


MODELS = {
    "16 MiB in 20 layers": layers(20, 458),
    "160 MiB in 20 layers": layers(20, 1448),
    "400 small parameters": layers(200, 32),
    "4,000 small parameters": layers(2000, 32),
    "10,000 rows of 64": table(10_000),
    "100,000 rows of 64": table(100_000),
}


def own_mib():
    """Pages that ranks share count in equal parts, and those of libraries not at all."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) / 1024


def peak_mib(work):
    peak, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.001):
            peak[0] = max(peak[0], own_mib())

    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return peak[0]


def measure(me, make, wrap, warm_up):
    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        wrapped(inputs).sum().backward()
        optimizer.step()
        return time.perf_counter() - start

    before, (model, inputs) = own_mib(), make(me)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(warm_up):
        step()
    dist.barrier()
    mib = peak_mib(lambda: [step() for _ in range(6 if warm_up else SETTLING_STEPS)]) - before
    return statistics.median(step() for _ in range(11)), mib


def measure_job(make, wrapper):
    """Returns a step's milliseconds on the slower of two new ranks, and their mean memory."""
    seconds, mib = zip(*run_ranks(lambda me: measure(me, make, *wrapper), 2, "gloo"), strict=True)
    return max(seconds) * 1e3, statistics.mean(mib)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compressed", action="store_true", help="compare reduction policies on the large layers")
    parser.add_argument("--trials", action="store_true", help="give the peak of the first steps, on the large layers")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    wrappers = REDUCTIONS if options.compressed else FROM_THE_START if options.trials else WRAPPERS
    print("| model |", *(f"{name}, ms | MiB a rank |" for name in wrappers))
    print("|---|" + "--:|--:|" * len(wrappers))
    for title, make in list(MODELS.items())[: None if wrappers is WRAPPERS else 2]:
        rounds = [[measure_job(make, wrapper) for wrapper in wrappers.values()] for _ in range(options.rounds)]
        cells = []
        for jobs in zip(*rounds, strict=True):
            ms, mib = map(statistics.median, zip(*jobs, strict=True))
            cells.append(f"{ms:.1f} | {mib:.0f} |")
        print(f"| {title} |", *cells, flush=True)


if __name__ == "__main__":
    main()
