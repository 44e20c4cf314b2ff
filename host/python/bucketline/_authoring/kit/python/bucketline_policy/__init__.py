"""Write a bucketline policy in Python: one dataclass in `policy.py` that derives from `Bucketing` or `Reduction`.

The dataclass is its own config. Its fields are the keys, and `Annotated[int, "what it means"]` describes one in the
schema. The object lasts from call to call, so a field with `init=False` can hold state.
"""

from ._bucketing import Bucketing, Plan
from ._log import log
from ._model import Model, Parameter, TimedStep
from ._program import Operation, Program
from ._reduction import Bucket, Recipe, Reduction
from ._size import Size
from ._step import Step
from ._testing import record_program
from ._values import Gathered, Packed, Value

__all__ = [
    "Bucket",
    "Bucketing",
    "Gathered",
    "Model",
    "Operation",
    "Packed",
    "Parameter",
    "Plan",
    "Program",
    "Recipe",
    "Reduction",
    "Size",
    "Step",
    "TimedStep",
    "Value",
    "log",
    "record_program",
]
