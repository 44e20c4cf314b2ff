"""The pack kernel, a dense step and sparse all-reduce on real GPUs, each beside its peer. `run` starts it."""

import os
import statistics
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import torch.distributed as dist
from card import CARDS, DEVICE, SEVERAL, claim
from given import Given
from torch import nn

import bucketline
from ranks import run_ranks, seeded

ROUNDS = 5
PACKED_TENSORS, PACKED_ELEMENTS = 256, 1 << 20
LAYERS, WIDTH = 24, 2048
TABLE_ROWS, LOOKUPS = 1_000_000, (1_000, 50_000)


def seconds(work, repeats):
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def in_turns(ours, theirs, repeats):
    """Each round's seconds for both, after a round to warm up."""
    return [(seconds(ours, repeats), seconds(theirs, repeats)) for _ in range(1 + ROUNDS)][1:]


def pack(me):
    """With one bucket that is launched after backward, the time from backward's end to "ready" is the kernel's."""
    claim(me)
    model = Given([(PACKED_ELEMENTS,)] * PACKED_TENSORS, torch.float32).to(DEVICE)
    wrapped = bucketline.DistributedDataParallel(model, bucket_cap_mb=1e6, find_unused_parameters=True)
    source, target = torch.ones(2, PACKED_TENSORS, PACKED_ELEMENTS, device=DEVICE)
    # Keeps the device busy while the host queues the rest, so that no time of the host's is counted.
    model.weights[0].register_hook(lambda _: torch.cuda._sleep(200_000_000))
    for _ in range(ROUNDS + 2):
        wrapped.zero_grad()
        wrapped(list(source)).backward()
        torch.cuda.synchronize()
    ranks = [step["ranks"][0] for step in wrapped.timings(ROUNDS)]
    packs = [(rank["buckets"][0]["ready_us"] - rank["backward_us"]) / 1e6 for rank in ranks]
    seconds(lambda: target.copy_(source), 3)
    rounds = [(each, seconds(lambda: target.copy_(source), 20)) for each in packs]
    return {f"pack of {source.nbytes >> 20} MiB in {PACKED_TENSORS} tensors, against one copy (aim 0.8)": rounds}


def steps(me):
    def stepper(wrap, dtype):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(DEVICE, dtype)
        wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0)
        inputs = torch.ones(1024, WIDTH, device=DEVICE, dtype=dtype)

        def step():
            optimizer.zero_grad()
            wrapped(inputs).mean().backward()
            optimizer.step()

        return step

    claim(me)
    wraps, repeats = (
        (bucketline.DistributedDataParallel, nn.parallel.DistributedDataParallel),
        10 if me.size <= CARDS else 2,
    )
    return {
        f"{dtype} step, against stock DDP on NCCL (aim 1)": in_turns(*(stepper(wrap, dtype) for wrap in wraps), repeats)
        for dtype in (torch.float32, torch.bfloat16)
    }


def sparse(me):
    def reducer(group, lookups):
        rows = torch.randint(TABLE_ROWS, (1, lookups), generator=seeded(me.rank)).to(DEVICE)
        values, shape = torch.ones(lookups, 64, device=DEVICE), (TABLE_ROWS, 64)
        return lambda: dist.all_reduce(
            torch.sparse_coo_tensor(rows, values, shape, check_invariants=False), group=group
        )

    claim(me)
    gloo = dist.new_group(backend="gloo")
    return {
        f"sparse all-reduce of {count} rows, against Gloo (aim 5)": in_turns(
            reducer(None, count), reducer(gloo, count), 4
        )
        for count in LOOKUPS
    }


def main():
    if CARDS < SEVERAL:
        print("Two ranks share one card and talk over sockets, so their figures say little about a real job.")
    print(f"{'ranks':>5} {'ours, ms':>9} {'peer, ms':>9}  times as fast (range)")
    status = 0
    for work, size, backend in [
        (pack, 1, "bucketline"),
        (steps, 1, "nccl"),
        (steps, SEVERAL, "nccl"),
        (sparse, SEVERAL, "bucketline"),
    ]:
        try:
            results = run_ranks(work, size, backend, patience_s=60)[0]
        except pytest.fail.Exception as failure:
            print(f"{size:>5} {work.__name__} failed: {failure}", flush=True)
            results, status = {}, 1
        for title, rounds in results.items():
            ours, theirs = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
            ratios = sorted(peer / own for own, peer in rounds)
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{size:>5} {ours:>9.3f} {theirs:>9.3f}  {spread}  {title}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
