"""What a policy is told. Each fact is fetched from the host when it is asked for, and only during the call."""

from typing import Any


class Parameter:
    """One of the model's parameters."""

    def __init__(self, model: Any, position: int) -> None:
        self._model = model
        self.position = position
        """Its place in arrival order. It may differ in a later call without timed steps, while the name does not."""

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
        """When its gradient was complete, in microseconds from the start of backward, if a step has shown it.

        With timed steps it is the recent mean. On an accelerator it says when the work was queued.
        """
        arrival: int | None = self._model.arrival_us(self.position)
        return arrival

    @property
    def usage(self) -> float | None:
        """The share of the ranks' recent backward passes that gave it a gradient, if there are timed steps."""
        usage: float | None = self._model.usage(self.position)
        return usage

    @property
    def bucket(self) -> int | None:
        """The bucket that held it in the timed steps, if there are any, from 0 in launch order."""
        bucket: int | None = self._model.bucket(self.position)
        return bucket

    def reported(self, name: str) -> float | None:
        """The mean of what its program has reported under `name` since the last call with timed steps.

        It is None unless this call has timed steps.
        """
        mean: float | None = self._model.reported(self.position, str(name))
        return mean

    def __repr__(self) -> str:
        return f"<parameter {self.name}>"


class TimedStep:
    """The timings of one step over all ranks, in microseconds from when the last of them began backward."""

    def __init__(self, model: Any, step: int) -> None:
        self._model = model
        self._step = step
        self.backward_us: int = model.backward_us(step)
        """When the last rank had done backward's own work."""
        self.exposed_us: int = model.exposed_us(step)
        """How long the ranks then still waited for reduction."""

    def ready_us(self, bucket: int) -> int:
        """When every rank had the last gradient of that bucket, which is some parameter's `bucket`."""
        return int(self._model.ready_us(self._step, bucket))

    def transfer_us(self, bucket: int) -> int:
        """How long reducing it took once all ranks had come."""
        return int(self._model.transfer_us(self._step, bucket))

    def bytes_sent(self, bucket: int) -> int:
        """The most bytes that one rank sent for it."""
        return int(self._model.bytes_sent(self._step, bucket))


class Model:
    """The parameters, and the job that trains them."""

    def __init__(self, model: Any) -> None:
        self.ranks: int = model.ranks()
        self.hosts: int = model.hosts()
        self.parameters = [Parameter(model, position) for position in range(model.parameter_count())]
        """In the order in which their gradients arrive."""
        self.timed_steps = [TimedStep(model, step) for step in range(model.timed_steps())]
        """The latest steps since the last call, oldest first, in a call that `call_again_after` asked for."""
