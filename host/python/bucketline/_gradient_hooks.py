"""Keeps one hook on each parameter, to run when its gradient has been accumulated."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

Hook = Callable[[Tensor], None]


def _attach(parameter: Tensor, hook: Hook) -> RemovableHandle:
    # PyTorch refuses a hook on a frozen parameter, but keeps one that is already there.
    trainable = parameter.requires_grad
    handle: RemovableHandle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle


class GradientHooks:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._attributes = [*map(vars, parameters)]
        self._handles: list[RemovableHandle] = []
        self._tables: list[dict[int, Any]] = []

    def set(self, hook_for: Callable[[int], Hook]) -> None:
        """Replaces the hooks. `hook_for` takes a parameter's position."""
        self.remove()
        self._handles = [_attach(parameter, hook_for(index)) for index, parameter in enumerate(self._parameters)]
        self._tables = [parameter._post_accumulate_grad_hooks or {} for parameter in self._parameters]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def keep_attached(self) -> None:
        """`torch.utils.swap_tensors` cuts a parameter's hooks off from autograd. It also swaps its `__dict__`."""
        if all(map(operator.is_, map(vars, self._parameters), self._attributes)):
            return
        self._attributes = [*map(vars, self._parameters)]
        for parameter, table in zip(self._parameters, self._tables, strict=True):
            parameter._post_accumulate_grad_hooks = table

    def keep_last(self) -> None:
        """A user's own hook may change the gradient, so ours reads it after theirs, as PyTorch's reducer does."""
        if max(map(len, self._tables), default=0) > 1:
            for table, handle in zip(self._tables, self._handles, strict=True):
                if handle.id in table:
                    table[handle.id] = table.pop(handle.id)
