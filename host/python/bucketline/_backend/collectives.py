"""Adapts PyTorch's conventions for calling collectives to the native ones."""
# PyTorch's stubs name the arguments differently from release to release; it passes them by position.
# mypy: disable-error-code="override, assignment"

import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._support import cuda
from .options import OP_NAMES, Options
from .pending import PendingWork
from .regions import may_share_memory
from .routes import Routes, needs_cpu
from .tensors import Staging, describe, type_name
from .work import FinishedWork, Work


def _only(tensors: Sequence[Any] | Tensor) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise RuntimeError(f"bucketline takes one tensor a process in this collective, not {len(tensors)}")
    return tensors[0]


def _parts(given: Sequence[Any]) -> Sequence[Tensor]:
    """One tensor a rank, whether or not the list is wrapped in another."""
    return given if not given or isinstance(given[0], Tensor) else _only(given)


def _same_type(name: str, tensors: Sequence[Tensor]) -> str:
    names = {type_name(tensor) for tensor in tensors}
    if len(names) != 1:
        raise RuntimeError(f"{name}: all tensors must have one type, but they have {sorted(names)}")
    return names.pop()


def _about_parts(name: str, own: Tensor, parts: Sequence[Tensor]) -> str:
    """The ranks' parts may differ in length, and then only those are compared, not shapes."""
    dtype = _same_type(name, [own, *parts])
    return describe(own) if len({part.shape for part in parts}) == 1 else dtype


def _coalesced(name: str, tensors: Sequence[Tensor]) -> str:
    """With the count in the name, ranks that disagree on it fail at the first tensor."""
    return name if len(tensors) == 1 else f"{name} of {len(tensors)} tensors"


