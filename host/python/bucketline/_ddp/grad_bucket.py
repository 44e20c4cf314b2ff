"""Puts gradients into the buckets that a communication hook takes, and its results back."""

from collections.abc import Sequence

import torch
from torch import Tensor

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
        return split(self._buffer, self._members)


def split(buffer: Tensor, members: Sequence[Declared]) -> list[Tensor]:
    if buffer.is_sparse:
        return [buffer]
    shapes = [torch.Size([*member.shape, 2] if member.dtype.is_complex else member.shape) for member in members]
    parts = torch.split(buffer.reshape(-1), [shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def flatten(member: Declared, gradient: Tensor | None) -> Tensor:
    if gradient is not None and gradient.is_sparse:
        # `to_dense` would write wherever a bad index points.
        gradient = torch.sparse_coo_tensor(gradient._indices(), gradient._values(), member.shape, check_invariants=True)
    dense = member.tensor.new_zeros(member.shape, dtype=member.dtype) if gradient is None else gradient.to_dense()
    # Hooks cast and compress real numbers, so a complex one goes as two.
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def rows(member: Declared, gradient: Tensor | None) -> Tensor:
    if gradient is not None:
        return gradient.clone()
    no_indices = member.tensor.new_empty((1, 0), dtype=torch.int64)
    no_values = member.tensor.new_empty((0, *member.shape[1:]), dtype=member.dtype)
    return torch.sparse_coo_tensor(no_indices, no_values, member.shape, check_invariants=False)


def store(member: Declared, result: Tensor) -> None:
    parameter = member.tensor
    if result.is_sparse:
        parameter.grad = result.to(member.dtype)
        return
    if parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter, dtype=member.dtype)
    if member.dtype.is_complex:
        result = torch.view_as_complex(result.to(member.dtype.to_real()).contiguous())
    parameter.grad.detach().copy_(result)
