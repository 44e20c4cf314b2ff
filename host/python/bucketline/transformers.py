"""A callback for the Transformers `Trainer`. For the wrapper, see `bucketline.accelerate`."""

import functools
from typing import Any

from ._support.missing import needs

with needs(__name__, "transformers", "transformers"):
    from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ._trainers.metrics import scalars_of

__all__ = ["MetricsCallback"]


class MetricsCallback(TrainerCallback):  # type: ignore[misc]
    """Adds the wrapper's `scalars()` to each of the Trainer's logs of the loss, and so to all that it reports to."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], model: Any, **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            logs.update(scalars_of(model))


_stock_add_callback = CallbackHandler.add_callback


@functools.wraps(_stock_add_callback)
def _add_callback(handler: Any, callback: Any) -> None:
    """The Trainer calls its loggers before the user's callbacks, which would be too late for this one."""
    _stock_add_callback(handler, callback)
    handler.callbacks.sort(key=lambda each: not isinstance(each, MetricsCallback))


CallbackHandler.add_callback = _add_callback
