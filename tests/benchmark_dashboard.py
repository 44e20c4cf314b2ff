"""What watching costs a job: `python tests/benchmark_dashboard.py`, on an otherwise idle machine.

Two ranks take turns, in short rounds, between wrappers of equal models that differ only in who watches them. A second
unwatched wrapper shows how far two equal ones differ, which is the noise. Timings are always taken; what they cost is
part of every wrapper here.
"""

import contextlib
import os
import signal
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn

import bucketline
import viewers
from ranks import run_ranks

SECONDS = 120
STEPS_A_ROUND = 10
# Each case's viewers, and whether it is recorded. The first is what the others are held against.
CASES = {
    "unwatched": (0, False),
    "unwatched again (noise)": (0, False),
    "recorded": (0, True),
    "1 viewer": (1, False),
    "100 viewers": (100, False),
}


@contextlib.contextmanager
def awake(process):
    """Viewers are stopped outside their own rounds, so that they slow no other case.

    Their next fetch falls due meanwhile, so they fetch in every round, which is more often than a page does.
    """
    if process:
        process.send_signal(signal.SIGCONT)
    yield
    if process:
        process.send_signal(signal.SIGSTOP)


def timed_round(wrapped, inputs):
    start = time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        wrapped.zero_grad()
        wrapped(inputs).square().mean().backward()
    return (time.perf_counter() - start) / STEPS_A_ROUND


def measure(me):
    inputs, cases, times = torch.randn(128, 512), {}, {name: [] for name in CASES}
    with contextlib.ExitStack() as stack:
        for name, (count, is_recorded) in CASES.items():
            wrapped = bucketline.DistributedDataParallel(
                nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))),
                bucket_cap_mb=1,
                dashboard=count > 0 and "127.0.0.1:0",
                record=me.folder / "run.jsonl" if is_recorded else None,
            )
            url = wrapped.dashboard_url
            cases[name] = wrapped, url and stack.enter_context(viewers.watching(url, count))
        deadline, goes_on = time.monotonic() + SECONDS, torch.tensor(True)
        while goes_on:
            # The ranks are seeded alike.
            for at in torch.randperm(len(CASES)).tolist():
                name = list(CASES)[at]
                wrapped, process = cases[name]
                with awake(process):
                    times[name].append(timed_round(wrapped, inputs))
            goes_on.fill_(time.monotonic() < deadline)
            dist.broadcast(goes_on, 0)
    return {name: rounds[1:] for name, rounds in times.items()}


if __name__ == "__main__":
    (_, base), *others = run_ranks(measure, size=2, patience_s=SECONDS + 120)[0].items()
    print(f"A step takes {statistics.median(base) * 1e3:.1f} ms unwatched, over {len(base)} rounds.")
    for name, rounds in others:
        ratios = [own / plain for own, plain in zip(rounds, base, strict=True)]
        error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        median, mean = statistics.median(ratios), statistics.mean(ratios)
        print(f"{name}: {median:.3f} times as long at the median, and {mean:.3f} ± {error:.3f} on average")
