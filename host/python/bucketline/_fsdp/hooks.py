"""Follows what FSDP does with one group, and puts a timed collective around each of its own.

The collectives go where `set_custom_all_gather` and its siblings put theirs. Those setters give no way to reach the one
that was there, which may be the user's, and they refuse a module with several groups.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._ddp.backward import in_backward
from .layout import Group
from .times import Instant, Measurements, Span


class Listener(Protocol):
    measurements: Measurements

    @property
    def is_training(self) -> bool: ...
    def forward_began(self) -> None: ...
    def backward_began(self) -> None: ...
    def reduction_began(self) -> None: ...
    def takes_over(self, group: Group, op: Any) -> bool: ...
    def group_finalized(self, number: int) -> None: ...
    def step_dropped(self) -> None: ...


class _Collective:
    """FSDP's `Comm`, with the memory of the one that it replaces."""

    def __init__(self, inner: Any, call: Callable[..., Any]) -> None:
        self.allocate = inner.allocate
        self._call = functools.partial(call, inner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class GroupHooks:
    def __init__(self, listener: Listener, group: Group, number: int, first_parameter: int) -> None:
        self._listener, self._group, self._number = listener, group, number
        self._members = [*enumerate(group.members.values(), first_parameter)]
        self._is_gathering = False
        self._scattered: Instant | None = None
        fsdp = group.fsdp
        self._has_all_reduce = hasattr(fsdp.mesh_info, "replicate_process_group")
        fsdp._all_gather_comm = _Collective(fsdp._all_gather_comm, self._all_gather)
        fsdp._reduce_scatter_comm = _Collective(fsdp._reduce_scatter_comm, self._reduce_scatter)
        if hasattr(fsdp, "_all_reduce_comm"):
            fsdp._all_reduce_comm = _Collective(fsdp._all_reduce_comm, self._all_reduce)
        elif group.replicas is not None:
            fsdp._all_reduce_hook = functools.partial(self._after_all_reduce, fsdp._all_reduce_hook)
        methods: dict[str, Callable[..., Any]] = {
            "wait_for_unshard": self._wait_for_unshard,
            "pre_backward": self._pre_backward,
            "post_backward": self._post_backward,
            "finalize_backward": self._finalize_backward,
            "_reset_iter_state": self._reset_iter_state,
        }
        for name, method in methods.items():
            if hasattr(fsdp, name):
                setattr(fsdp, name, torch.compiler.disable(functools.partial(method, getattr(fsdp, name))))

    def _now(self) -> Instant:
        return self._listener.measurements.clock.now()

    def _note(self, kind: Any, start: Instant, size: int = 0) -> Instant:
        self._listener.measurements.spans.append(Span(kind, self._number, start, end := self._now(), size))
        return end

    # Collectives

    def _all_gather(
        self, inner: Any, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> Any:
        start = self._now() if self._listener.is_training else None
        work = inner(output_tensor=output_tensor, input_tensor=input_tensor, group=group, async_op=async_op)
        if start is not None:
            self._note("gather", start, output_tensor.nbytes - input_tensor.nbytes)
            self._is_gathering = work is not None or self._listener.measurements.clock.runs_ahead
        return work

    def _reduce_scatter(self, inner: Any, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if not self._has_all_reduce:
            # This rank may bring only zeros for unused parameters.
            self._listener.reduction_began()
        start = self._now()
        work = inner(output_tensor=output_tensor, input_tensor=input_tensor, **options)
        self._scattered = self._note("reduction", start, input_tensor.nbytes - output_tensor.nbytes)
        return work

    def _all_reduce(self, inner: Any, tensor: Tensor, group: dist.ProcessGroup, op: Any, **options: Any) -> Any:
        self._listener.reduction_began()
        if self._listener.takes_over(self._group, op):
            return None
        start = self._now()
        work = inner(tensor=tensor, group=group, op=op, **options)
        self._note("reduction", start, _sent_by_all_reduce(tensor, group))
        return work

    def _after_all_reduce(self, users_hook: Callable[[Tensor], None] | None, tensor: Tensor) -> None:
        """Before PyTorch 2.16, the all-reduce shows only as the time from the reduce-scatter to this hook."""
        if self._scattered is not None and self._group.replicas is not None:
            self._note("reduction", self._scattered, _sent_by_all_reduce(tensor, self._group.replicas))
        if users_hook is not None:
            users_hook(tensor)

    # The group's own methods

    def _wait_for_unshard(self, original: Callable[[], None]) -> None:
        if not in_backward():
            self._listener.forward_began()
        start, self._is_gathering = self._now() if self._is_gathering else None, False
        original()
        if start is not None:
            self._note("wait" if self._listener.measurements.clock.runs_ahead else "gather", start)

    def _pre_backward(self, original: Callable[..., None], *args: Any) -> None:
        self._listener.backward_began()
        self._listener.measurements.reached.setdefault(self._number, self._now())
        original(*args)

    def _post_backward(self, original: Callable[..., None], *args: Any) -> None:
        self._listener.backward_began()
        measurements, fsdp = self._listener.measurements, self._group.fsdp
        if fsdp.reduce_grads and (gradients := self._gradients()):
            with torch.no_grad():
                measurements.note_gradients(self._number, gradients)
            self._scattered = measurements.ready[self._number] = self._now()
            if fsdp.all_reduce_grads or not self._has_all_reduce:
                self._listener.reduction_began()
        original(*args)
        measurements.ended = self._now()

    def _gradients(self) -> dict[int, Tensor]:
        """This rank's own, the last parameter's first."""
        found = {}
        for index, member in reversed(self._members):
            gradient = getattr(getattr(member, "_unsharded_param", None), "grad", None)
            # Where older releases keep what earlier passes have added up.
            gradient = getattr(member, "unsharded_accumulated_grad", None) if gradient is None else gradient
            if gradient is not None:
                found[index] = getattr(gradient, "_local_tensor", gradient)
        return found

    def _finalize_backward(self, original: Callable[[], None]) -> None:
        original()
        self._listener.group_finalized(self._number)

    def _reset_iter_state(self, original: Callable[[], None]) -> None:
        original()
        self._listener.step_dropped()


def _sent_by_all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> int:
    """As in a ring. The group's backend does not tell."""
    return 2 * tensor.nbytes * (group.size() - 1) // group.size()
