"""A few numbers for each tensor, by which ranks can tell whether their tensors differ by more than rounding."""

import functools
import math
from array import array
from collections.abc import Mapping

import torch
from torch import Tensor

_CHUNK = 1 << 17
_DIRECTIONS = 3
# A tensor's key, its tolerance, its norm, and its projections on fixed random directions.
_WIDTH = 3 + _DIRECTIONS


@functools.cache
def _directions(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_DIRECTIONS, _CHUNK, dtype=torch.float64, device="cpu", generator=generator).to(device)


def _real(values: Tensor) -> Tensor:
    return (values.real + math.pi * values.imag if values.is_complex() else values).double()


def _measure_dense(tensor: Tensor) -> Tensor:
    directions = _directions(tensor.device)
    sums = directions.new_zeros(1 + _DIRECTIONS)
    for number, chunk in enumerate(map(_real, tensor.reshape(-1).split(_CHUNK))):
        sums[0] += chunk @ chunk
        # The factor tells apart equal values in different chunks.
        sums[1:] += directions[:, : len(chunk)] @ chunk * (1.5 + math.sin(number))
    return sums


def _measure_sparse(tensor: Tensor) -> Tensor:
    """Gives what its dense form would."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).coalesce()
    values, width = _real(tensor.values().reshape(-1)), math.prod(tensor.shape[tensor.sparse_dim() :])
    rows = sum(index * math.prod(tensor.shape[at + 1 :]) for at, index in enumerate(tensor.indices()))
    places = (torch.arange(width, device=tensor.device)[:, None] + rows).t().reshape(-1)
    factors = 1.5 + (places // _CHUNK).double().sin()
    return torch.cat([(values @ values)[None], _directions(tensor.device)[:, places % _CHUNK] @ (values * factors)])


def _measure(tensor: Tensor) -> Tensor:
    return _measure_sparse(tensor) if tensor.is_sparse else _measure_dense(tensor)


@torch.no_grad()
def fingerprint(tensors: Mapping[int, Tensor | None]) -> bytes:
    """None counts as zeros. This waits for the tensors' devices."""
    # All are queued before the first is read.
    measures = {key: _measure(tensor) for key, tensor in tensors.items() if tensor is not None}
    numbers = array("f")
    for key, tensor in tensors.items():
        if tensor is None:
            numbers.extend([key] + [0] * (_WIDTH - 1))
        else:
            squares, *projections = measures[key].tolist()
            numbers.extend([key, max(1e-5, 4 * torch.finfo(tensor.dtype).eps), math.sqrt(squares), *projections])
    return numbers.tobytes()


def _rows(packed: bytes) -> dict[int, list[float]]:
    numbers = array("f", packed).tolist()
    return {int(numbers[at]): numbers[at + 1 : at + _WIDTH] for at in range(0, len(numbers), _WIDTH)}


def is_all_zero(packed: bytes) -> bool:
    return all(norm == 0 for _, norm, *_ in _rows(packed).values())


def first_difference(ours: bytes, theirs: bytes) -> int | None:
    """The first key that both have, and whose tensors differ."""
    others = _rows(theirs)
    return next((key for key, row in _rows(ours).items() if key in others and _differ(row, others[key])), None)


def _differ(ours: list[float], theirs: list[float]) -> bool:
    if not (math.isfinite(ours[1]) and math.isfinite(theirs[1])):
        return math.isfinite(ours[1]) != math.isfinite(theirs[1])
    bound = max(ours[0], theirs[0]) * max(ours[1], theirs[1])
    return any(abs(one - other) > bound for one, other in zip(ours[1:], theirs[1:], strict=True))
