"""A program's inputs and exchanges."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar, cast

from ._model import Parameter
from ._program import Program
from ._values import Gathered, Packed, Value, append

_Summable = TypeVar("_Summable", bound=Value | Packed)


class Step:
    """One parameter's part in a training step, as a program sees it."""

    def __init__(self, dimensions: Sequence[int]) -> None:
        self._program = Program()
        rows = dimensions[0] if len(dimensions) > 1 else 1
        self.gradient = append(self._program, "gradient", numbers=[rows], shape=(rows, math.prod(dimensions) // rows))
        """This rank's gradient, without its loss scale. The parameter's first dimension gives the rows, and the others
        the columns. A vector is one row."""

    def between_ranks(self) -> None:
        """Has every rank run the program on its own gradient.

        Otherwise the ranks of each of several hosts first take their mean, and the program runs between the hosts.
        """
        append(self._program, "between-ranks", shape=(1, 1))

    def constant(self, number: float) -> Value:
        """A 1 by 1 matrix. The operators also take plain numbers."""
        return append(self._program, "constant", numbers=[number], shape=(1, 1))

    def ranks(self) -> Value:
        """The number of ranks, or hosts, that the program runs between in this step, as a 1 by 1 matrix."""
        return append(self._program, "ranks", shape=(1, 1))

    def noise(self, shape: tuple[int, int]) -> Value:
        """Values with mean 0 and variance 1, which are new in each step and the same on all ranks."""
        return append(self._program, "noise", numbers=shape, shape=shape)

    def state(self, name: str, shape: tuple[int, int]) -> Value:
        """What this rank last stored under `name`, or zeros."""
        return append(self._program, "state", numbers=shape, label=name, shape=shape)

    def residual(self) -> Value:
        """The state, shaped like the gradient, that holds gradient which has not been delivered. Ask for it once."""
        shape = self.gradient.shape
        return append(self._program, "residual", numbers=shape[:1], label="residual", shape=shape)

    def shared_state(self, name: str, shape: tuple[int, int], start: Literal["zeros", "noise"] = "zeros") -> Value:
        """A state that is the same on all ranks, and so can store only a shared value."""
        if start not in ("zeros", "noise"):
            raise ValueError(f'a shared state starts as "zeros" or "noise", not {start!r}')
        return append(self._program, "shared-state", numbers=[*shape, start == "noise"], label=name, shape=shape)

    def report(self, name: str, value: Value) -> None:
        """Hands a 1 by 1 matrix to the policy, which reads its recent mean with `Parameter.reported`."""
        append(self._program, "report", [value], label=name)

    def sum(self, value: _Summable) -> _Summable:
        """The sum over the ranks. That of a matrix is exact. That of a packed value is by owner, and packed alike."""
        return self._exchange("all-sum", value)

    def mean(self, value: _Summable) -> _Summable:
        """The mean over the ranks, taken as the sum is."""
        return self._exchange("all-mean", value)

    def gather(self, packed: Packed) -> Gathered:
        """Every rank's packed value. Its bytes grow with the number of ranks."""
        if not isinstance(packed, Packed):
            raise TypeError('`gather` takes a packed value; `value.cast("float32")` packs one without loss')
        return Gathered(append(self._program, "gather", [packed._value]))

    def _exchange(self, name: str, value: _Summable) -> _Summable:
        if isinstance(value, Packed):
            return cast(_Summable, Packed(append(self._program, name, [value._value])))
        return cast(_Summable, append(self._program, name, [value]))


def record(parameter: Parameter, write: Callable[[Parameter, Step], Value | None]) -> Program | None:
    """The program that `write` makes for `parameter`. A sparse or an empty parameter gets none."""
    # The host sees a complex number as two values.
    dimensions = (*parameter.shape, 2) if parameter.element_type.startswith("complex") else parameter.shape
    if parameter.is_sparse or 0 in dimensions:
        return None
    step = Step(dimensions)
    if (result := write(parameter, step)) is None:
        return None
    append(step._program, "result", [result])
    return step._program
