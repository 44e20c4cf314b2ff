"""The `torch.distributed` backend. It adapts PyTorch's calling conventions to the native collectives."""

import atexit
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from ._meeting import Meeting
from ._tensors import Staging, describe, to_read, to_send, type_name
from ._work import Work, join_completers

NAME = "bucketline"

_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def register() -> None:
    if NAME not in dist.Backend.backend_capability:
        dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])


@atexit.register
def _leave_all_groups() -> None:
    for group in list(_groups):
        group.shutdown()
    join_completers()


def _request(name: str, about: str, opts: Any) -> tuple[str, str, bool]:
    return name, about, getattr(opts, "asyncOp", True)


def _op(opts: Any) -> str:
    """`opts` is an options object, a bare `ReduceOp`, or None."""
    op = getattr(opts, "reduceOp", opts)
    return "sum" if op is None else str(getattr(op, "op", op).name).lower()


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(tensors: Sequence[Any] | Tensor) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise RuntimeError(f"bucketline takes one tensor a process in this collective, not {len(tensors)}")
    return tensors[0]


def _same_type(name: str, tensors: Sequence[Tensor]) -> str:
    names = {type_name(tensor) for tensor in tensors}
    if len(names) != 1:
        raise RuntimeError(f"{name}: all tensors must have one type, but they have {sorted(names)}")
    return names.pop()


def _work(started: Sequence[Any], outputs: Sequence[Tensor], staging: Staging) -> Work:
    return Work(started, list(outputs), lambda _: staging.copy_back())


