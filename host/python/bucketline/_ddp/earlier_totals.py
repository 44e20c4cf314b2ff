"""Keeps what an earlier step left in `.grad` out of a sum over the ranks.

Every rank holds that result, so a sum would count it once for each. It is taken out when a step begins, and added
again when the step ends. A mean needs none of this.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _native
from .._support import widening
from .declared import Declared
from .gradient_hooks import attach
from .plan import parse_plan


class EarlierTotals:
    """Parameters are named by their position."""

    def __init__(self, declared: Sequence[Declared]) -> None:
        self._declared = declared
        self._unreduced: Callable[[], list[int]] = list
        self._plan_json = ""
        self._hooks: dict[int, RemovableHandle] = {}
        # The tensors that the last step left. One that the user has put in their place is this rank's own.
        self._results: dict[int, weakref.ref[Tensor]] = {}
        # What those held when backward first added to them.
        self._totals: dict[int, Tensor] = {}
        self._task = -1
        self._are_out = False

    def follow(self, native: _native.Reducer) -> None:
        """To be called after a step or a change of policy, unless the plan is sure to have no sum."""
        if (text := native.plan_json()) != self._plan_json:
            self._plan_json, self._unreduced = text, native.unreduced
            self._hook(_summed(text))
        local = set(self._unreduced()) if self._hooks else ()
        gradients = ((at, self._declared[at].tensor.grad) for at in self._hooks if at not in local)
        self._results = {at: weakref.ref(gradient) for at, gradient in gradients if gradient is not None}
        self._totals = {at: total for at, total in self._totals.items() if at in self._hooks and at in local}

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _hook(self, names: set[str]) -> None:
        self.remove_hooks()
        for at, each in enumerate(self._declared):
            if each.name in names:
                self._hooks[at] = attach(each.tensor, each.tensor.register_hook, self._before_accumulating)

    def _before_accumulating(self, _: Tensor) -> None:
        if not self._are_out and self._task != torch._C._current_graph_task_id():
            self._note_totals()

    @torch.no_grad()
    def _note_totals(self) -> None:
        """Once in each backward, before it adds anything, since the user may have cleared or clipped `.grad`."""
        widening.before_reduction([each.tensor for each in self._declared], has_backward=True)
        self._task, local = torch._C._current_graph_task_id(), set(self._unreduced())
        for at in self._hooks:
            gradient, total = self._declared[at].tensor.grad, self._totals.pop(at, None)
            if gradient is None or (gradient.is_sparse and gradient._nnz() == 0):
                continue
            if at not in local:
                if at in self._results and self._results[at]() is gradient:
                    self._totals[at] = gradient.clone()
            elif total is not None:
                # Zeros mean that it was cleared in place. The test stays on the device, so that nothing waits.
                _values(total).masked_fill_(~_values(gradient).any(), 0)
                self._totals[at] = total

    def take_out(self, is_skipping: bool) -> None:
        if self._are_out and not is_skipping:
            # The last step failed, after which the user clears the gradients unless the other ranks repeat it.
            self._totals.clear()
        if self._are_out or not self._hooks:
            return
        if self._task == -1 or self._task != torch._C._current_graph_task_id():
            self._note_totals()
        self._add(-1)
        self._are_out = True

    def put_back(self) -> None:
        if self._are_out:
            self._add(1)
            self._are_out, self._task = False, -1

    @torch.no_grad()
    def _add(self, sign: int) -> None:
        for at, total in self._totals.items():
            if (gradient := self._declared[at].tensor.grad) is None:
                continue
            if gradient.is_sparse:
                # PyTorch cannot add sparse f16 tensors on the CPU.
                wide = torch.promote_types(gradient.dtype, torch.float32)
                gradient.data = gradient.to(wide).add(total.to(wide), alpha=sign).coalesce().to(gradient.dtype)
            else:
                gradient.add_(total, alpha=sign)


def _values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def _summed(plan_json: str) -> set[str]:
    buckets = parse_plan(plan_json).buckets
    summed = (each for each in buckets if each.recipe and (each.recipe["custom"] or each.recipe["total"]) == "sum")
    return {name for bucket in summed for name in bucket.parameters}
