"""Gradient clipping for any mix of sparse and dense gradients. PyTorch does the arithmetic, on dense stand-ins."""

import warnings
from collections.abc import Iterable
from types import GeneratorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._support.precision import HALVES, overwrite, values_of, widened


class _Gradients:
    def __init__(self, parameters: Tensor | Iterable[Tensor]) -> None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if isinstance(parameters, GeneratorType) and not listed:
            warnings.warn("`parameters` is an exhausted or empty generator, so nothing is clipped", stacklevel=4)
        self._originals = [parameter.grad for parameter in listed if parameter.grad is not None]
        self.summed = [widened(gradient) if gradient.is_sparse else gradient for gradient in self._originals]

    def stand_ins(self) -> list[Any]:
        """PyTorch reads nothing of a parameter but its `grad`."""
        return [SimpleNamespace(grad=values_of(gradient)) for gradient in self.summed]

    def write_back(self) -> None:
        for original, summed in zip(self._originals, self.summed, strict=True):
            if summed is not original:
                overwrite(original, summed)


def _of_equal_norm(gradient: Tensor, norm_type: float) -> Tensor:
    """A dense tensor, in at least f32, whose norm is that of `gradient`."""
    values = values_of(gradient)
    if values.numel() == 0:
        return widened(values.new_zeros(1))
    if norm_type < 0 and values.numel() < gradient.numel():
        # Only to these norms do the zeros that are not stored matter.
        values = torch.cat([values.flatten(), values.new_zeros(1)])
    if values.dtype in HALVES:
        values = torch.linalg.vector_norm(values, norm_type, dtype=torch.float32)
    return values


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for sparse gradients too, which it leaves coalesced.

    Returns the norm of all gradients before clipping, in at least f32.
    """
    gradients = _Gradients(parameters)
    measured = [_of_equal_norm(gradient, float(norm_type)) for gradient in gradients.summed]
    norm: Tensor = torch.nn.utils.get_total_norm(measured, norm_type, error_if_nonfinite, foreach)
    torch.nn.utils.clip_grads_with_norm_(gradients.stand_ins(), max_norm, norm, foreach)
    gradients.write_back()
    return norm


@torch.no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """`torch.nn.utils.clip_grad_value_`, for sparse gradients too, whose duplicate rows it sums first."""
    gradients = _Gradients(parameters)
    if gradients.summed:
        torch.nn.utils.clip_grad_value_(gradients.stand_ins(), clip_value, foreach)
        gradients.write_back()
