"""Finds the complex sparse tensor that `dist.all_reduce` was given.

It passes on a real view. A sparse view does not follow its base, nor its base the view, and in inference mode the
view does not even name its base. The caller's tensor is then known only to PyTorch's own frames.
"""

import inspect

from torch import Tensor
from torch.utils._pytree import tree_leaves


def complex_argument(view: Tensor) -> Tensor | None:
    """None unless a function of `torch.distributed` that is now running made the sparse tensor `view` of it."""
    if not view.is_floating_point() or view.dense_dim() == 0 or view.size(-1) != 2:
        return None
    others = [each for each in _tensors_of_callers() if each is not view]
    wholes = [each for each in others if each.is_sparse and each.is_complex() and each.shape == view.shape[:-1]]
    # One that stands alone need not share the view's memory: another thread may have just given it an earlier result.
    return next((each for each in wholes if len(others) == 1 or _memory_of(each) == _memory_of(view)), None)


def _tensors_of_callers() -> set[Tensor]:
    frame, found = inspect.currentframe(), set[Tensor]()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__package__") == "torch.distributed":
        found.update(each for each in tree_leaves(list(frame.f_locals.values())) if isinstance(each, Tensor))
        frame = frame.f_back
    return found


def _memory_of(sparse: Tensor) -> int:
    return int(sparse._values().untyped_storage()._cdata)
