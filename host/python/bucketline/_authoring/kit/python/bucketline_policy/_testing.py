"""Records a policy's program without a host, for unit tests."""

import math
import re
from collections.abc import Sequence
from types import SimpleNamespace

from ._model import Parameter
from ._program import Program
from ._reduction import Reduction
from ._step import record


def record_program(
    policy: Reduction, shape: Sequence[int], name: str = "weight", element_type: str = "float32"
) -> Program | None:
    """The program that `policy` gives a dense parameter on the CPU, or None if that would travel exactly."""
    if not (bits := re.search(r"\d+", element_type)):
        raise ValueError(f"{element_type!r} is no type of a gradient; give PyTorch's name, such as float32")
    facts = SimpleNamespace(
        name=lambda _: name,
        shape=lambda _: shape,
        bytes=lambda _: math.prod(shape) * int(bits[0]) // 8,
        element_type=lambda _: element_type,
        device=lambda _: "cpu",
        is_sparse=lambda _: False,
        kind=lambda _: 0,
        arrival_us=lambda _: None,
        usage=lambda _: None,
        bucket=lambda _: None,
        reported=lambda *_: None,
    )
    return record(Parameter(facts, 0), policy.program)
