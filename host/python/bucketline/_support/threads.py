"""Tells whether a thread may still make a collective call while others wait. If one may, there is no deadlock yet."""

import sys
import threading
from collections.abc import Sequence
from types import FrameType

# Threads that these modules start make no collective calls.
_PASSIVE_MODULES = (
    "bucketline._backend.carrier",
    "logging.handlers",
    "mlflow",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "rich.live",
    "rich.progress",
    "sentry_sdk",
    "tensorboard",
    "tensorboardX",
    "torch._inductor.compile_worker",
    "torch.utils.data._utils.pin_memory",
    "tqdm._monitor",
    "wandb.sdk",
)


def find_active(waiting: Sequence[int]) -> str | None:
    """The name of such a thread, given the idents of those that wait."""
    started = {each.ident: each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}
    # Autograd runs a device's part of backward on a thread of its own, while the caller waits for that.
    waiting_for_callers = len(set(waiting) - started.keys())
    for ident, frame in sys._current_frames().items():
        if ident in waiting:
            continue
        if waiting_for_callers and _function(frame) == ("torch.autograd.graph", "_engine_run_backward"):
            waiting_for_callers -= 1
        elif ident == threading.main_thread().ident or not _is_passive(frame):
            return started[ident].name if ident in started else str(ident)
    return None


def _function(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _is_passive(innermost: FrameType) -> bool:
    if _function(innermost) == ("concurrent.futures.thread", "_worker"):
        # It has no task, and only another thread can give it one.
        return True
    frame: FrameType | None = innermost
    outermost = ""
    while frame is not None:
        if (module := _function(frame)[0]) != "threading":
            outermost = module
        frame = frame.f_back
    return any(f"{outermost}.".startswith(f"{name}.") for name in _PASSIVE_MODULES)
