"""What is measured of a sharded model's step: by the host's clock on the CPU, and by events on a CUDA device."""

import bisect
import itertools
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# A model may run any number of forwards without a step.
_MOST_KEPT = 1 << 14

Instant = Any
"""Seconds, or a CUDA event."""


@dataclass(frozen=True)
class Clock:
    device: torch.device

    @property
    def runs_ahead(self) -> bool:
        """Whether the host only queues the work, which then runs on several streams."""
        return self.device.type == "cuda"

    def now(self) -> Instant:
        if not self.runs_ahead:
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def between(self, start: Instant, end: Instant) -> int:
        """In microseconds. It waits until the device has got that far."""
        if not self.runs_ahead:
            return round(1e6 * float(end - start))
        start.synchronize()
        end.synchronize()
        return round(1e3 * float(start.elapsed_time(end)))


class Span(NamedTuple):
    kind: Literal["gather", "reduction", "wait"]
    """A collective on the CPU is a wait as well."""
    group: int
    start: Instant
    end: Instant
    bytes: int = 0


@dataclass
class GroupTimes:
    """These fields, and those of `StepTimes`, are explained in `host/bucketline/src/sharded/timeline.rs`."""

    first_us: int = 0
    ready_us: int = 0
    overlapped_from_us: int | None = None
    reduction_us: int = 0
    bytes_sent: int = 0
    gather_us: int = 0
    bytes_gathered: int = 0
    norm: float | None = None

    def add(self, span: Span, may_overlap: bool) -> None:
        """`span` is in microseconds since backward began."""
        if span.kind == "gather":
            self.gather_us += max(span.end - span.start, 0)
            self.bytes_gathered += span.bytes
        elif span.kind == "reduction":
            self.reduction_us += max(span.end - span.start, 0)
            self.bytes_sent += span.bytes
            if may_overlap and self.overlapped_from_us is None and span.start >= 0:
                self.overlapped_from_us = span.start


@dataclass(frozen=True)
class StepTimes:
    step: int
    loss_scale: float | None
    interval_us: int | None
    wait_before_us: int
    backward_us: int
    waits_us: int
    first_nonfinite: int | None
    groups: list[GroupTimes]


@dataclass
class Measurements:
    """All that has happened since the last step."""

    clock: Clock
    step: int = 0
    last_began: Instant | None = None
    """The start of the last step's backward."""
    began: Instant | None = None
    ended: Instant | None = None
    """Of backward's own work."""
    loss_scale: float | None = None
    reached: dict[int, Instant] = field(default_factory=dict)
    ready: dict[int, Instant] = field(default_factory=dict)
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    norms: deque[tuple[int, list[int], Tensor]] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    """A group, its parameters in the order of backward, and the norms of their gradients on this rank."""

    def note_gradients(self, group: int, gradients: dict[int, Tensor]) -> None:
        # A norm in 16 bits would overflow by itself.
        dtype = torch.float32 if all(each.element_size() <= 4 for each in gradients.values()) else None
        norms = torch.stack(torch._foreach_norm([*gradients.values()], 2, dtype=dtype))
        self.norms.append((group, [*gradients], norms.to("cpu", non_blocking=True)))

    def close(self) -> "Measurements":
        """The step ends now. Returns those of the next."""
        self.spans.append(Span("wait", 0, self.ended, self.clock.now()))
        return Measurements(self.clock, self.step + 1, self.began)

    def read(self, groups: int) -> StepTimes:
        """It waits until the device has finished the step."""

        def at(instant: Instant) -> int:
            return self.clock.between(self.began, instant)

        spans = [span._replace(start=at(span.start), end=at(span.end)) for span in self.spans]
        waits = [(span.start, span.end) for span in spans if span.kind == "wait" or not self.clock.runs_ahead]
        own_work, times = _OwnWork(waits), [GroupTimes() for _ in range(groups)]
        for group, instant in self.reached.items():
            times[group].first_us = own_work.until(at(instant))
        for group, instant in self.ready.items():
            times[group].ready_us = own_work.until(at(instant))
        for span in spans:
            times[span.group].add(span, self.clock.runs_ahead)
        not_finite: list[int] = []
        for group, parameters, tensor in self.norms:
            norms = tensor.tolist()
            not_finite += (each for each, norm in zip(parameters, norms, strict=True) if not math.isfinite(norm))
            total = math.hypot(*norms) / (self.loss_scale or 1)
            times[group].norm = total if math.isfinite(total) else None
        return StepTimes(
            step=self.step,
            loss_scale=self.loss_scale,
            interval_us=None if self.last_began is None else max(-at(self.last_began), 0),
            wait_before_us=sum(max(end - start, 0) for start, end in waits if start < 0),
            backward_us=own_work.until(at(self.ended)),
            waits_us=sum(max(end - start, 0) for start, end in waits if start >= 0),
            first_nonfinite=next(iter(not_finite), None),
            groups=times,
        )


class _OwnWork:
    """Takes the waits out of the time since backward began."""

    def __init__(self, waits: list[tuple[int, int]]) -> None:
        within = sorted((end, end - start) for start, end in waits if start >= 0)
        self._ends = [end for end, _ in within]
        self._totals = [*itertools.accumulate((length for _, length in within), initial=0)]

    def until(self, time_us: int) -> int:
        return max(time_us - self._totals[bisect.bisect_right(self._ends, time_us)], 0)
