"""Write a bucketline policy in Python: one dataclass in `policy.py` that derives from `Bucketing` or `Reduction`.

The dataclass is its own config. Its fields are the keys, and `Annotated[int, "what it means"]` describes one in the
schema. The object lasts from call to call, so a field with `init=False` can hold state.
"""

from wit_world.imports import log  # type: ignore[import-not-found]

from ._bucketing import Bucketing, Plan
from ._model import Model, Parameter, TimedStep
from ._reduction import Bucket, Recipe, Reduction
from ._size import Size

__all__ = ["Bucket", "Bucketing", "Model", "Parameter", "Plan", "Recipe", "Reduction", "Size", "TimedStep", "log"]
