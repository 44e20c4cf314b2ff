"""What the checks add to a step: `tests/benchmarks/run safeguards`, on an otherwise idle machine.

Two ranks train with SGD. The batch is small, since the checks' cost does not grow with it. That cost is less than the
noise between two runs, so the checks are timed where they run, as a share of the steps that they are in.
"""

import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from torch import nn
from torch.optim import optimizer as optimizers

import bucketline
from ranks import run_ranks, seeded

# Two rounds through all weights.
BATCH, STEPS, JOBS = 16, 180, 3
MODELS = {
    "1,000 small parameters": lambda: [each for _ in range(250) for each in (nn.Linear(32, 32), nn.LayerNorm(32))],
    "4 large parameters": lambda: [nn.Linear(2048, 2048, bias=False) for _ in range(4)],
    "a sparse table of 256 MiB": lambda: [nn.EmbeddingBag(2**20, 64, sparse=True), nn.Linear(64, 64)],
}


def measure(me, layers):
    def timed(title, function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[title] += time.perf_counter() - start
            return result

        return call

    def step():
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        optimizer.step()

    wrapped = bucketline.DistributedDataParallel(nn.Sequential(*layers()))
    optimizer, first = torch.optim.SGD(wrapped.parameters(), 1e-4), next(wrapped.parameters())
    inputs = torch.randn(BATCH, first.shape[1], generator=seeded(me.rank))
    if isinstance(wrapped.module[0], nn.EmbeddingBag):
        inputs = torch.randint(len(first), (BATCH, 256), generator=seeded(me.rank))
    for _ in range(10):
        step()

    seconds = dict.fromkeys(["step", "replicas", "unreduced gradients"], 0.0)
    wrapped.reducer._begin_batch = timed("replicas", wrapped.reducer._begin_batch)
    for title, hooks in [
        ("unreduced gradients", optimizers._global_optimizer_pre_hooks),
        ("replicas", optimizers._global_optimizer_post_hooks),
    ]:
        hooks.update({key: timed(title, hook) for key, hook in hooks.items()})
    for _ in range(STEPS):
        timed("step", step)()
    return seconds


if __name__ == "__main__":
    for name, layers in MODELS.items():
        jobs = [run_ranks(lambda me, layers=layers: measure(me, layers), 2)[0] for _ in range(JOBS)]
        print(f"{name}: {1e3 * statistics.median(job['step'] for job in jobs) / STEPS:.1f} ms a step")
        for title in ("replicas", "unreduced gradients"):
            shares = sorted(100 * job[title] / job["step"] for job in jobs)
            print(f"  {title}: {statistics.median(shares):.2f}% ({shares[0]:.2f} to {shares[-1]:.2f})")
