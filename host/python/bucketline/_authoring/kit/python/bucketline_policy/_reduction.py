"""What a reduction policy implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from ._model import Model, Parameter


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
    """The float type that a dense bucket travels in, as PyTorch names it, such as `bfloat16`."""
    accumulate_f32: bool | None = None
    """Whether 16-bit values are summed in f32 and rounded once, and not after each rank. By default they are on the
    CPU, and are not on CUDA."""
    predivide: float = 1.0
    """A dense bucket is divided by this before it travels, and the result multiplied by it."""
    sparse: Literal["all-gather", "by-owner", "dense"] | None = None
    """How a sparse bucket travels. By default the host chooses in each step."""


class Reduction(ABC):
    """Decides how each bucket is reduced."""

    @abstractmethod
    def recipes(self, model: Model, buckets: list[Bucket]) -> list[Recipe]:
        """One recipe for each of `buckets`, in order. An exception is shown to the user."""
