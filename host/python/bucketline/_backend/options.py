"""Reads a collective's options, in any of the forms that PyTorch's process groups take."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .tensors import Staging, type_name

_KEYWORDS = frozenset({"opts", "op", "root", "timeout"})
_Kind = dist.ReduceOp.RedOpType
# Looked up by number, since an enum's `name` takes longer than a small all-reduce.
OP_NAMES = {hash(kind): name.lower() for name, kind in _Kind.__members__.items()}


class Options:
    """From an options object, or from a loose `ReduceOp`, root and timeout, which their types tell apart."""

    op = "sum"
    factor: float | None = None
    root = 0
    background = True
    timeout_s: float | None = None

    def __init__(self, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if named and not _KEYWORDS.issuperset(named):
            raise TypeError(f"unexpected keyword arguments {sorted(named.keys() - _KEYWORDS)}")
        for value in (*given, *named.values()):
            if hasattr(value, "asyncOp"):
                self.background, self.root = value.asyncOp, getattr(value, "rootRank", 0)
                self._set_timeout(value.timeout)
                if (op := getattr(value, "reduceOp", None)) is not None:
                    self._set_op(op)
            elif isinstance(value, timedelta):
                self._set_timeout(value)
            elif isinstance(value, dist.ReduceOp):
                self._set_op(value)
            elif value is not None:
                self.root = value.__index__()

    def _set_timeout(self, timeout: timedelta) -> None:
        # PyTorch marks an unset timeout by a negative one.
        if (seconds := timeout.total_seconds()) > 0:
            self.timeout_s = seconds

    def _set_op(self, op: Any) -> None:
        self.op = OP_NAMES[hash(op)]
        if self.op == "premul_sum":
            # In some releases only the pickled state shows the factor.
            factor = None if isinstance(op, _Kind) else op.__getstate__()[1]
            if factor is None:
                raise RuntimeError("PREMUL_SUM needs a factor")
            self.op, self.factor = "sum", float(factor)

    def request(self, name: str, about: str) -> tuple[str, str, bool, float | None]:
        """The native side's first argument. The ranks must agree on `name` and `about`."""
        return name, about if self.factor is None else f"{about}, premultiplied", self.background, self.timeout_s

    def contribution(self, tensor: Tensor, staging: Staging) -> Tensor:
        """What this rank brings to a reduction: `tensor`, or a multiple of it for PREMUL_SUM."""
        if self.factor is None:
            return tensor
        if not tensor.is_floating_point() and not tensor.is_complex():
            raise RuntimeError(f"premul_sum is not defined for {type_name(tensor)}")
        return staging.current(tensor).detach() * self.factor
