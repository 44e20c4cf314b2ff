from dataclasses import dataclass
from typing import Annotated

from bucketline_policy import Bucket, Model, Recipe, Reduction, Size

ONE_MIB = Size.mib(1)


@dataclass
class HalveLarge(Reduction):
    """Sends large float32 buckets as bfloat16, and the rest without loss."""

    from_mb: Annotated[Size, "The size in MiB from which a bucket counts as large."] = ONE_MIB

    def recipes(self, model: Model, buckets: list[Bucket]) -> list[Recipe]:
        return [Recipe(wire="bfloat16") if self.halves(bucket) else Recipe() for bucket in buckets]

    def halves(self, bucket: Bucket) -> bool:
        return bucket.element_type == "float32" and not bucket.is_sparse and bucket.bytes >= self.from_mb.bytes
