"""Takes a model's tensors apart into dense ones that can be sent, and puts the received ones back."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._backend.regions import has_memory
from .._backend.tensors import describe, replace_sparse, type_name
from .._support import cuda

# A dense tensor, and the device by which it travels.
Part = tuple[Tensor, cuda.Device | None]
# For each sparse tensor, whether it is coalesced, and the shapes of its indices and values.
SparseSizes = Sequence[tuple[bool, Sequence[Sequence[int]]]]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its values in other tensors, as a quantised one does."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter:
        return False
    if hasattr(kind, "__tensor_flatten__"):
        return True
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.layout == torch.strided and not has_memory(tensor)


def _inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    if hasattr(wrapper, "trigger_wait"):
        # The result of a functional collective may still be on its way.
        wrapper.trigger_wait()
    if hasattr(wrapper, "__tensor_flatten__"):
        names = wrapper.__tensor_flatten__()[0]
    else:
        names = [*vars(wrapper), *(name for kind in type(wrapper).__mro__ for name in vars(kind).get("__slots__", ()))]
    leaves = (each for name in names for each in _leaves(name, getattr(wrapper, name, None)).items())
    return {name: value for name, value in leaves if isinstance(value, Tensor)}


def _leaves(name: str, attribute: object) -> dict[str, Any]:
    """The attribute itself, or what it holds if it is a list, a tuple or a dict."""
    if pytree.tree_is_leaf(attribute):
        return {name: attribute}
    return {f"{name}[{number}]": leaf for number, leaf in enumerate(pytree.tree_leaves(attribute))}


def _numbers(wrapper: Tensor) -> dict[str, float]:
    """Integers in a container are sizes or positions, which may be a rank's own."""
    return {
        key: leaf
        for name, attribute in vars(wrapper).items()
        for key, leaf in _leaves(name, attribute).items()
        if type(leaf) is float or type(attribute) is int
    }


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values().detach()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values().detach()]


def _describe_sparse(tensor: Tensor) -> str:
    """All but the number of entries, in which ranks may differ."""
    layout, indices = str(tensor.layout).removeprefix("torch."), type_name(_sparse_parts(tensor)[0])
    return f"{layout} {describe(tensor)} with {indices} indices and {tensor.dense_dim()} dense dimensions"


def _set_sparse(tensor: Tensor, parts: Sequence[Tensor], is_coalesced: bool) -> None:
    options: dict[str, Any] = {"size": tensor.shape, "device": tensor.device, "check_invariants": False}
    if tensor.is_sparse:
        replace_sparse(tensor, torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=is_coalesced, **options))
        return
    new = torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], layout=tensor.layout, **options)
    # These layouts ignore an assignment to `.data`. A broadcast is no change that autograd should see.
    versioned = () if tensor.is_inference() else (tensor,)
    with (
        torch.inference_mode(tensor.is_inference()),
        torch.no_grad(),
        torch.autograd.grad_mode._unsafe_preserve_version_counter(versioned),
    ):
        tensor.resize_as_sparse_(new).copy_(new)


def _set_numbers(wrapper: Tensor, numbers: Mapping[str, float], values: Tensor) -> None:
    pairs = zip(numbers.items(), values.tolist(), strict=True)
    changed = {key: type(own)(value) for (key, own), value in pairs if float(own) != value}
    for name, attribute in [*vars(wrapper).items()] if changed else ():
        if not changed.keys().isdisjoint(leaves := _leaves(name, attribute)):
            new = [changed.get(key, leaf) for key, leaf in leaves.items()]
            setattr(wrapper, name, pytree.tree_unflatten(new, pytree.tree_structure(attribute)))


class Contents:
    """The parts of some named tensors. Ranks with the same `layout` can send them to each other."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.layout: dict[str, str] = {}
        self._dense: list[tuple[str, Tensor]] = []
        self._sparse: list[tuple[str, Tensor]] = []
        # A wrapper may keep its scale or its zero point as a Python number.
        self._numbers: list[tuple[str, Tensor, dict[str, float]]] = []
        self._after_receiving: list[Callable[[], None]] = []
        for name, tensor in tensors.items():
            self.layout[name] = self._add(name, tensor)

    def _add(self, name: str, tensor: Tensor) -> str:
        """Returns its description."""
        if is_wrapper(tensor):
            return self._add_wrapper(name, tensor)
        if tensor.layout == torch.strided:
            self._dense.append((name, tensor))
            return describe(tensor)
        if tensor.is_mkldnn:
            raise RuntimeError(f"bucketline cannot broadcast {name}, which has the layout of MKL-DNN")
        self._sparse.append((name, tensor))
        return _describe_sparse(tensor)

    def _add_wrapper(self, name: str, wrapper: Tensor) -> str:
        kind = type(wrapper).__name__
        inner = [f"{key}: {self._add(name, tensor)}" for key, tensor in _inner_tensors(wrapper).items()]
        if not inner:
            raise RuntimeError(
                f"bucketline cannot broadcast {name}, a {kind} with no memory of its own and no tensor among its "
                f"attributes; give {kind} a __tensor_flatten__ method"
            )
        if numbers := _numbers(wrapper):
            self._numbers.append((name, wrapper, numbers))
        return f"{kind} {describe(wrapper)} of ({', '.join([*inner, *numbers])})"

    def sparse_sizes(self) -> SparseSizes:
        return [
            (tensor.is_sparse and tensor.is_coalesced(), [[*part.shape] for part in _sparse_parts(tensor)])
            for _, tensor in self._sparse
        ]

    def to_send(self) -> list[Part]:
        parts = [(tensor, cuda.device_of(tensor)) for _, tensor in self._dense]
        parts += [(part, cuda.device_of(tensor)) for _, tensor in self._sparse for part in _sparse_parts(tensor)]
        for _, _, numbers in self._numbers:
            parts.append((torch.tensor([*map(float, numbers.values())], dtype=torch.float64, device="cpu"), None))
        return parts

    def to_receive(self, sizes: SparseSizes, kept: Collection[str]) -> list[Part]:
        """Where the sender's parts go. The tensors named in `kept` stay as they are. Call `finish` afterwards."""
        parts = [
            (torch.empty_like(tensor) if name in kept else tensor, cuda.device_of(tensor))
            for name, tensor in self._dense
        ]
        for (name, tensor), (is_coalesced, shapes) in zip(self._sparse, sizes, strict=True):
            new = [part.new_empty(shape) for part, shape in zip(_sparse_parts(tensor), shapes, strict=True)]
            parts += [(part, cuda.device_of(tensor)) for part in new]
            if name not in kept:
                self._after_receiving.append(functools.partial(_set_sparse, tensor, new, is_coalesced))
        for name, wrapper, numbers in self._numbers:
            values = torch.empty(len(numbers), dtype=torch.float64, device="cpu")
            parts.append((values, None))
            if name not in kept:
                self._after_receiving.append(functools.partial(_set_numbers, wrapper, numbers, values))
        return parts

    def finish(self) -> None:
        while self._after_receiving:
            self._after_receiving.pop()()
