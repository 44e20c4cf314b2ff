"""Starts a command's ranks on this host."""

import os
import warnings

from .._support.missing import needs
from .folder import Task

MAX_RANKS = 64

__all__ = ["MAX_RANKS", "Task", "cores_for_each", "import_torch", "launch"]


def cores_for_each(ranks: int) -> int:
    return max(len(os.sched_getaffinity(0)) // ranks, 1)


def import_torch() -> None:
    """It takes seconds, so a command calls this only once its arguments have been accepted."""
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    with needs("this command", "torch", "torch"):
        import torch  # noqa: F401


def launch(command: str, task: Task, ranks: int, threads: int) -> int:
    """Returns the exit status. OMP_NUM_THREADS, if it is set, goes over `threads`."""
    import_torch()
    from . import torchrun

    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    return torchrun.run(command, task, ranks)
