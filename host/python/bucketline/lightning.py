"""A strategy for `lightning.pytorch`. For the package `pytorch_lightning`, see `bucketline.pytorch_lightning`."""

from ._support.missing import needs

with needs(__name__, "lightning", "'bucketline[lightning]'"):
    from lightning.pytorch import strategies

from ._ddp.strategy import WrapsWithBucketline

__all__ = ["DDPStrategy"]


class DDPStrategy(WrapsWithBucketline, strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's `DDPStrategy`, which wraps the model in `bucketline.DistributedDataParallel`.

    It takes all of that strategy's arguments. Any others go to the wrapper: PyTorch's own, and `bucketing`,
    `reduction`, `dashboard` and `record`.
    """
