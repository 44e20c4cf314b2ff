"""What a policy is told. Each fact is fetched from the host when it is asked for, and only during the call."""

from typing import Any


class Parameter:
    """One of the model's parameters."""

    def __init__(self, model: Any, position: int) -> None:
        self._model = model
        self.position = position
        """Its place in arrival order. It may differ in a later call, while the name does not."""

    @property
    def name(self) -> str:
        """Its name in the model, such as `layer4.conv2.weight`."""
        return str(self._model.name(self.position))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its dimensions; none for a scalar."""
        return tuple(self._model.shape(self.position))

    @property
    def bytes(self) -> int:
        """The size of its gradient when dense."""
        return int(self._model.bytes(self.position))

    @property
    def element_type(self) -> str:
        """The type of its gradient as PyTorch names it, such as `float32`."""
        return str(self._model.element_type(self.position))

    @property
    def device(self) -> str:
        """Where it lives as PyTorch names it, such as `cpu`."""
        return str(self._model.device(self.position))

    @property
    def is_sparse(self) -> bool:
        """Whether its gradient holds only the entries that a step touched."""
        return bool(self._model.is_sparse(self.position))

    @property
    def kind(self) -> int:
        """Parameters may share a bucket exactly when their kinds are equal."""
        return int(self._model.kind(self.position))

    @property
    def arrival_us(self) -> int | None:
        """When its gradient was complete, in microseconds from the start of backward, if a step has shown it."""
        arrival: int | None = self._model.arrival_us(self.position)
        return arrival

    def __repr__(self) -> str:
        return f"<parameter {self.name}>"


class Model:
    """The parameters, and the job that trains them."""

    def __init__(self, model: Any) -> None:
        self.ranks: int = model.ranks()
        self.hosts: int = model.hosts()
        self.parameters = [Parameter(model, position) for position in range(model.parameter_count())]
        """In the order in which their gradients arrive."""
