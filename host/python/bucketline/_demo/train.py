"""One rank's training loop."""

import contextlib
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from .._ddp.wrapper import DistributedDataParallel
from .._policy import Policy
from .._support.command import UserError
from .job import Job
from .model import NextWord, batches, schedules
from .report import Report


def wrap(job: Job) -> DistributedDataParallel:
    torch.manual_seed(0)
    # That is the default, but PyTorch 2.11 warns unless it is chosen.
    torch.sparse.check_sparse_tensor_invariants.disable()
    module = NextWord(job.vocabulary_size)
    # A small cap gives this small model several buckets.
    bucketing = Policy("size-cap", cap_mb=1) if job.bucketing is None else job.bucketing
    # The wrapper announces the dashboard on stderr, but here that line belongs to the output.
    with contextlib.redirect_stderr(sys.stdout):
        return DistributedDataParallel(module, bucketing=bucketing, reduction=job.reduction, record=job.record)


def take_steps(model: DistributedDataParallel, job: Job) -> Iterator[tuple[float, float]]:
    """Gives each step's loss and seconds."""
    rates = schedules(model.module, job.steps)
    for _, (contexts, following) in zip(range(job.steps), batches(job.words, dist.get_rank()), strict=False):
        began = time.perf_counter()
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(contexts), following)
        loss.backward()
        for rate in rates:
            rate.optimizer.step()
            rate.step()
        yield loss.item(), time.perf_counter() - began


def train(job: Job) -> None:
    model, report = wrap(job), Report(job)
    for loss, seconds in take_steps(model, job):
        gradient = model.module.embedding.weight.grad
        report.add_step(loss, seconds, 0 if gradient is None else gradient._nnz())

    check_replicas(model.module)
    report.summarise(model)
    # No rank leaves while rank 0 may still need it.
    dist.barrier()


def check_replicas(module: nn.Module) -> None:
    """Raises on every rank unless all of them hold rank 0's parameters, bit for bit."""
    own = nn.utils.parameters_to_vector(module.parameters()).detach().view(torch.uint8)
    first = own.clone()
    dist.broadcast(first, 0)
    differs = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    differs[dist.get_rank()] = not torch.equal(own, first)
    dist.all_reduce(differs)
    if ranks := differs.nonzero().flatten().tolist():
        raise UserError(f"the parameters of ranks {ranks} differ from rank 0's; please report this as a bug")
