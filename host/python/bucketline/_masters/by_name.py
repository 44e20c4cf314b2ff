"""Lets `torch.distributed.checkpoint.state_dict` save and load a `MasterWeights`.

That module names an optimizer's state by finding its parameters in the model, and keeps only the groups and the state
of each parameter. It has no hook for optimizers of another shape, so its two functions that take them are wrapped.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .copies import STATE_KEY, STATE_VERSION, Pairs

# This module may be imported in the middle of that one's import of PyTorch.
if TYPE_CHECKING:
    from .optimizer import MasterWeights

_MASTER = "bucketline_master"
# Every parameter has this entry. PyTorch expects all of them to have a state as soon as one has.
_VERSION = "bucketline_version"


def adapt(module: ModuleType) -> None:
    for name in ("_get_optim_state_dict", "_load_optim_state_dict"):
        if hasattr(module, name):
            setattr(module, name, _with_views(getattr(module, name)))


def _with_views(function: Callable[..., Any]) -> Callable[..., Any]:
    def view(optimizer: Any) -> Any:
        pairs = getattr(optimizer, "_pairs", None)
        return _View(optimizer) if isinstance(pairs, Pairs) and pairs else optimizer

    @functools.wraps(function)
    def wrapped(model: nn.Module, optimizers: Sequence[Optimizer], *others: Any, **named: Any) -> Any:
        return function(model, tuple(map(view, optimizers)), *others, **named)

    return wrapped


class _View:
    """Looks like an optimizer of the model's own parameters, whose state has their masters."""

    def __init__(self, optimizer: "MasterWeights") -> None:
        self._optimizer = optimizer
        self._pair_of = {pair.parameter: pair for pair in optimizer._pairs}
        parameter_of = {pair.master: pair.parameter for pair in optimizer._pairs}
        self.param_groups = [
            {**group, "params": [parameter_of.get(each, each) for each in group["params"].copy()]}
            for group in optimizer.param_groups
        ]
        self._parameters = [each for group in self.param_groups for each in group["params"]]
        if not optimizer.state and all(each.grad is None for each in self._parameters):
            self._create_state()

    @torch.no_grad()
    def _create_state(self) -> None:
        """As PyTorch does for any new optimizer, so that there are tensors to load into: a step that moves nothing."""
        rates = [(group, group["lr"]) for group in self._optimizer.param_groups if "lr" in group]
        # A step adopts the model's weights, but a state that is still to be loaded may have been read into the masters.
        stale = [(pair.master, pair.master.clone()) for pair in self._optimizer._pairs if pair.is_stale()]
        try:
            for group, rate in rates:
                group["lr"] = rate * 0
            for each in self._parameters:
                if each.requires_grad:
                    each.grad = torch.zeros_like(each, dtype=getattr(each, "grad_dtype", None))
            self._optimizer.step()
        finally:
            for group, rate in rates:
                group["lr"] = rate
            self._optimizer.zero_grad()
            for master, values in stale:
                master.copy_(values)

    def _added_to(self, parameter: Tensor) -> dict[str, Any]:
        pair = self._pair_of.get(parameter)
        return {_VERSION: STATE_VERSION} | ({} if pair is None else {_MASTER: pair.adopted()})

    @functools.cached_property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        inner = self._optimizer.state
        stepped = {each: self._pair_of[each].master if each in self._pair_of else each for each in self._parameters}
        merged = {each: inner.get(key, {}) | self._added_to(each) for each, key in stepped.items()}
        return defaultdict(dict, merged)

    def _keyed(self, state_dict: dict[str, Any]) -> list[tuple[Any, Tensor]]:
        """Each parameter with its key in the state: a number or a name."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        if len(keys) != len(self._parameters):
            raise ValueError(f"the state has {len(keys)} parameters, but the optimizer has {len(self._parameters)}")
        return list(zip(keys, self._parameters, strict=True))

    def state_dict(self) -> dict[str, Any]:
        with self._optimizer._pairs.hidden():
            saved = self._optimizer._inner.state_dict()
        state = {key: saved["state"].get(key, {}) | self._added_to(each) for key, each in self._keyed(saved)}
        return {**saved, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A parameter without a master in the state, as in a plain optimizer's, starts from the model's value."""
        if STATE_KEY in state_dict:
            return self._optimizer.load_state_dict(state_dict)
        state = {key: dict(entries) for key, entries in state_dict["state"].items()}
        version = max((entries.pop(_VERSION, STATE_VERSION) for entries in state.values()), default=STATE_VERSION)
        found = {each: state.get(key, {}).pop(_MASTER, each) for key, each in self._keyed(state_dict)}
        ours = {"version": version, "masters": [found[each] for each in self._pair_of]}
        state = {key: entries for key, entries in state.items() if entries}
        self._optimizer.load_state_dict({**state_dict, "state": state, STATE_KEY: ours})
