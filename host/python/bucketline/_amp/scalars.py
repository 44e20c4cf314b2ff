"""Scalar tensors whose values the host knows. Reading one on a device would wait for all the work queued there."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_written = WeakIdKeyDictionary()


def write(scalar: Tensor, value: float) -> Tensor:
    """`value` must be exact in the tensor's type."""
    scalar.fill_(value)
    if not scalar.is_inference():
        _written[scalar] = scalar._version, value
    return scalar


def read(scalar: Tensor) -> float:
    """It waits for the device only if something else has written the tensor."""
    value: float
    version, value = _written.get(scalar, (None, 0))
    return (
        value if scalar.device.type != "cpu" and version is not None and version == scalar._version else scalar.item()
    )
