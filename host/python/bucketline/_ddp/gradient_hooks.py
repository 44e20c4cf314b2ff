"""Keeps one hook on each parameter, to run when its gradient has been accumulated."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

Hook = Callable[[Tensor], None]


def attach(parameter: Tensor, register: Callable[[Hook], RemovableHandle], hook: Hook) -> RemovableHandle:
    """PyTorch refuses a hook on a frozen parameter, but keeps one that is already there."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(hook)
    parameter.requires_grad_(trainable)
    return handle


class _Guard:
    """Stands around a user's hooks. One that steps an optimizer and drops the gradient would split the replicas."""

    def before(self, parameter: Tensor) -> None:
        self._had_gradient = parameter.grad is not None

    def after(self, parameter: Tensor) -> None:
        if self._had_gradient and parameter.grad is None:
            raise NotImplementedError(
                "a post-accumulate hook took a gradient away before it could be reduced, and bucketline does not "
                "support optimizer-in-backward; call optimizer.step() after backward"
            )


def _remove_guard(table: dict[Any, Any], handle: RemovableHandle) -> None:
    for side in ("before", "after"):
        table.pop((handle.id, side), None)


class GradientHooks:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._attributes = [*map(vars, parameters)]
        self._handles: list[RemovableHandle] = []
        self._tables: list[dict[Any, Any]] = []

    def set(self, hook_for: Callable[[int], Hook]) -> None:
        """Replaces the hooks. `hook_for` takes a parameter's position."""
        self.remove()
        self._handles = [
            attach(parameter, parameter.register_post_accumulate_grad_hook, hook_for(index))
            for index, parameter in enumerate(self._parameters)
        ]
        self._tables = [parameter._post_accumulate_grad_hooks or {} for parameter in self._parameters]

    def remove(self) -> None:
        for table, handle in zip(self._tables, self._handles, strict=True):
            _remove_guard(table, handle)
            handle.remove()
        self._tables, self._handles = [], []

    def keep_attached(self) -> None:
        """`torch.utils.swap_tensors` cuts a parameter's hooks off from autograd. It also swaps its `__dict__`."""
        if all(map(operator.is_, map(vars, self._parameters), self._attributes)):
            return
        self._attributes = [*map(vars, self._parameters)]
        for parameter, table in zip(self._parameters, self._tables, strict=True):
            parameter._post_accumulate_grad_hooks = table

    def keep_last(self) -> None:
        """A user's own hook may change the gradient, so ours reads it after theirs, as PyTorch's reducer does."""
        if max(map(len, self._tables), default=0) <= 1:
            return
        for table, handle in zip(self._tables, self._handles, strict=True):
            _remove_guard(table, handle)
            if len(table) > 1 and handle.id in table:
                ours, theirs, guard = table.pop(handle.id), dict(table), _Guard()
                table.clear()
                table.update({(handle.id, "before"): guard.before, **theirs, (handle.id, "after"): guard.after})
                table[handle.id] = ours
