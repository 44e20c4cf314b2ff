"""What the trainers' callbacks log."""

import warnings
from typing import Any

from torch import nn

from .._support import models


def scalars_of(model: nn.Module) -> dict[str, float]:
    if (reporter := models.find(model)) is None:
        # Python shows this once.
        warnings.warn("bucketline has no part in training this model, so its callback has nothing to log", stacklevel=1)
        return {}
    return reporter.scalars()


class LogsToLightning:
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        # A summary takes milliseconds, so it is made only for the steps that Lightning logs.
        if trainer.is_global_zero and trainer._logger_connector.should_update_logs:
            module.log_dict(scalars_of(module), on_step=True, on_epoch=False, rank_zero_only=True)
