"""The strategy of `bucketline.lightning`, for the package `pytorch_lightning`."""

from ._support.missing import needs

with needs(__name__, "pytorch_lightning", "pytorch-lightning"):
    from pytorch_lightning import strategies

from ._ddp.strategy import WrapsWithBucketline

__all__ = ["DDPStrategy"]


class DDPStrategy(WrapsWithBucketline, strategies.DDPStrategy):  # type: ignore[misc]
    """As `bucketline.lightning.DDPStrategy`."""
