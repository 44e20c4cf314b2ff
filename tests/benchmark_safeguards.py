"""What the checks add to a step: `python tests/benchmark_safeguards.py`, on an otherwise idle machine.

Two ranks train one model under several wrappers' settings, which take turns step by step. The batch is small, since the
checks' cost does not grow with it.
"""

import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import run_ranks, seeded

BATCH, SECONDS_EACH, REPEATS = 16, 4, 5
MODELS = {
    "1,000 small parameters": lambda: nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(250))
    ),
    "4 large parameters": lambda: nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4))),
    "a sparse table of 256 MiB": lambda: nn.Sequential(nn.EmbeddingBag(2**20, 64, sparse=True), nn.Linear(64, 64)),
}
SETTINGS = {"check_replicas": {}, "check_replicas and on_nonfinite='skip'": {"on_nonfinite": "skip"}}


def step_of(me, model_name, options):
    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    wrapped = bucketline.DistributedDataParallel(MODELS[model_name](), bucketing="size-cap", **options)
    optimizer, first = torch.optim.SGD(wrapped.parameters(), 1e-4), next(wrapped.parameters())
    inputs = torch.randn(BATCH, first.shape[1], generator=seeded(me.rank))
    if "table" in model_name:
        inputs = torch.randint(len(first), (BATCH, 256), generator=seeded(me.rank))
    return step


def measure(me, model_name, options, checked_first):
    """The median time without the checks, and the median ratio of a step with them to its neighbour without."""
    order = [options, {"check_replicas": False}][:: 1 if checked_first else -1]
    checked, plain = [step_of(me, model_name, each) for each in order][:: 1 if checked_first else -1]
    warm = torch.tensor([checked() + plain() for _ in range(10)][-1])
    dist.broadcast(warm, 0)
    pairs = [(checked(), plain()) for _ in range(int(SECONDS_EACH / warm))]
    return statistics.median(time for _, time in pairs), statistics.median(ours / other for ours, other in pairs)


if __name__ == "__main__":
    for model_name in MODELS:
        for title, options in SETTINGS.items():
            times, ratios = zip(
                *(
                    run_ranks(lambda me, m=model_name, o=options, n=number: measure(me, m, o, n % 2), 2)[0]
                    for number in range(REPEATS)
                ),
                strict=True,
            )
            added = sorted(100 * (ratio - 1) for ratio in ratios)
            spread = f"{statistics.median(added):+.1f}% ({added[0]:+.1f} to {added[-1]:+.1f})"
            print(f"{model_name}, {1e3 * statistics.median(times):.1f} ms a step: {title} adds {spread}")
