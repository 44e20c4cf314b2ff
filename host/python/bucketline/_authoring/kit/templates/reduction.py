from dataclasses import dataclass
from typing import Annotated

from bucketline_policy import Bucket, Model, Recipe, Reduction


@dataclass
class HalveLarge(Reduction):
    """Sends large float32 buckets as bfloat16, and the rest without loss."""

    from_mb: Annotated[float, "The size in MiB from which a bucket counts as large."] = 1.0

    def recipes(self, model: Model, buckets: list[Bucket]) -> list[Recipe]:
        return [Recipe(wire="bfloat16") if self.halves(bucket) else Recipe() for bucket in buckets]

    def halves(self, bucket: Bucket) -> bool:
        return bucket.element_type == "float32" and not bucket.is_sparse and bucket.bytes >= self.from_mb * 2**20