class Collectives(dist.ProcessGroup):
    """The methods have the names that PyTorch calls them by; where those changed, both."""

    def __init__(self, rank: int, size: int, native: _native.Group) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type, call-overload]
        self._native = native
        self._routes = Routes(native)
        self._pending = PendingWork()
        self.collectives_called = 0

    def _work(self, started: Sequence[Any], outputs: Sequence[Tensor], staging: Staging) -> Work:
        self.collectives_called += 1
        work = Work(started, outputs, None if staging.is_empty() else staging.copy_back)
        if work._running:
            if staging.written_in_place:
                self._pending.add_in_place(work._running, staging.written_in_place)
            if not staging.is_empty():
                self._pending.add_copying(work, staging.written_later())
        elif self._pending.to_copy_back and started:
            self._pending.after_blocking_call()
        return work

    # Reductions

    def allreduce(self, tensors: Sequence[Tensor] | Tensor, *given: Any, **named: Any) -> Work:
        tensor = _only(tensors)
        # The general way takes four times as long as the exchange of a few KiB does.
        is_direct = len(given) == 1 and not named and not self._pending.to_copy_back and cuda.device_of(tensor) is None
        if is_direct and self._native.all_reduce_if_usual(tensor, given[0], OP_NAMES):
            self.collectives_called += 1
            return FinishedWork(tensor)
        options = Options(given, named)
        staging = Staging(needs_cpu(options.op, [tensor]), self._pending)
        started = [self._all_reduce("all_reduce", tensor, tensor, options, staging)]
        return self._work(started, [tensor], staging)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], *given: Any, **named: Any) -> Work:
        name, options = _coalesced("all_reduce", tensors), Options(given, named)
        staging = Staging(needs_cpu(options.op, tensors), self._pending)
        # Tied weights must not be reduced twice.
        is_shared = may_share_memory([tensor for tensor in tensors if tensor.layout == torch.strided])
        starts = [staging.current(tensor).detach().clone() for tensor in tensors] if is_shared else tensors
        started = [
            self._all_reduce(name, tensor, start, options, staging)
            for tensor, start in zip(tensors, starts, strict=True)
        ]
        return self._work(started, tensors, staging)

    def _all_reduce(self, name: str, tensor: Tensor, start: Tensor, options: Options, staging: Staging) -> Any:
        native = self._routes.of(tensor, staging)
        if tensor.is_sparse:
            own = options.contribution(staging.to_replace(tensor), staging)
            return native.all_reduce_sparse(options.request(name, ""), options.op, own.cpu() if staging.on_cpu else own)
        own = start if options.factor is None else options.contribution(start, staging)
        return native.all_reduce(options.request(name, describe(own)), options.op, staging.to_update(tensor, own))

    def reduce(self, tensors: Sequence[Tensor] | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options = _only(tensors), Options(given, named)
        staging, root = Staging(needs_cpu(options.op, [tensor]), self._pending), self._root(options)
        own = options.contribution(tensor, staging)
        plain = staging.to_update(tensor, own) if root == self.rank() else staging.to_read(own)
        request = options.request("reduce", describe(tensor))
        started = self._routes.of(tensor, staging).reduce(request, options.op, root, plain)
        return self._work([started], [tensor], staging)

    def reduce_scatter(
        self, outputs: Sequence[Tensor] | Tensor, inputs: Sequence[Any], *given: Any, **named: Any
    ) -> Work:
        output, options = _only(outputs), Options(given, named)
        staging = Staging(needs_cpu(options.op, [output]), self._pending)
        started = self._reduce_scatter("reduce_scatter", output, _parts(inputs), options, staging)
        return self._work([started], [output], staging)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], *given, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        name, options = _coalesced("reduce_scatter", inputs), Options(given, named)
        staging = Staging(needs_cpu(options.op, outputs), self._pending)
        started = [
            self._reduce_scatter(
                name, output, self._equal_parts(name, staging.to_read(whole), output), options, staging
            )
            for output, whole in zip(outputs, inputs, strict=True)
        ]
        return self._work(started, outputs, staging)

    def _reduce_scatter(
        self, name: str, output: Tensor, parts: Sequence[Tensor], options: Options, staging: Staging
    ) -> Any:
        request = options.request(name, _about_parts(name, output, parts))
        inputs = [staging.to_read(options.contribution(part, staging)) for part in parts]
        return self._routes.of(output, staging).reduce_scatter(request, options.op, inputs, staging.to_update(output))

    # Collectives that only move bytes

    def broadcast(self, tensors: Sequence[Tensor] | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options, staging = _only(tensors), Options(given, named), Staging(pending=self._pending)
        request, root = options.request("broadcast", describe(tensor)), self._root(options)
        plain = staging.to_send(tensor) if root == self.rank() else staging.to_receive(tensor)
        return self._work([self._routes.of(tensor, staging).broadcast(request, root, plain)], [tensor], staging)

    def allgather(self, outputs: Sequence[Any], inputs: Sequence[Tensor] | Tensor, *given: Any, **named: Any) -> Work:
        parts, options, staging = _parts(outputs), Options(given, named), Staging(pending=self._pending)
        return self._work([self._all_gather("all_gather", parts, _only(inputs), options, staging)], parts, staging)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], *given: Any, **named: Any
    ) -> Work:
        if len(outputs) != self.size() or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RuntimeError(f"all_gather_coalesced needs {self.size()} output lists of {len(inputs)} tensors each")
        name, options, staging = _coalesced("all_gather", inputs), Options(given, named), Staging(pending=self._pending)
        started = [
            self._all_gather(name, [of_rank[at] for of_rank in outputs], own, options, staging)
            for at, own in enumerate(inputs)
        ]
        return self._work(started, [tensor for of_rank in outputs for tensor in of_rank], staging)

    def all_gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], *given, **named)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        name, options, staging = _coalesced("all_gather", inputs), Options(given, named), Staging(pending=self._pending)
        started = [
            self._all_gather(name, self._equal_parts(name, staging.to_update(whole), own), own, options, staging)
            for whole, own in zip(outputs, inputs, strict=True)
        ]
        return self._work(started, outputs, staging)

    def _all_gather(self, name: str, parts: Sequence[Tensor], own: Tensor, options: Options, staging: Staging) -> Any:
        request = options.request(name, _about_parts(name, own, parts))
        return self._routes.of(own, staging).all_gather(
            request, staging.to_send(own), [*map(staging.to_receive, parts)]
        )

    def gather(self, outputs: Sequence[Any], inputs: Sequence[Tensor] | Tensor, *given: Any, **named: Any) -> Work:
        parts, options, staging = _parts(outputs), Options(given, named), Staging(pending=self._pending)
        return self._work([self._gather(parts, _only(inputs), options, staging)], parts, staging)

    def gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        options, staging = Options(given, named), Staging(pending=self._pending)
        parts = self._equal_parts("gather", staging.to_update(output), input) if options.root == self.rank() else []
        return self._work([self._gather(parts, input, options, staging)], [output], staging)

    def _gather(self, parts: Sequence[Tensor], own: Tensor, options: Options, staging: Staging) -> Any:
        root = self._root(options)
        received = parts if root == self.rank() else self._only_for(None, own)
        return self._all_to_all(f"gather to rank {root}", received, self._only_for(root, own), options, staging, own)

    def scatter(self, outputs: Sequence[Tensor] | Tensor, inputs: Sequence[Any], *given: Any, **named: Any) -> Work:
        own, options, staging = _only(outputs), Options(given, named), Staging(pending=self._pending)
        root = self._root(options)
        sent = _parts(inputs) if root == self.rank() else self._only_for(None, own)
        started = self._all_to_all(f"scatter from rank {root}", self._only_for(root, own), sent, options, staging, own)
        return self._work([started], [own], staging)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *given: Any, **named: Any) -> Work:
        options, staging = Options(given, named), Staging(pending=self._pending)
        return self._work([self._all_to_all("all_to_all", outputs, inputs, options, staging)], outputs, staging)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        options, staging = Options(given, named), Staging(pending=self._pending)
        outputs = self._split_rows(staging.to_update(output), output_splits)
        started = self._all_to_all("all_to_all", outputs, self._split_rows(input, input_splits), options, staging)
        return self._work([started], [output], staging)

    def _all_to_all(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        options: Options,
        staging: Staging,
        same_everywhere: Tensor | None = None,
    ) -> Any:
        dtype = _same_type(name, [*outputs, *inputs])
        request = options.request(name, dtype if same_everywhere is None else describe(same_everywhere))
        native = self._routes.of([*outputs, *inputs][0], staging)
        return native.all_to_all(request, [*map(staging.to_send, inputs)], [*map(staging.to_receive, outputs)])

    def _root(self, options: Options) -> int:
        if not 0 <= options.root < self.size():
            raise RuntimeError(f"there is no rank {options.root} in a group of {self.size()}")
        return options.root

    def _only_for(self, rank: int | None, tensor: Tensor) -> list[Tensor]:
        """One tensor a rank, all empty but that of `rank`."""
        return [tensor if other == rank else tensor.new_empty(0) for other in range(self.size())]

    def _equal_parts(self, name: str, whole: Tensor, part: Tensor) -> Sequence[Tensor]:
        if whole.numel() != self.size() * part.numel():
            raise RuntimeError(f"{name}: {describe(whole)} is not {self.size()} times the size of {describe(part)}")
        return whole.detach().view(self.size(), part.numel()).unbind()

    def _split_rows(self, whole: Tensor, counts: Sequence[SupportsIndex]) -> Sequence[Tensor]:
        rows = [*map(operator.index, counts)]
        if not rows and len(whole) % self.size():
            raise RuntimeError(f"all_to_all: {describe(whole)} does not split evenly among {self.size()} ranks")
        return torch.split(whole.detach(), rows or [len(whole) // self.size()] * self.size())

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Barriers and messages

    def barrier(self, *given: Any, **named: Any) -> Work:
        """As on Gloo, the collectives before it have their results in place when it ends.

        One in the background does not wait for those on a device.
        """
        options = Options(given, named)
        self.collectives_called += 1
        started = self._native.barrier(options.request("barrier", ""))
        if not options.background:
            for on_device in self._routes.on_devices.values():
                on_device.wait_for_all()
        return Work([started], [], lambda _: self._pending.copy_back_finished())

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier here names all the ranks that are late."""
        options = dist.BarrierOptions()
        options.asyncOp = False
        self.barrier(options, timeout)

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        """Messages go through main memory, as NCCL's have no tags and must be made in one order by both ranks."""
        plain = Staging(on_cpu=True, pending=self._pending).to_send(_only(tensors))
        return Work([self._native.send(peer, tag, plain)], tensors)

    def recv(self, tensors: Sequence[Tensor], peer: int | None, tag: int) -> Work:
        staging = Staging(on_cpu=True, pending=self._pending)
        started = self._native.receive(peer, tag, staging.to_receive(_only(tensors)))
        return Work([started], tensors, staging.copy_back)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)
