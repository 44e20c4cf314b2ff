"""The models of this process that bucketline has a part in, and a notice for a job that was meant to have one."""

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from . import environment
from .address import dashboard_address

if TYPE_CHECKING:
    from torch import nn

# The file by which the ranks tell `bucketline run` that it need not give the notice itself.
MARKER = "_BUCKETLINE_RUN_MARKER"


class Reporter(Protocol):
    """A wrapper, or what `attach` returns."""

    def scalars(self) -> dict[str, float]: ...


_reporters: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Reporter]]" = weakref.WeakKeyDictionary()
_is_settled = False


def add(module: "nn.Module", reporter: Reporter) -> None:
    _reporters[getattr(module, "_orig_mod", module)] = weakref.ref(reporter)
    _settle()


def find(model: "nn.Module") -> Reporter | None:
    """That of `model`, or else of the first module inside it that has one."""
    known = (_reporters[module]() for module in model.modules() if module in _reporters)
    return next((reporter for reporter in known if reporter is not None), None)


def notice() -> str:
    lacking = [" Nothing serves the dashboard."] if dashboard_address(None) else []
    lacking += [" Nothing is recorded."] if environment.read(environment.RECORD) else []
    return (
        f"no model has been wrapped or attached to.{''.join(lacking)} bucketline takes the place of "
        "DistributedDataParallel, and attaches to fully_shard and replicate. Trainers use none of these in a job of "
        "one process."
    )


def expect_one_if_asked_for() -> None:
    if dashboard_address(None) or environment.read(environment.RECORD):
        expect_one()


@functools.cache
def expect_one() -> None:
    """Gives the notice if an optimizer steps first. A process that only starts others has no optimizer."""
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def check(*_: object) -> None:
        if not _is_settled:
            _settle()
            if (str(dist.get_rank()) if dist.is_initialized() else os.environ.get("RANK", "0")) == "0":
                print(f"bucketline: training has begun, but {notice()}", file=sys.stderr, flush=True)

    register_optimizer_step_post_hook(check)


def _settle() -> None:
    global _is_settled
    _is_settled = True
    if marker := os.environ.get(MARKER):
        # A rank may outlive its launcher's folder.
        with contextlib.suppress(OSError):
            Path(marker).touch()
