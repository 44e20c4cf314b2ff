"""How much a swap over HTTP delays training: `tests/benchmarks/run swaps`, on an otherwise idle machine.

Two ranks train while a thread of rank 0 uploads components that no cache has seen, and activates them.
"""

import os
import secrets
import statistics
import threading
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from dashboard_client import Client, policy
from ranks import CUSTOM_TOP_K, TEST_GUESTS, run_ranks

SIZE_CAP = TEST_GUESTS.parent / "size-cap.wasm"
QUIET_STEPS = 100
SWAPS = 10


def unseen(path):
    """The component with a random custom section at its end, so that it has to be compiled."""
    section = b"\x05nonce" + secrets.token_bytes(16)
    return path.read_bytes() + bytes([0, len(section)]) + section


def swap_often(client, role, guest):
    for number in range(SWAPS):
        client.ok("PUT", "policies/candidate", unseen(guest))
        # Each new plan needs buffers of other sizes.
        config = {"cap_mb": [1, 10][number % 2]} if role == "bucketing" else {}
        client.swap(**{role: policy("candidate", **config)})
        while client.swaps()[-1]["state"] == "pending":
            time.sleep(0.1)


def measure(me, role, guest):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    # Not under `auto`, whose own plans would count as swaps.
    policies = {"bucketing": "size-cap", role: guest}
    wrapped = bucketline.DistributedDataParallel(model, dashboard="127.0.0.1:0", **policies)
    client = me.rank == 0 and Client(wrapped.dashboard_url)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.randn(128, 1024)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    quiet = [step() for _ in range(5 + QUIET_STEPS)][5:]
    swapper = threading.Thread(target=swap_often, args=(client, role, guest))
    if me.rank == 0:
        swapper.start()
    swapping, busy = torch.tensor(True), []
    while swapping:
        busy.append(step())
        swapping.fill_(swapper.is_alive())
        dist.broadcast(swapping, 0)
    assert wrapped.plan().version == 1 + SWAPS
    return quiet, [*busy, step()]


if __name__ == "__main__":
    for role, guest in [("bucketing", SIZE_CAP), ("reduction", CUSTOM_TOP_K)]:
        quiet, busy = run_ranks(lambda me, role=role, guest=guest: measure(me, role, guest), size=2)[0]
        usual = statistics.median(quiet)
        print(
            f"{SWAPS} swaps of {role}: a step takes {usual * 1e3:.0f} ms. The worst delay is "
            f"{max(busy) / usual - 1:.2f} steps among {len(busy)} with swaps, and "
            f"{max(quiet) / usual - 1:.2f} among {len(quiet)} without."
        )
