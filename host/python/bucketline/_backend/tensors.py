"""Brings tensors into the plain form that the native collectives take, and back."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._support import cuda
from .complex import complex_argument
from .pending import PendingWork
from .regions import has_memory

_NONE_PENDING = PendingWork()


def coalesced_tensor(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    if values.size(0) == 0:
        # Adding to a tensor without rows resizes its parts, which native memory does not allow.
        indices, values = indices.clone(), values.clone()
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False, device=values.device
    )


def empty_on(device: torch.device, dtype: str, shape: list[int], strides: list[int]) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)


def replace_sparse(tensor: Tensor, result: Tensor) -> None:
    """Gives `tensor` the contents of `result`, which for a complex one may be their real view."""
    if tensor.is_complex() and not result.is_complex():
        result = coalesced_tensor(result._indices(), torch.view_as_complex(result._values()), [*tensor.shape])
    result = result.to(tensor.device)
    # It would also become an inference tensor, or stop being one, if `result` differed in that.
    if result.is_inference() != tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()):
            result = result.clone()
    tensor.data = result


def describe(tensor: Tensor) -> str:
    """Such as "float32[10, 3]"."""
    return _describe(tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1024)
def _describe(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{dtype}{list(shape)}".removeprefix("torch.")


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_plain(tensor: Tensor, on_cpu: bool) -> bool:
    if tensor.layout != torch.strided:
        raise RuntimeError(
            f"this collective needs a dense tensor, not {tensor.layout}; only all_reduce takes sparse COO"
        )
    if on_cpu and cuda.device_of(tensor):
        return False
    return has_memory(tensor) and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _plain_copy(tensor: Tensor, on_cpu: bool) -> Tensor:
    device = "cpu" if on_cpu else None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format, device=device).copy_(tensor.detach())


def _movable(tensor: Tensor) -> Tensor:
    """The native side does not know the one-byte float types, but can move them as bytes."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def to_send(tensor: Tensor, on_cpu: bool = False) -> Tensor:
    """A plain tensor with the values of one that is only read, for a collective that does no arithmetic."""
    return Staging(on_cpu).to_send(tensor)


def to_bytes(tensors: Sequence[Tensor]) -> bytes:
    """The values of dense tensors on any device, one after the other."""
    data = bytearray(sum(tensor.nbytes for tensor in tensors))
    for tensor, place in _places_in(data, tensors):
        place.copy_(_bytes_of(to_send(tensor, on_cpu=True)))
    return bytes(data)


def fill_from_bytes(tensors: Sequence[Tensor], data: bytes) -> None:
    """The reverse of `to_bytes`."""
    staging = Staging(on_cpu=True)
    for tensor, place in _places_in(bytearray(data), tensors):
        with torch.inference_mode(tensor.is_inference() or torch.is_inference_mode_enabled()):
            _bytes_of(staging.to_receive(tensor)).copy_(place)
    staging.copy_back()


def _bytes_of(plain: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which a view as bytes refuses.
    return plain.data.as_strided([plain.numel()], [1]).view(torch.uint8)


def _places_in(data: bytearray, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for tensor in tensors:
        if tensor.nbytes:
            yield tensor, torch.frombuffer(data, dtype=torch.uint8, count=tensor.nbytes, offset=start)
            start += tensor.nbytes


class Staging:
    """Stands plain tensors in for those that a collective uses, and copies the results back when it is done.

    `pending` has the group's earlier work, whose results the collective must see.
    """

    # Few calls have any, and a small one should not pay for making a list.
    _sparse: Sequence[list[Tensor]] = ()

    def __init__(self, on_cpu: bool = False, pending: PendingWork = _NONE_PENDING) -> None:
        self.on_cpu = on_cpu
        self._pending = pending
        self._copies: list[tuple[Tensor, Tensor]] = []
        self.written_in_place: list[Tensor] = []

    def to_read(self, tensor: Tensor) -> Tensor:
        """A plain tensor with the values of one that is only read."""
        if not _is_plain(tensor, self.on_cpu):
            return _plain_copy(self.current(tensor), self.on_cpu)
        if self._pending.to_copy_back:
            self._pending.before_use_in_place(tensor)
        return tensor

    def to_send(self, tensor: Tensor) -> Tensor:
        return _movable(self.to_read(tensor))

    def to_update(self, tensor: Tensor, start: Tensor | None = None) -> Tensor:
        """The stand-in has the values of `start`, if that is given."""
        start = tensor if start is None else start
        if _is_plain(tensor, self.on_cpu) and start is tensor:
            if self._pending.to_copy_back:
                self._pending.before_use_in_place(tensor)
            self.written_in_place.append(tensor)
            return tensor
        self.current(tensor)
        copy = _plain_copy(start, self.on_cpu)
        self._copies.append((tensor, copy))
        return copy

    def to_receive(self, tensor: Tensor) -> Tensor:
        return _movable(self.to_update(tensor))

    def to_replace(self, tensor: Tensor) -> Tensor:
        """What to read for a sparse tensor, whose result will come back as a new one."""
        whole = complex_argument(tensor)
        base = tensor._base if whole is None else whole
        # A sparse view does not change its base, so a complex one gets the result too.
        bases = [base] if base is not None and base.is_complex() and not tensor.is_complex() else []
        self._sparse = [*self._sparse, [tensor, *bases]]
        self.current(tensor)
        # The view was made before the results of earlier work were in.
        return tensor if whole is None else torch.view_as_real(self.current(whole))

    def current(self, tensor: Tensor) -> Tensor:
        """`tensor`, once it has the results of the earlier work."""
        self._pending.before_copying(tensor)
        return tensor

    def written_later(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies] + [tensor for targets in self._sparse for tensor in targets]

    def is_empty(self) -> bool:
        return not self._copies and not self._sparse

    def copy_back(self, results: Sequence[object] = ()) -> None:
        """`results` are those of the native calls, among them the new sparse tensors in order."""
        for tensor, copy in self._copies:
            # Through `.data`, as a collective is no change that autograd should see.
            target = tensor.data
            # An expanded tensor holds each value once, and `copy_` refuses to write it several times.
            once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
            with torch.inference_mode(tensor.is_inference()):
                target[once].copy_(copy[once])
            if copy.is_cuda:
                # It may have been made on another stream, which would reuse its memory at once.
                copy.record_stream(torch.cuda.current_stream(copy.device))
        for targets, result in zip(self._sparse, [each for each in results if isinstance(each, Tensor)], strict=True):
            for tensor in targets:
                replace_sparse(tensor, result)
        self._copies, self._sparse = [], ()
