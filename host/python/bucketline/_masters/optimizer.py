"""An optimizer that updates f32 copies of f16 and bf16 parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from .._support.precision import HALVES
from .copies import STATE_KEY, STATE_VERSION, GroupParameters, Pair, Pairs, Rows


def _of_inner(name: str) -> Any:
    """Loading a state replaces the inner optimizer's attributes, so they are looked up each time."""
    return property(lambda self: getattr(self._inner, name), lambda self, value: setattr(self._inner, name, value))


class MasterWeights(Optimizer):
    """Makes `optimizer` update an f32 *master* of each f16 or bf16 parameter, and rounds the result into the model.

    Use it in place of `optimizer` from then on. Its `param_groups` and `state` hold the masters. Other parameters
    pass through. From `GradScaler.unscale_` until `step`, the model's gradients are f32, and can be clipped as usual.
    """

    param_groups = _of_inner("param_groups")
    state = _of_inner("state")
    defaults = _of_inner("defaults")
    register_state_dict_pre_hook = _of_inner("register_state_dict_pre_hook")
    register_state_dict_post_hook = _of_inner("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _of_inner("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _of_inner("register_load_state_dict_post_hook")

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"MasterWeights takes a torch.optim.Optimizer, not {type(optimizer).__name__}")
        if any(isinstance(group["params"], GroupParameters) for group in optimizer.param_groups):
            raise ValueError("this optimizer has master weights already; use the MasterWeights that was made for it")
        for nested in vars(optimizer).values():
            if isinstance(nested, Optimizer) and nested.param_groups is not optimizer.param_groups:
                raise ValueError(
                    f"{type(optimizer).__name__} leaves its work to a {type(nested).__name__} with groups of its own, "
                    f"which would not see the masters; give MasterWeights an optimizer that updates its own groups"
                )
        self.__setstate__({"_inner": optimizer, "_pairs": Pairs()})
        for group in self.param_groups:
            self._put_masters_in(group)

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner": self._inner, "_pairs": self._pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._inner: Optimizer = state["_inner"]
        self._pairs: Pairs = state["_pairs"]
        self._is_stepping = False
        # This makes the tables of hooks, as the constructor would, but no groups.
        super().__setstate__({})
        self._inner.register_step_pre_hook(self._refuse_direct_step)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._is_stepping:
            raise RuntimeError(
                "this optimizer now holds master weights, so its own step() would not reach the model; write "
                "`optimizer = bucketline.MasterWeights(optimizer)` and step that"
            )

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with self._pairs.hidden():
            self._inner.add_param_group(param_group)
        if not {pair.parameter for pair in self._pairs}.isdisjoint(self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self._put_masters_in(self.param_groups[-1])

    def _put_masters_in(self, group: dict[str, Any]) -> None:
        pairs = {each: Pair(each) for each in group["params"] if each.dtype in HALVES}
        for parameter, pair in pairs.items():
            if parameter in self.state:
                self.state[pair.master] = {key: _as_f32(value) for key, value in self.state.pop(parameter).items()}
        self._pairs.add(pairs.values())
        # In place first, for optimizers that keep the list, as LBFGS does.
        group["params"][:] = [pairs[each].master if each in pairs else each for each in group["params"]]
        group["params"] = GroupParameters(group["params"], list(pairs.values()), self._pairs)

    # A step

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pairs.narrow()
        with self._pairs.hidden():
            self._inner.zero_grad(set_to_none)
        for pair in self._pairs:
            if set_to_none or pair.parameter.grad is None:
                pair.parameter.grad = None
            else:
                gradient = pair.parameter.grad
                (gradient.requires_grad_(False) if gradient.grad_fn is None else gradient.detach_()).zero_()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Steps the masters, and rounds those that may have changed into the model."""
        if closure is not None and self._is_plain():
            # Only after the closure is it known which rows are touched.
            with torch.enable_grad():
                loss = closure()
            self._step(kwargs)
            return loss
        return self._step(kwargs if closure is None else {**kwargs, "closure": lambda: self._evaluate(closure)})

    # Some releases of Dynamo raise at an optimizer whose "params" are not a plain list.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, arguments: dict[str, Any]) -> Any:
        self._is_stepping = True
        try:
            with self._pairs.hidden():
                self._pairs.widen()
                changing = self._changing()
                for pair, rows in changing:
                    pair.adopt(rows)
                result = self._inner.step(**arguments)
                for pair, rows in changing:
                    pair.publish(rows)
                return result
        finally:
            self._is_stepping = False
            self._pairs.narrow()

    def _skip_step(self) -> None:
        self._pairs.narrow()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """For an optimizer that asks for the loss at points of its own choice."""
        self._pairs.narrow()
        for pair in self._pairs:
            pair.publish()
        with self._pairs.hidden(False):
            loss = closure()
        for pair in self._pairs:
            pair.adopt()
        self._pairs.widen()
        return loss

    def _is_plain(self) -> bool:
        """Whether the inner optimizer is known to call a closure once, and to leave alone what has no gradient."""
        inner = self._inner
        has_hooks = len(inner._optimizer_step_pre_hooks) > 1 or bool(inner._optimizer_step_post_hooks)
        return (
            type(inner).__module__.startswith("torch.optim.") and not isinstance(inner, optim.LBFGS) and not has_hooks
        )

    def _changing(self) -> list[tuple[Pair, Rows | None]]:
        """The masters that the step may change, each with the rows that it may change if those are not all."""
        pairs, is_plain = {pair.master: pair for pair in self._pairs}, self._is_plain()
        changing: list[tuple[Pair, Rows | None]] = []
        for group in self.param_groups:
            moves_other_rows = group.get("momentum") or group.get("weight_decay")
            by_rows = is_plain and type(self._inner) in (optim.SGD, optim.Adagrad, optim.SparseAdam)
            for each in group["params"]:
                if each.dtype in HALVES:
                    raise RuntimeError(
                        f"a parameter became {each.dtype} after MasterWeights was made, so it has no master; convert "
                        f"the model first"
                    )
                if each not in pairs or (each.grad is None and is_plain):
                    continue
                is_partial = by_rows and not moves_other_rows and each.grad.is_sparse
                changing.append((pairs[each], tuple(each.grad._indices()) if is_partial else None))
        return changing

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and under "master_weights" the format's version and the masters in order."""
        with self._pairs.hidden():
            state = self._inner.state_dict()
        masters = [pair.adopted() for pair in self._pairs]
        return {**state, STATE_KEY: {"version": STATE_VERSION, "masters": masters}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Leaves the model alone: load that too, before or after. A plain optimizer's state is taken as well."""
        inner_state = dict(state_dict)
        saved = inner_state.pop(STATE_KEY, None)
        masters = [pair.parameter for pair in self._pairs] if saved is None else self._saved_masters(saved)
        with self._pairs.hidden():
            self._inner.load_state_dict(inner_state)
        with torch.no_grad():
            for pair, master in zip(self._pairs, masters, strict=True):
                pair.master.copy_(master)

    def _saved_masters(self, saved: dict[str, Any]) -> list[Tensor]:
        if saved["version"] > STATE_VERSION:
            raise ValueError(
                f"this MasterWeights state has format version {saved['version']}, but this release reads up to "
                f"{STATE_VERSION}; upgrade bucketline"
            )
        masters: list[Tensor] = saved["masters"]
        advice = "load it into an optimizer over the same parameters, in the same types"
        if len(masters) != len(self._pairs):
            raise ValueError(
                f"the state has {len(masters)} masters, but the optimizer has {len(self._pairs)}; {advice}"
            )
        for index, (master, pair) in enumerate(zip(masters, self._pairs, strict=True)):
            if master.shape != pair.master.shape:
                raise ValueError(
                    f"master {index} has the shape {list(master.shape)} in the state, but {list(pair.master.shape)} "
                    f"in the optimizer; {advice}"
                )
        return masters


def _as_f32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
