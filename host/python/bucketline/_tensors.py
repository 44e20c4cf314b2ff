"""Brings tensors into the plain form that the native collectives take, and back."""

import functools

import torch
from torch import Tensor

from . import _cuda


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
    """Gives `tensor` the contents of `result`."""
    result = result.to(tensor.device)
    # It would also become an inference tensor, or stop being one, if `result` differed in that.
    if result.is_inference() != tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()):
            result = result.clone()
    tensor.data = result
    # `dist.all_reduce` passes a complex tensor on as a real view, and a sparse view does not change its base.
    if (base := tensor._base) is not None and base.is_complex() and not tensor.is_complex():
        replace_sparse(
            base, coalesced_tensor(result._indices(), torch.view_as_complex(result._values()), [*base.shape])
        )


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
    if on_cpu and _cuda.device_of(tensor):
        return False
    # A subclass that wraps another tensor, such as a functional collective's result, has no address.
    has_memory = tensor.data_ptr() != 0 or tensor.numel() == 0
    return has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _plain_copy(tensor: Tensor, on_cpu: bool) -> Tensor:
    device = "cpu" if on_cpu else None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format, device=device).copy_(tensor.detach())


def _movable(tensor: Tensor) -> Tensor:
    """The native side does not know the one-byte float types, but can move them as bytes."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def to_read(tensor: Tensor, on_cpu: bool = False) -> Tensor:
    """A plain tensor with the values of one that is only read."""
    return tensor if _is_plain(tensor, on_cpu) else _plain_copy(tensor, on_cpu)


def to_send(tensor: Tensor, on_cpu: bool = False) -> Tensor:
    """The same, for a collective that does no arithmetic."""
    return _movable(to_read(tensor, on_cpu))


class Staging:
    """Stands plain tensors in for those that a collective writes, and copies them back when it is done."""

    def __init__(self, on_cpu: bool = False) -> None:
        self.on_cpu = on_cpu
        self._copies: list[tuple[Tensor, Tensor]] = []

    def to_update(self, tensor: Tensor, start: Tensor | None = None) -> Tensor:
        """The stand-in has the values of `start`, if that is given."""
        start = tensor if start is None else start
        if _is_plain(tensor, self.on_cpu) and start is tensor:
            return tensor
        copy = _plain_copy(start, self.on_cpu)
        self._copies.append((tensor, copy))
        return copy

    def to_receive(self, tensor: Tensor) -> Tensor:
        return _movable(self.to_update(tensor))

    def is_empty(self) -> bool:
        return not self._copies

    def copy_back(self) -> None:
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
        self._copies.clear()