class ProcessGroup(dist.ProcessGroup):
    """The methods have the names and arguments that PyTorch calls them by; where those changed, both."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-overload]
        self.timeout = timeout
        self._store = store
        self._name = ""
        self._description = ""
        self._native = _native.Group(Meeting(store, rank, size, timeout.total_seconds()))
        _groups.add(self)

    # Reductions

    def allreduce(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None, op: Any = None) -> Work:  # type: ignore[override]
        return self.allreduce_coalesced([_only(tensors)], op if opts is None else opts)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        staging, op = Staging(), _op(opts)
        started = [
            self._native.all_reduce_sparse(_request("all_reduce", "", opts), op, tensor)
            if tensor.is_sparse
            else self._native.all_reduce(_request("all_reduce", describe(tensor), opts), op, staging.to_update(tensor))
            for tensor in tensors
        ]

        def store_results(results: list[Tensor | None]) -> None:
            staging.copy_back()
            for tensor, result in zip(tensors, results, strict=True):
                if result is not None:
                    tensor.data = result

        return Work(started, list(tensors), store_results)

    def reduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        tensor, staging = _only(tensors), Staging()
        request = _request("reduce", describe(tensor), opts)
        return _work(
            [self._native.reduce(request, _op(opts), _root(opts), staging.to_update(tensor))], [tensor], staging
        )

    def reduce_scatter(self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        staging = Staging()
        return _work([self._reduce_scatter(_only(outputs), _only(inputs), opts, staging)], outputs, staging)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        started = [
            self._reduce_scatter(output, self._equal_parts("reduce_scatter", to_read(whole), output), opts, staging)
            for output, whole in zip(outputs, inputs, strict=True)
        ]
        return _work(started, outputs, staging)

    def _reduce_scatter(self, output: Tensor, parts: Sequence[Tensor], opts: Any, staging: Staging) -> Any:
        request = _request("reduce_scatter", _same_type("reduce_scatter", [output, *parts]), opts)
        return self._native.reduce_scatter(request, _op(opts), [*map(to_read, parts)], staging.to_update(output))

    # Collectives that only move bytes

    def broadcast(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None, root: int = 0) -> Work:  # type: ignore[override]
        tensor, staging, root = _only(tensors), Staging(), root if opts is None else _root(opts)
        plain = to_send(tensor) if root == self.rank() else staging.to_receive(tensor)
        return _work(
            [self._native.broadcast(_request("broadcast", describe(tensor), opts), root, [plain])], [tensor], staging
        )

    def allgather(self, outputs: Sequence[Any], inputs: Sequence[Tensor] | Tensor, opts: Any = None) -> Work:  # type: ignore[override]
        parts, staging = outputs if isinstance(inputs, Tensor) else _only(outputs), Staging()
        return _work([self._all_gather(parts, _only(inputs), opts, staging)], parts, staging)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        if len(outputs) != self.size() or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RuntimeError(f"all_gather_coalesced needs {self.size()} output lists of {len(inputs)} tensors each")
        staging = Staging()
        started = [self._all_gather([row[at] for row in outputs], own, opts, staging) for at, own in enumerate(inputs)]
        return _work(started, [tensor for of_rank in outputs for tensor in of_rank], staging)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        started = [
            self._all_gather(self._equal_parts("all_gather", staging.to_update(whole), own), own, opts, staging)
            for whole, own in zip(outputs, inputs, strict=True)
        ]
        return _work(started, outputs, staging)

    def _all_gather(self, parts: Sequence[Tensor], own: Tensor, opts: Any, staging: Staging) -> Any:
        about = _same_type("all_gather", [own, *parts])
        # Ranks may bring different lengths, and then only those are compared.
        if len({part.shape for part in parts}) == 1:
            about = describe(own)
        outputs = [*map(staging.to_receive, parts)]
        return self._native.all_gather(_request("all_gather", about, opts), to_send(own), outputs)

    def gather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        own, root = _only(inputs), _root(opts)
        received = _only(outputs) if root == self.rank() else self._only_for(None, own)
        return self._all_to_all(f"gather to rank {root}", received, self._only_for(root, own), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        staging, root = Staging(), _root(opts)
        is_root = root == self.rank()
        parts = (
            self._equal_parts("gather", staging.to_update(output), input) if is_root else self._only_for(None, input)
        )
        return self._all_to_all(f"gather to rank {root}", parts, self._only_for(root, input), opts, staging, [output])

    def scatter(self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        own, root = _only(outputs), _root(opts)
        sent = _only(inputs) if root == self.rank() else self._only_for(None, own)
        return self._all_to_all(f"scatter from rank {root}", self._only_for(root, own), sent, opts, results=[own])

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._all_to_all("all_to_all", outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Work:
        staging = Staging()
        outputs = self._split_rows(staging.to_update(output), output_splits)
        return self._all_to_all("all_to_all", outputs, self._split_rows(input, input_splits), opts, staging, [output])

    def _all_to_all(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        opts: Any,
        staging: Staging | None = None,
        results: Sequence[Tensor] | None = None,
    ) -> Work:
        staging, request = staging or Staging(), _request(name, _same_type(name, [*outputs, *inputs]), opts)
        started = self._native.all_to_all(request, [*map(to_send, inputs)], [*map(staging.to_receive, outputs)])
        return _work([started], results or outputs, staging)

    def _only_for(self, rank: int | None, tensor: Tensor) -> list[Tensor]:
        """One tensor a rank, all empty but that of `rank`."""
        if rank is not None and not 0 <= rank < self.size():
            raise RuntimeError(f"there is no rank {rank} in a group of {self.size()}")
        return [tensor if other == rank else tensor.new_empty(0) for other in range(self.size())]

    def _equal_parts(self, name: str, whole: Tensor, part: Tensor) -> Sequence[Tensor]:
        if whole.numel() != self.size() * part.numel():
            raise RuntimeError(f"{name}: {describe(whole)} is not {self.size()} times the size of {describe(part)}")
        return whole.detach().view(self.size(), part.numel()).unbind()

    def _split_rows(self, whole: Tensor, rows: list[int]) -> Sequence[Tensor]:
        if not rows and len(whole) % self.size():
            raise RuntimeError(f"all_to_all: {describe(whole)} does not split evenly among {self.size()} ranks")
        return torch.split(whole.detach(), rows or [len(whole) // self.size()] * self.size())

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    # Barriers and messages

    def barrier(self, opts: Any = None) -> Work:  # type: ignore[override]
        # PyTorch marks an unset timeout by a negative one.
        timeout_s = max(getattr(opts, "timeout", timedelta()).total_seconds(), 0) or None
        return _work([self._native.barrier(_request("barrier", "", opts), timeout_s)], [], Staging())

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Every barrier here names all the ranks that are late."""
        self._native.barrier(("barrier", "", False), timeout.total_seconds())

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        return _work([self._native.send(peer, tag, to_send(_only(tensors)))], tensors, Staging())

    def recv(self, tensors: Sequence[Tensor], peer: int | None, tag: int) -> Work:
        staging = Staging()
        return _work([self._native.receive(peer, tag, staging.to_receive(_only(tensors)))], tensors, staging)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # The group itself

    def shutdown(self) -> None:
        self._native.shut_down(at_once=False)

    def abort(self) -> None:
        self._native.shut_down(at_once=True)

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout.total_seconds())
        self.timeout = timeout

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch is setting the group up, a device would make it attach a recorder that needs a C++ backend.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)  # type: ignore[assignment]
    group_desc = property(getGroupDesc)
