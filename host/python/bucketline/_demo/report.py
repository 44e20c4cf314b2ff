"""The progress lines and the summary. Every rank keeps a report, and rank 0 prints."""

import math
from collections import deque
from statistics import fmean, median

import torch
import torch.distributed as dist

from .._ddp.wrapper import DistributedDataParallel
from .._support.command import UserError
from .job import Job

_MAX_STEPS_A_LINE = 50
_FIRST_LOSS_STEPS = 5
_FINAL_LOSS_STEPS = 50
_TIMED_STEPS = 500


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def mean_over_ranks(values: list[float]) -> float:
    total = torch.tensor(fmean(values), dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


class Report:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._done = 0
        self._steps_a_line = min(math.ceil(job.steps / 10), _MAX_STEPS_A_LINE)
        self._unreported_losses: list[float] = []
        self._first_losses: list[float] = []
        self._final_losses: deque[float] = deque(maxlen=min(math.ceil(job.steps / 4), _FINAL_LOSS_STEPS))
        self._seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._rows = 0

    def add_step(self, loss: float, seconds: float, rows: int) -> None:
        self._done += 1
        self._unreported_losses.append(loss)
        if self._done <= min(math.ceil(self._job.steps / 4), _FIRST_LOSS_STEPS):
            self._first_losses.append(loss)
        self._final_losses.append(loss)
        self._seconds.append(seconds)
        self._rows += rows
        if self._done % self._steps_a_line == 0 or self._done in (1, self._job.steps):
            self._show_progress()

    def _show_progress(self) -> None:
        loss = mean_over_ranks(self._unreported_losses)
        self._unreported_losses.clear()
        if not math.isfinite(loss):
            raise UserError(f"the loss became {loss} by step {self._done}; try --reduction mean")
        steps = str(self._job.steps)
        _say(f"step {self._done:{len(steps)}}/{steps}  loss {loss:.3f}")

    def summarise(self, model: DistributedDataParallel) -> None:
        """To be called once the replicas have been found equal."""
        ranks, plan = dist.get_world_size(), model.plan()
        first, final = mean_over_ranks(self._first_losses), mean_over_ranks(list(self._final_losses))
        step_ms = mean_over_ranks([median(self._seconds)]) * 1000
        if dist.get_rank() != 0:
            return
        exposed_us = [fmean(rank["exposed_us"] for rank in step["ranks"]) for step in model.timings(_TIMED_STEPS)]
        rows = self._rows / self._done
        sparse = sum(bucket.layout == "sparse" for bucket in plan.buckets)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        _say(
            f"\nFirst loss: {first:.4f} (training loss, mean of all ranks over steps 1 to {len(self._first_losses)})\n"
            f"Final loss: {final:.4f} (over steps {self._done - len(self._final_losses) + 1} to {self._done})\n"
            f"Plan: {len(plan.buckets)} buckets, {sparse} sparse; policies {plan.bucketing} and {plan.reduction}\n"
            f"Step time: {step_ms:.1f} ms (median of the last {len(self._seconds)})\n"
            f"Exposed time: {median(exposed_us) / 1000:.1f} ms a step (median wait for reduction after backward)\n"
            f"Rows touched: {rows:,.0f} of the embedding's {self._job.vocabulary_size:,} a step (mean)"
        )
        if ranks > 1:
            _say(f"Replicas: all {parameters:,} parameters are bit-identical on the {ranks} ranks")
