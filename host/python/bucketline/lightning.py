"""Strategies and a callback for `lightning`. For `pytorch_lightning`, see `bucketline.pytorch_lightning`."""

from ._support.missing import needs

with needs(__name__, "lightning", "'bucketline[lightning]'"):
    from lightning import fabric
    from lightning.pytorch import Callback, strategies

from ._trainers.fabric import WrapsForFabric
from ._trainers.metrics import LogsToLightning
from ._trainers.strategy import WrapsWithBucketline

__all__ = ["DDPStrategy", "FabricStrategy", "MetricsCallback"]


class DDPStrategy(WrapsWithBucketline, strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's `DDPStrategy`, which wraps the model in `bucketline.DistributedDataParallel`.

    It takes all of that strategy's arguments. Any others go to the wrapper: PyTorch's own, and `bucketing`,
    `reduction`, `dashboard` and `record`.
    """


class FabricStrategy(WrapsForFabric, fabric.strategies.DDPStrategy):  # type: ignore[misc]
    """The same for Fabric."""


class MetricsCallback(LogsToLightning, Callback):  # type: ignore[misc]
    """Logs the wrapper's `scalars()` to the trainer's loggers, every `log_every_n_steps` steps."""
