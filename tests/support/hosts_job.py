"""A training script for torchrun. It resumes from its checkpoint, and one rank brings about each fault once.

hosts_job.py FOLDER [FAULT:RANK:STEP ...]
"""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import bucketline
from reference import Tagger, tagger_loss

STEPS = 8
TIMEOUT = timedelta(seconds=10)


def write(path, text):
    """So that nobody reads half of it."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def bring_about(fault, folder):
    marker = folder / f"{fault}.began"
    if marker.exists():
        return
    write(marker, f"{os.getpid()} {time.monotonic()}")
    if fault == "partition":
        while not (folder / "partition.made").exists():
            time.sleep(0.01)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])


def train(folder, faults=()):
    torch.manual_seed(0)
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
    model, first = Tagger(rows=4000), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    dist.barrier()
    if checkpoint.exists():
        first, weights = torch.load(checkpoint)
        model.load_state_dict(weights)
    dist.group.WORLD.set_timeout(TIMEOUT)
    wrapped = bucketline.DistributedDataParallel(model)
    for step in range(first, STEPS):
        try:
            dist.barrier()
            for fault, *when in faults:
                if when == [str(rank), str(step)]:
                    bring_about(fault, folder)
            optimizer.zero_grad()
            tagger_loss(wrapped, rank, step).backward()
        except dist.DistBackendError as error:
            write(folder / f"step-{step}-rank-{rank}.error", f"{time.monotonic()} {error}")
            raise
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict()), folder / "checkpoint.new")
            (folder / "checkpoint.new").rename(checkpoint)


if __name__ == "__main__":
    # An agent ends its other workers as soon as one fails, before they could say what they saw.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("bucketline", timeout=timedelta(seconds=120))
    train(Path(sys.argv[1]), [fault.split(":") for fault in sys.argv[2:]])
    dist.destroy_process_group()
