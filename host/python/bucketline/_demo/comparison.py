"""One rank's part in training under a reduction policy and under the mean."""

import dataclasses
import math
from statistics import fmean, median

import torch.distributed as dist

from .._policy import Policy
from .._support.command import UserError, printable
from .job import Job
from .report import mean_over_ranks
from .train import take_steps, wrap

_FINAL_STEPS = 50


def _figures(job: Job) -> tuple[str, float, float, float]:
    """The policy's name, its final loss, and a step's KiB and milliseconds."""
    model = wrap(job)
    name = model.plan().reduction
    losses, seconds = zip(*take_steps(model, job), strict=True)
    if fault := model.summary()["status"]["fault"]:
        raise UserError(f"the policy failed in step {fault['step']}: {fault['error']}")
    final = min(math.ceil(job.steps / 4), _FINAL_STEPS)
    own = (step["ranks"][dist.get_rank()]["buckets"] for step in model.timings(final))
    sent = fmean(sum(bucket["bytes_sent"] for bucket in buckets) for buckets in own)
    loss, kib, milliseconds = (
        mean_over_ranks([each]) for each in (fmean(losses[-final:]), sent / 1024, median(seconds) * 1e3)
    )
    return name, loss, kib, milliseconds


def compare(job: Job) -> None:
    (name, *tried), (_, *exact) = _figures(job), _figures(dataclasses.replace(job, reduction=Policy("mean")))
    if dist.get_rank() == 0:
        print(f"{'':22}{'mean':>10}{printable(name):>{max(len(name) + 2, 12)}}")
        rows = [("final loss", 4), ("KiB sent a step", 0), ("milliseconds a step", 1)]
        for (title, digits), ours, theirs in zip(rows, tried, exact, strict=True):
            print(f"{title:22}{theirs:10.{digits}f}{ours:{max(len(name) + 2, 12)}.{digits}f}  {ours / theirs - 1:+.1%}")
        print(
            "The ranks share this host's memory, so the time shows the policy's own cost and none of its gain.",
            flush=True,
        )
    dist.barrier()
