"""What a bucketing policy implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from ._model import Model, Parameter


class Plan:
    """The plan being written."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def add_bucket(self, parameters: Iterable[Parameter]) -> None:
        """Appends a bucket of parameters of one kind. Buckets launch in the order in which they were added."""
        self._builder.add_bucket([parameter.position for parameter in parameters])

    def call_again_after(self, steps: int) -> None:
        """Asks for one more call, with `model.timed_steps`, once this plan has run for so many steps.

        Training goes on during that call. If it writes the same plan, nothing changes.
        """
        if not isinstance(steps, int) or not 0 <= steps < 2**32:
            raise ValueError(f"call_again_after takes a whole number of steps from 0 to 2**32 - 1, not {steps!r}")
        self._builder.call_again_after(steps)


class Bucketing(ABC):
    """Decides which parameters share a bucket, and the order of the buckets."""

    @abstractmethod
    def plan(self, model: Model, plan: Plan) -> None:
        """Puts each of the model's parameters in one bucket. An exception is shown to the user."""
