"""Runs a user's communication hook on the buckets of a plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from .declared import Declared


class GradBucket:
    """Has the methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, is_last: bool, buffer: Tensor, members: Sequence[Declared]) -> None:
        self._index = index
        self._is_last = is_last
        self._buffer = buffer
        self._members = members

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return [member.tensor for member in self._members]

    def gradients(self) -> list[Tensor]:
        return _split(self._buffer, self._members)


def _split(buffer: Tensor, members: Sequence[Declared]) -> list[Tensor]:
    if buffer.is_sparse:
        return [buffer]
    shapes = [torch.Size([*member.shape, 2] if member.dtype.is_complex else member.shape) for member in members]
    parts = torch.split(buffer.reshape(-1), [shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _flatten(member: Declared, gradient: Tensor | None) -> Tensor:
    if gradient is not None and gradient.is_sparse:
        # `to_dense` would write wherever a bad index points.
        gradient = torch.sparse_coo_tensor(gradient._indices(), gradient._values(), member.shape, check_invariants=True)
    dense = member.tensor.new_zeros(member.shape, dtype=member.dtype) if gradient is None else gradient.to_dense()
    # Hooks cast and compress real numbers, so a complex one goes as two.
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def _rows(member: Declared, gradient: Tensor | None) -> Tensor:
    if gradient is not None:
        return gradient.clone()
    no_indices = member.tensor.new_empty((1, 0), dtype=torch.int64)
    no_values = member.tensor.new_empty((0, *member.shape[1:]), dtype=member.dtype)
    return torch.sparse_coo_tensor(no_indices, no_values, member.shape, check_invariants=False)


def _store(member: Declared, result: Tensor) -> None:
    parameter = member.tensor
    if result.is_sparse:
        parameter.grad = result.to(member.dtype)
        return
    if parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter, dtype=member.dtype)
    if member.dtype.is_complex:
        result = torch.view_as_complex(result.to(member.dtype.to_real()).contiguous())
    parameter.grad.detach().copy_(result)


class CommHook:
    """Buckets go to the hook one at a time, so collectives that its callbacks make keep one order on all ranks."""

    def __init__(self, hook: Callable[[Any, Any], Any], state: object, declared: Sequence[Declared]) -> None:
        self._hook = hook
        self._state = state
        self._declared = declared

    @property
    def keeps_replicas_equal(self) -> bool:
        """Only PyTorch's compressing hooks are known to. Others, such as post-local SGD's, part them on purpose."""
        module = getattr(self._hook, "__module__", None) or ""
        is_pytorchs = module.startswith("torch.") and module.endswith(
            ("default_hooks", "powerSGD_hook", "quantization_hooks")
        )
        return is_pytorchs and not isinstance(self._state, PostLocalSGDState)

    @torch.no_grad()
    def reduce(self, index: int, is_last: bool, sparse: bool, usage: list[tuple[int, bool]], factor: float) -> None:
        members = [self._declared[position] for position, _ in usage]
        gradients = [self._declared[position].tensor.grad if used else None for position, used in usage]
        buffer = _rows(members[0], gradients[0]) if sparse else torch.cat([*map(_flatten, members, gradients)])
        if factor != 1:
            buffer *= factor
        future = self._hook(self._state, GradBucket(index, is_last, buffer, members))
        if not isinstance(future, torch._C.Future):
            raise RuntimeError(f"a communication hook must return a torch.futures.Future, not {type(future).__name__}")
        value = future.wait()
        result = value[0] if isinstance(value, list | tuple) else value
        if not isinstance(result, Tensor) or result.numel() != buffer.numel():
            raise RuntimeError(f"the hook's future for bucket {index} must hold a tensor of {buffer.numel()} elements")
        for member, (_, used), part in zip(members, usage, _split(result, members), strict=True):
            if used:
                _store(member, part)
