"""What a job costs while idle, how it exits, and what it leaves behind."""

import contextlib
import os
import re
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from ranks import on_ranks, run_ranks
from reference import net_loss, small_net

SCRIPT = """
import sys
import torch
import torch.distributed as dist
import bucketline

dist.init_process_group("bucketline")
for wrapper in (bucketline.DistributedDataParallel, torch.nn.parallel.DistributedDataParallel):
    model = wrapper(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
if "pending" in sys.argv:
    unanswered = dist.irecv(torch.ones(1), tag=5).get_future()
    answered = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    if dist.get_rank() == 0:
        alone = dist.barrier(async_op=True).get_future()
if "destroy" in sys.argv:
    dist.destroy_process_group()
print("finished")
"""


def start_every_thread(me):
    model = bucketline.DistributedDataParallel(small_net(), bucket_cap_mb=0.0001)
    for step in range(3):
        net_loss(model, me.rank, step).backward()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    dist.send(torch.ones(1), 1 - me.rank)
    dist.recv(torch.ones(1))
    dist.barrier()
    return model


def of_each_thread(name):
    for thread in Path("/proc/self/task").iterdir():
        # That of a future may end meanwhile.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield (thread / name).read_text()


def times_scheduled():
    """For each of bucketline's threads."""
    statuses = of_each_thread("status")
    return [re.findall(r"ctxt_switches:\s*(\d+)", status) for status in statuses if "Name:\tbucketline" in status]


@on_ranks(2)
def test_no_thread_runs_in_an_idle_job(me):
    _model = start_every_thread(me)

    def is_idle_for_a_second():
        before, cpu_s = times_scheduled(), time.process_time()
        time.sleep(1)
        return len(before) >= 2 and times_scheduled() == before and time.process_time() - cpu_s < 0.1

    # The threads need a moment to go to sleep. One that polls is never idle for so long.
    assert any(is_idle_for_a_second() for _ in range(10))


def test_nothing_is_left_after_every_rank_is_killed():
    def on_rank(me):
        kept.append(start_every_thread(me))
        lines = Path("/proc/self/maps").read_text().splitlines()
        shared = {line.split(maxsplit=5)[5] for line in lines if line.split()[1] == "rw-s"}
        descriptors = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        sockets = {os.readlink(path) for path in descriptors if stat.S_ISSOCK(path.stat().st_mode)}
        children = "".join(of_each_thread("children"))
        rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        return shared, [row[7] for row in rows if f"socket:[{row[6]}]" in sockets and len(row) > 7], children

    # What has no name ends with the last process that holds it, and `run_ranks` ends them by SIGKILL.
    kept = []
    for shared, named_sockets, children in run_ranks(on_rank, 2):
        assert "/memfd:bucketline (deleted)" in shared and all(name.endswith("(deleted)") for name in shared)
        assert not named_sockets and not children


@pytest.mark.parametrize("ending", ["", "destroy", "pending", "pending destroy"])
def test_a_script_under_torchrun_exits_cleanly(ending, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = subprocess.run(
        [sys.executable, *launch, tmp_path / "train.py", *ending.split()], capture_output=True, text=True
    )
    assert job.returncode == 0 and job.stdout.count("finished") == 2, job.stderr
    assert not re.search("Traceback|terminate called|panicked", job.stderr), job.stderr
