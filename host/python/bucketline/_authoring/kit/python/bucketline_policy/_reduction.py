"""What a reduction policy implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ._model import Model, Parameter
from ._step import Step
from ._values import Value


@dataclass(frozen=True)
class Bucket:
    """A bucket of the plan."""

    parameters: list[Parameter]
    """At least one, and all of one kind."""

    @property
    def bytes(self) -> int:
        """The size of its gradients when dense."""
        return sum(parameter.bytes for parameter in self.parameters)

    @property
    def element_type(self) -> str:
        """The type of its gradients as PyTorch names it, such as `float32`."""
        return self.parameters[0].element_type

    @property
    def is_sparse(self) -> bool:
        """Whether its gradients hold only the entries that a step touched."""
        return self.parameters[0].is_sparse


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one bucket is reduced. The default is the lossless mean."""

    total: Literal["mean", "sum"] = "mean"
    wire: str | None = None
    """The float type that the values travel in, as PyTorch names it, such as `bfloat16`."""
    accumulate_f32: bool | None = None
    """Whether 16-bit values are summed in f32 and rounded once, and not after each rank. By default they are on the
    CPU, and are not on CUDA."""
    predivide: float = 1.0
    """A dense bucket is divided by this before it travels, and the result multiplied by it."""
    sparse: Literal["all-gather", "by-owner", "dense"] | None = None
    """How a sparse bucket travels. By default the host chooses in each step."""
    sparse_bits: int | None = None
    """The bits, from 2 to 8, that a sparse bucket's values are quantised to."""
    program: Callable[[Parameter, Step], Value | None] | None = None
    """Writes the program of each dense parameter in the bucket, as `Reduction.program` does."""
    fallback: Literal["mean", "sum", "raise"] = "mean"
    """What becomes of a step in which a program fails: it is redone as a mean or a sum, or it raises."""


class Reduction:
    """Decides how each bucket is reduced. Define `program`, or `recipes`, or both."""

    def program(self, parameter: Parameter, step: Step) -> Value | None:
        """The result for a dense parameter, made from `step.gradient`, or None to have it travel exactly."""
        raise ValueError(f"{type(self).__name__} must define `program` or `recipes`")

    def recipes(self, model: Model, buckets: list[Bucket]) -> list[Recipe]:
        """One recipe for each of `buckets`, in order. An exception is shown to the user."""
        return [Recipe(program=self.program) for _ in buckets]

    def call_again_after(self) -> int | None:
        """Runs after `recipes`. A number asks for one more call of that, once the plan has run for so many steps.

        That call has `model.timed_steps` and `parameter.reported`.
        """
        return None
