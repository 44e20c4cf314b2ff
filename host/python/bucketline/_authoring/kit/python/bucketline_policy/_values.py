"""Symbolic values. Each method appends an operation to the program, and computes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NoReturn

from ._program import Operation, Program


def append(
    program: Program,
    name: str,
    inputs: Sequence[Value] = (),
    numbers: Sequence[float] = (),
    label: str = "",
    shape: tuple[int, int] | None = None,
) -> Value:
    """Appends an operation, whose shape is by default that of its first input."""
    for value in inputs:
        if not isinstance(value, Value):
            hint = "; unpack it first" if isinstance(value, Packed) else ""
            raise TypeError(f"`{name}` takes a Value, not a {type(value).__name__}{hint}")
        if value._program is not program:
            raise ValueError(f"`{name}` got a value of another parameter's program")
    places = tuple(value._place for value in inputs)
    rows, columns = inputs[0].shape if shape is None else shape
    # The bindings trap on an argument of the wrong type, and say nothing of it.
    program.operations.append(Operation(name, places, tuple(map(float, numbers)), str(label), (rows, columns)))
    return Value(program, len(program.operations) - 1)


class Value:
    """A matrix of f32 that exists only when the host runs the program.

    `+`, `-`, `*` and `/` work element by element, with another value or a number, and repeat a dimension of 1.
    A *block* is a run of so many values, counted row by row. The last block may be shorter.
    """

    def __init__(self, program: Program, place: int) -> None:
        self._program = program
        self._place = place

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return self._program.operations[self._place].shape

    @property
    def size(self) -> int:
        """The number of its elements."""
        return self.shape[0] * self.shape[1]

    @property
    def T(self) -> Value:
        """Its rows as columns."""
        return self._apply("transpose", shape=(self.shape[1], self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError("a program cannot branch on a value, which is known only in a step")

    def __neg__(self) -> Value:
        return self._apply("negate")

    def __abs__(self) -> Value:
        return self.abs()

    def __add__(self, other: Value | float) -> Value:
        return self._element_wise("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self._element_wise("add", other, self)

    def __sub__(self, other: Value | float) -> Value:
        return self._element_wise("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return self._element_wise("subtract", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self._element_wise("multiply", self, other)

    def __rmul__(self, other: float) -> Value:
        return self._element_wise("multiply", other, self)

    def __truediv__(self, other: Value | float) -> Value:
        return self._element_wise("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self._element_wise("divide", other, self)

    def __matmul__(self, other: Value) -> Value:
        """The matrix product. One of its three dimensions must be at most 256."""
        other = self._operand(other)
        return append(self._program, "matmul", [self, other], shape=(self.shape[0], other.shape[1]))

    def maximum(self, other: Value | float) -> Value:
        """The greater of the two, element by element."""
        return self._element_wise("maximum", self, other)

    def minimum(self, other: Value | float) -> Value:
        """The lesser of the two, element by element."""
        return self._element_wise("minimum", self, other)

    def abs(self) -> Value:
        """Each element's magnitude."""
        return self._apply("abs")

    def sign(self) -> Value:
        """-1, 0 or 1 for each element."""
        return self._apply("sign")

    def sqrt(self) -> Value:
        """Each element's square root."""
        return self._apply("sqrt")

    def sum(self, block: int | None = None) -> Value:
        """The sum of its elements as a 1 by 1 matrix, or a row with the sum of each block."""
        return self._by_block("sum", block)

    def max(self, block: int | None = None) -> Value:
        """Its greatest element as a 1 by 1 matrix, or a row with the greatest of each block."""
        return self._by_block("max", block)

    def spread(self, block: int, like: Value) -> Value:
        """Turns one value for each block into a matrix shaped as `like`, by repeating each through its block."""
        return append(self._program, "spread", [self, like], [block], shape=like.shape)

    def reshape(self, rows: int, columns: int) -> Value:
        """The same values, row by row, in another shape."""
        return self._apply("reshape", rows, columns, shape=(rows, columns))

    def orthogonalize(self) -> Value:
        """Orthonormal columns with the span of its own, at most 256. One that adds nothing gets a new direction."""
        return self._apply("orthogonalize")

    def cast(self, element_type: Literal["bfloat16", "float16", "float32"]) -> Packed:
        """Packs it as that type."""
        return Packed(self._apply("cast", label=element_type))

    def quantize(self, bits: int, block: int, stochastic: bool = False) -> Packed:
        """Packs it with 1 to 8 `bits` a value, and a scale for each `block`, which is a multiple of 64."""
        return Packed(self._apply("quantize", bits, block, stochastic))

    def top_k(self, k: int, block: int) -> Packed:
        """Packs the `k` values of greatest magnitude in each `block`, which is at most 65,536."""
        return Packed(self._apply("top-k", k, block))

    def store(self, new: Value) -> None:
        """Gives this state, which must come straight from the `Step`, its value for the next step."""
        append(self._program, "store", [self, new])

    def _apply(self, name: str, *numbers: float, label: str = "", shape: tuple[int, int] | None = None) -> Value:
        return append(self._program, name, [self], numbers, label, shape)

    def _by_block(self, name: str, block: int | None) -> Value:
        if block is None:
            return self._apply(name, shape=(1, 1))
        # The host refuses a block of 0, and names the operation.
        return self._apply(name, block, shape=(1, -(-self.size // max(block, 1))))

    def _operand(self, operand: Value | float) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float):
            return append(self._program, "constant", numbers=[operand], shape=(1, 1))
        hint = "; unpack it first" if isinstance(operand, Packed) else ""
        raise TypeError(f"arithmetic takes a Value or a number, not a {type(operand).__name__}{hint}")

    def _element_wise(self, name: str, first: Value | float, second: Value | float) -> Value:
        first, second = self._operand(first), self._operand(second)
        shape = max(first.shape[0], second.shape[0]), max(first.shape[1], second.shape[1])
        return append(self._program, name, [first, second], shape=shape)


class Packed:
    """A matrix that was cast, quantised or cut to its largest values."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def unpack(self) -> Value:
        """The matrix that it stands for."""
        return self._value._apply("unpack")


class Gathered:
    """The packed values of all ranks."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def fold(self, how: Literal["sum", "mean", "max", "min"]) -> Value:
        """One matrix from those of the ranks that count, element by element."""
        return self._value._apply("fold", label=how)

    def part(self, rank: int) -> Value:
        """The matrix of `rank`, or zeros if that rank does not count in this step."""
        return self._value._apply("part", rank)
