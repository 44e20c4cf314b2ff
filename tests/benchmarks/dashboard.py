"""What watching costs a job: `tests/benchmarks/run dashboard`, on an otherwise idle machine.

Two ranks take turns, in short rounds, between wrappers of equal models that differ only in who watches them. A second
unwatched wrapper shows how far two equal ones differ, which is the noise. Timings are always taken; what they cost is
part of every wrapper here. The processor time of rank 0's serving and recording threads is given too: it is the most
that they can take from a rank, and has far less noise.
"""

import contextlib
import os
import signal
import statistics
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn

import bucketline
import viewers
from ranks import run_ranks

SECONDS = 120
# About a second, in which a page fetches once.
STEPS_A_ROUND = 30
# The crowd's cost is plain after a few rounds, and the others need the time.
CROWD, ROUNDS_WITH_CROWD = "100 viewers", 6
WATCHERS_THREADS = ("bucketline-http", "bucketline-call", "bucketline-rec")
# Each case's viewers, and whether it is recorded. The first is what the others are held against.
CASES = {
    "unwatched": (0, False),
    "unwatched again (noise)": (0, False),
    "recorded": (0, True),
    "1 viewer": (1, False),
    CROWD: (100, False),
}


@contextlib.contextmanager
def awake(process):
    """Viewers are stopped outside their own rounds, so that they slow no other case.

    Their next fetch falls due meanwhile, so they fetch in every round.
    """
    if process:
        process.send_signal(signal.SIGCONT)
    yield
    if process:
        process.send_signal(signal.SIGSTOP)


def seconds_spent_on_watchers():
    """Some of their threads last only for a request, so this is the process's time less that of the other threads."""
    others = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name = (thread / "comm").read_text()
            if thread.name != str(os.getpid()) and not name.startswith(WATCHERS_THREADS):
                others += int((thread / "schedstat").read_text().split()[0])
    return time.process_time() - time.thread_time() - others / 1e9


def timed_round(wrapped, inputs):
    """A step's seconds, and the share of them that was spent on watchers."""
    spent, start = seconds_spent_on_watchers(), time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        wrapped.zero_grad()
        wrapped(inputs).square().mean().backward()
    seconds = time.perf_counter() - start
    return seconds / STEPS_A_ROUND, (seconds_spent_on_watchers() - spent) / seconds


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
                if name == CROWD and len(times[name]) > ROUNDS_WITH_CROWD:
                    continue
                with awake(process):
                    times[name].append(timed_round(wrapped, inputs))
            goes_on.fill_(time.monotonic() < deadline)
            dist.broadcast(goes_on, 0)
    return {name: rounds[1:] for name, rounds in times.items()}


if __name__ == "__main__":
    (_, base), *others = run_ranks(measure, size=2, patience_s=SECONDS + 120)[0].items()
    plain = [seconds for seconds, _ in base]
    print(f"A step takes {statistics.median(plain) * 1e3:.1f} ms unwatched, over {len(plain)} rounds.")
    for name, rounds in others:
        ratios = [own / other for (own, _), other in zip(rounds, plain, strict=False)]
        error, share = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5, statistics.mean(share for _, share in rounds)
        print(
            f"{name}: {statistics.median(ratios):.3f} times as long at the median, and {statistics.mean(ratios):.3f} "
            f"± {error:.3f} on average; its threads ran for {share:.2%} of the time"
        )
