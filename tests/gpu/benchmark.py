"""Kernels, steps and collectives on real GPUs, each beside its peer. `run` starts it."""

import math
import os
import statistics
import sys

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest

from card import CARDS, SEVERAL
from measure_collectives import small_collectives, sparse_all_reduce
from measure_kernels import kernels
from measure_steps import bucket_costs, memory, steps
from ranks import run_ranks

# Each part is a function of a rank, which gives a title's rounds as pairs of our figure and the peer's.
PARTS = {
    "kernels": [(kernels, 1, "bucketline")],
    "steps": [(steps, 1, "nccl"), (steps, SEVERAL, "nccl")],
    "buckets": [(bucket_costs, SEVERAL, "nccl")],
    "memory": [(memory, 1, "nccl")],
    "collectives": [(small_collectives, 1, "bucketline"), (small_collectives, SEVERAL, "bucketline")],
    "sparse": [(sparse_all_reduce, SEVERAL, "bucketline")],
}


def report(line):
    print(line)
    with open(os.environ["BUCKETLINE_TEST_SUMMARY"], "a") as summary:
        print(line, file=summary)


def row(size, title, rounds):
    ours, theirs = (statistics.median(figures) for figures in zip(*rounds, strict=True))
    ratios = sorted(peer / own if own else math.inf for own, peer in rounds)
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"{size:>5} {ours:>9.2f} {theirs:>9.2f}  {spread:<22} {title}"


def main(names):
    if unknown := [name for name in names if name not in PARTS]:
        sys.exit(f"{unknown[0]} is not a part of the benchmark; give any of {', '.join(PARTS)}")
    if CARDS < SEVERAL:
        report("Two ranks take turns on one card and talk over sockets, so their times do not show a link's speed.")
    report(f"{'ranks':>5} {'ours':>9} {'peer':>9}  peer over ours (range)")
    status = 0
    for work, size, backend in (each for name in names or PARTS for each in PARTS[name]):
        try:
            for title, rounds in run_ranks(work, size, backend, patience_s=90)[0].items():
                report(row(size, title, rounds))
        except pytest.fail.Exception as failure:
            print(failure)
            report(f"{size:>5} {work.__name__} FAILED")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
