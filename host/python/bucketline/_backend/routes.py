"""Which native group carries a tensor: the CPU's, or that of its CUDA device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .._support import cuda
from .tensors import Staging

_BITWISE = frozenset({"band", "bor", "bxor"})
_NOT_IN_NCCL = frozenset({torch.int16, torch.uint16})


def needs_cpu(op: str, tensors: Sequence[Tensor]) -> bool:
    """Whether a device has no such reduction, so that its tensors must go through main memory."""
    return op in _BITWISE or any(
        not (tensor.is_floating_point() or tensor.is_complex()) if tensor.is_sparse else tensor.dtype in _NOT_IN_NCCL
        for tensor in tensors
    )


class Routes:
    def __init__(self, on_cpu: _native.Group) -> None:
        self._on_cpu = on_cpu
        self.on_devices: dict[cuda.Device, _native.DeviceGroup] = {}

    def of(self, tensor: Tensor, staging: Staging) -> _native.Group | _native.DeviceGroup:
        """The first tensor of a device sets its communicator up, which waits for all ranks."""
        device = cuda.device_of(tensor)
        if device is None or staging.on_cpu:
            return self._on_cpu
        if device not in self.on_devices:
            self.on_devices[device] = self._on_cpu.on_device(device)
        return self.on_devices[device]
