"""The list of operations that a program's code leaves behind, for the host to check and run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Operation:
    """One operation as the host is told it. The manual lists the names, and what `numbers` and `label` mean."""

    name: str
    inputs: tuple[int, ...]
    """The places of earlier operations in the program."""
    numbers: tuple[float, ...]
    label: str
    shape: tuple[int, int]
    """The rows and columns of its value; for `store`, `report` and `result`, of the value that they take."""


@dataclass(frozen=True)
class Program:
    """What was recorded for one parameter. It prints as one line an operation. Only the host judges its validity."""

    operations: list[Operation] = field(default_factory=list)

    def __str__(self) -> str:
        return "".join(_line(place, operation) for place, operation in enumerate(self.operations))


def _line(place: int, operation: Operation) -> str:
    inputs = (f"%{earlier}" for earlier in operation.inputs)
    numbers = (str(number).removesuffix(".0") for number in operation.numbers)
    words = filter(None, [operation.name, *inputs, *numbers, operation.label])
    return f"%{place} = {' '.join(words)} [{operation.shape[0]} x {operation.shape[1]}]\n"
