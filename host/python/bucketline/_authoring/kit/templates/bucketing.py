from dataclasses import dataclass
from itertools import groupby
from typing import Annotated

from bucketline_policy import Bucketing, Model, Plan


@dataclass
class ByCount(Bucketing):
    """Cuts the parameters, in arrival order, into buckets of a fixed number."""

    count: Annotated[int, "The most parameters in a bucket."] = 8

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ValueError("`count` must be 1 or more")

    def plan(self, model: Model, plan: Plan) -> None:
        # Only parameters of one kind (type, device and layout) may share a bucket.
        for _, alike in groupby(model.parameters, key=lambda parameter: parameter.kind):
            run = list(alike)
            for start in range(0, len(run), self.count):
                plan.add_bucket(run[start : start + self.count])
