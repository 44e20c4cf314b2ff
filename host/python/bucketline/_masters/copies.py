"""The f32 copies of f16 and bf16 parameters, and how values and gradients move between the two."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types
from torch.utils.hooks import RemovableHandle

from .._support.precision import overwrite, values_of, widened
from .._support.widening import WIDENERS

STATE_KEY = "master_weights"
STATE_VERSION = 1

Rows = tuple[Tensor, ...]

_GRAD: Any = Tensor.grad


class Master(nn.Parameter):
    """Has its gradient as soon as that is read, for a script that keeps the masters in a list of its own."""

    expose: Callable[[], None] | None = None

    def __getstate__(self) -> None:
        """Its pair attaches itself again."""

    @property
    def grad(self) -> Any:
        if self.expose is not None:
            self.expose()
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


# PyTorch's optimizers choose their quick kernels by the exact type.
_foreach_supported_types.append(Master)


class Pair:
    """A parameter and its master.

    While the gradient is *wide*, both have one f32 tensor as their `grad`. So whatever unscales, clips or reads it
    through either sees the same values.
    """

    def __init__(self, parameter: Tensor, master: Tensor | None = None) -> None:
        self.parameter = parameter
        self.master = nn.Parameter(parameter.detach().float()) if master is None else master
        self._wide: Tensor | None = None
        self._narrow: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pair, (self.parameter, self.master)

    def is_stale(self) -> bool:
        return not torch.equal(self.master.detach().to(self.parameter.dtype), self.parameter)

    def adopted(self) -> Tensor:
        """The master as `adopt` would leave it. The parameter may hold other weights only for a moment."""
        master, parameter = self.master.detach(), self.parameter.detach()
        return master.where(master.to(parameter.dtype) == parameter, parameter) if self.is_stale() else master

    @torch.no_grad()
    def adopt(self, rows: Rows | None = None) -> None:
        """Where the master no longer rounds to the parameter, someone else has written that, and it counts.

        Only values can tell: a broadcast or a write through `.data` leaves no other trace.
        """
        master, parameter = (self.master, self.parameter) if rows is None else (self.master[rows], self.parameter[rows])
        rounded = master.to(parameter.dtype)
        if not torch.equal(rounded, parameter):
            self.master[... if rows is None else rows] = master.where(rounded == parameter, parameter)

    @torch.no_grad()
    def publish(self, rows: Rows | None = None) -> None:
        if rows is None:
            self.parameter.copy_(self.master)
        else:
            self.parameter[rows] = self.master[rows].to(self.parameter.dtype)

    def _latest_gradient(self) -> Tensor | None:
        """The user may have assigned to either `grad` since it was widened."""
        is_shared = self._wide is not None and self.parameter.grad is self._wide
        return _GRAD.__get__(self.master) if is_shared else self.parameter.grad

    def widen(self) -> None:
        latest = self._latest_gradient()
        if latest is None:
            self.narrow()
        elif latest is not self._wide:
            if latest is self.parameter.grad:
                self._narrow = latest
            # Assignment refuses a gradient of another type than the parameter's, so it changes type afterwards.
            self._wide = self.parameter.grad = self._in_own_type(latest).detach()
            self._wide.data = widened(latest)
            self.master.grad = self._wide

    def narrow(self) -> None:
        if self._wide is not None and self.parameter.grad is self._wide:
            latest, own = _GRAD.__get__(self.master), self._narrow
            if latest is not None and own is not None and own.layout == latest.layout:
                overwrite(own, latest)
                self.parameter.grad = own
            else:
                self.parameter.grad = None if latest is None else self._in_own_type(latest)
        self.master.grad = self._wide = self._narrow = None

    def would_underflow(self) -> bool:
        """Whether narrowing would turn some of the gradient into zeros, as it may once that is unscaled."""
        latest = None if self._wide is None else self._latest_gradient()
        if latest is None or self.parameter.dtype != torch.float16:
            return False
        return bool(self._in_own_type(values_of(latest)).count_nonzero() < values_of(latest).count_nonzero())

    def _in_own_type(self, gradient: Tensor) -> Tensor:
        return gradient.to((self.parameter if self._narrow is None else self._narrow).dtype)


class Pairs(list[Pair]):
    """All pairs of an optimizer."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        self._hooks: list[RemovableHandle] = []
        self._is_hidden = False
        self.add(pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self.copy(),)

    def add(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            self.append(pair)
            # The master of a tensor subclass must stay of that class.
            if isinstance(pair.master, Master) or type(pair.master) is nn.Parameter:
                pair.master.__class__ = Master
                vars(pair.master)["expose"] = functools.partial(self.expose, [pair])

    def widen(self) -> None:
        for pair in self:
            pair.widen()

    def narrow(self, *_: Tensor) -> None:
        WIDENERS.pop(id(self), None)
        while self._hooks:
            self._hooks.pop().remove()
        for pair in self:
            pair.narrow()

    def narrow_for_reduction(self, parameters: set[Tensor], has_backward: bool) -> None:
        """What would underflow is left to the backward. If that passes it by, the reducer refuses it."""
        takes_part = any(pair.parameter.requires_grad and pair.parameter in parameters for pair in self)
        if takes_part and not (has_backward and any(pair.would_underflow() for pair in self)):
            self.narrow()

    def expose(self, members: list[Pair]) -> None:
        """Widens for someone else, who may never step. Backward must find gradients of the parameters' own type."""
        if self._is_hidden:
            return
        for pair in members:
            pair.widen()
        if not self._hooks and any(pair._wide is not None for pair in members):
            WIDENERS[id(self)] = self
            self._hooks = [pair.parameter.register_hook(self.narrow) for pair in self if pair.parameter.requires_grad]

    @contextmanager
    def hidden(self, is_hidden: bool = True) -> Iterator[None]:
        """Within this, looking for the masters' gradients has no effect."""
        before, self._is_hidden = self._is_hidden, is_hidden
        try:
            yield
        finally:
            self._is_hidden = before


class GroupParameters(list[Tensor]):
    """A group's "params". Loss scalers and trainers give no notice before they look here for gradients."""

    def __init__(self, parameters: list[Tensor], members: list[Pair], pairs: Pairs) -> None:
        super().__init__(parameters)
        self._members = members
        self._pairs = pairs

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupParameters, (self.copy(), self._members, self._pairs)

    def __iter__(self) -> Iterator[Tensor]:
        self._pairs.expose(self._members)
        return super().__iter__()
