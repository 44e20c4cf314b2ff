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


class Bucketing(ABC):
    """Decides which parameters share a bucket, and the order of the buckets."""

    @abstractmethod
    def plan(self, model: Model, plan: Plan) -> None:
        """Puts each of the model's parameters in one bucket. An exception is shown to the user."""
