"""Runs a user's communication hook on the buckets of a plan."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from .._backend.groups import count_all_collectives
from .declared import Declared
from .grad_bucket import GradBucket, flatten, rows, split, store

# They have made all of their collectives when they return.
_PLAIN_HOOKS = (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook)


def _undoing(state: object, index: int) -> Callable[[], None]:
    """Gives the function that puts PowerSGD's state for a bucket back as it is now."""
    if not isinstance(state, PowerSGDState):
        return lambda: None
    # The hook replaces its error, but overwrites its factors.
    tables = (state.error_dict, state.p_memory_dict, state.q_memory_dict)
    saved = [table[index].clone() if index in table else None for table in tables[1:]]
    saved.insert(0, state.error_dict.get(index))

    def undo() -> None:
        for table, tensor in zip(tables, saved, strict=True):
            if tensor is None:
                table.pop(index, None)
            else:
                table[index] = tensor

    return undo


class _Call:
    """The hook's work on one bucket."""

    def __init__(self, hook: Callable[[Any, Any], Any], state: object, bucket: GradBucket, began: float) -> None:
        # A callback's kernels may read the buffer on another stream, so its memory must not be used again before the
        # wait. And the hook may resize it until then.
        self._buffer = bucket.buffer()
        self.length, self.undo = self._buffer.numel(), _undoing(state, bucket.index())
        self.future = future = hook(state, bucket)
        if not isinstance(future, torch._C.Future):
            raise RuntimeError(f"a communication hook must return a torch.futures.Future, not {type(future).__name__}")
        self._began = began
        ends: list[float] = []
        self._ends = ends
        # The callback must not refer to this object, as the collector cannot see into a future.
        future.add_done_callback(lambda _: ends.append(time.perf_counter()))

    def seconds(self) -> float:
        return (self._ends[0] if self._ends else time.perf_counter()) - self._began


class CommHook:
    """A hook's callbacks may make collectives, which keep one order on all ranks if its calls come one at a time."""

    def __init__(self, hook: Callable[[Any, Any], Any], state: object, declared: Sequence[Declared]) -> None:
        self._hook = hook
        self._state = state
        self._declared = declared
        # Each device has its own thread in backward, which is not on the other devices' streams.
        self._is_on_one_device = len({each.device for each in declared}) == 1
        self._calls: dict[int, _Call] = {}
        # From the start of a backward until the hook's first call.
        self._collectives_before: int | None = None
        # None until a backward has shown it.
        self._backward_communicates: bool | None = None
        self._collectives_before_forward = 0

    @property
    def keeps_replicas_equal(self) -> bool:
        """Only PyTorch's compressing hooks are known to. Others, such as post-local SGD's, part them on purpose."""
        module = getattr(self._hook, "__module__", None) or ""
        is_pytorchs = module.startswith("torch.") and module.endswith(
            ("default_hooks", "powerSGD_hook", "quantization_hooks")
        )
        return is_pytorchs and not isinstance(self._state, PostLocalSGDState)

    def forward_began(self) -> None:
        self._collectives_before_forward = count_all_collectives()

    def forward_ended(self) -> None:
        """Its collectives foretell some in backward, which could not be told from the hook's once that has begun."""
        if count_all_collectives() != self._collectives_before_forward:
            self._backward_communicates = True

    def begin_step(self, has_backward: bool) -> bool:
        """Says whether the hook may be called during backward, where its collectives could fall among others."""
        self._collectives_before = count_all_collectives() if has_backward else None
        return self._is_on_one_device and (self._backward_communicates is False or not has_backward)

    @torch.no_grad()
    def start(self, index: int, is_last: bool, sparse: bool, usage: list[tuple[int, bool]], factor: float) -> None:
        began = time.perf_counter()
        if (before := self._collectives_before) is not None:
            self._backward_communicates = self._backward_communicates or count_all_collectives() != before
            self._collectives_before = None
        members = [self._declared[position] for position, _ in usage]
        gradients = [self._declared[position].tensor.grad if used else None for position, used in usage]
        buffer = rows(members[0], gradients[0]) if sparse else torch.cat([*map(flatten, members, gradients)])
        if factor != 1:
            buffer *= factor
        if self._calls and self._hook not in _PLAIN_HOOKS:
            latest = next(reversed(self._calls.values())).future
            # A device's future is done once its work is queued, and waiting would hold up backward's stream.
            if not latest.done():
                latest.wait()
        self._drop(index)
        self._calls[index] = _Call(self._hook, self._state, GradBucket(index, is_last, buffer, members), began)

    @torch.no_grad()
    def finish(self, index: int, usage: list[tuple[int, bool]]) -> float:
        """Returns the seconds that the call took."""
        call, members = self._calls.pop(index), [self._declared[position] for position, _ in usage]
        value, seconds = call.future.wait(), call.seconds()
        result = value[0] if isinstance(value, list | tuple) else value
        if not isinstance(result, Tensor) or result.numel() != call.length:
            raise RuntimeError(f"the hook's future for bucket {index} must hold a tensor of {call.length} elements")
        for member, (_, used), part in zip(members, usage, split(result, members), strict=True):
            if used:
                store(member, part)
        return seconds

    def drop_all(self) -> None:
        for index in [*self._calls]:
            self._drop(index)

    def _drop(self, index: int) -> None:
        if (call := self._calls.pop(index, None)) is not None:
            with contextlib.suppress(Exception):
                call.future.wait()
            call.undo()
