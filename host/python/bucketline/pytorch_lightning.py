"""The classes of `bucketline.lightning`, for the package `pytorch_lightning`."""

from ._support.missing import needs

with needs(__name__, "pytorch_lightning", "pytorch-lightning"):
    from pytorch_lightning import Callback, strategies

# It comes with that package.
import lightning_fabric

from ._trainers.fabric import WrapsForFabric
from ._trainers.metrics import LogsToLightning
from ._trainers.strategy import WrapsWithBucketline

__all__ = ["DDPStrategy", "FabricStrategy", "MetricsCallback"]


class DDPStrategy(WrapsWithBucketline, strategies.DDPStrategy):  # type: ignore[misc]
    """As `bucketline.lightning.DDPStrategy`."""


class FabricStrategy(WrapsForFabric, lightning_fabric.strategies.DDPStrategy):  # type: ignore[misc]
    """As `bucketline.lightning.FabricStrategy`."""


class MetricsCallback(LogsToLightning, Callback):  # type: ignore[misc]
    """As `bucketline.lightning.MetricsCallback`."""
