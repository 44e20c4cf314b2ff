"""Names bucketline's work in `torch.profiler`."""

import contextlib

import torch

_NOTHING = contextlib.nullcontext()


def event(action: str, subject: str) -> contextlib.AbstractContextManager[object]:
    """Asks first, since `record_function` costs microseconds even when no profiler runs."""
    if not torch._C._autograd._profiler_enabled():
        return _NOTHING
    return torch.profiler.record_function(f"bucketline::{action} {subject}")
