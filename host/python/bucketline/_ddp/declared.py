"""A model's parameters, as the reducer is told of them."""

import operator
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from .._backend.tensors import describe
from .._support import cuda
from .contents import is_wrapper


@dataclass(frozen=True, eq=False)
class Declared:
    name: str
    tensor: nn.Parameter
    device: cuda.Device | None
    dtype: torch.dtype
    shape: torch.Size
    strides: Sequence[int]
    order: tuple[int, ...] | None
    sparse: bool
    trainable: bool
    delayed: bool
    is_compared: bool


def shared_parameters(module: nn.Module, ignored: Collection[str]) -> dict[str, nn.Parameter]:
    """The parameters that all ranks keep equal. A tied one counts once, under its first name that is not ignored."""
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        # PyTorch's own reducer knows a parameter of the root module as ".name", so users list those either way.
        if name not in ignored and f".{name}" not in ignored:
            first_names.setdefault(parameter, name)
    return {name: parameter for parameter, name in first_names.items()}


def declare(
    module: nn.Module, ignored: Collection[str], delayed: Collection[Tensor], rescaled: Container[Tensor]
) -> list[Declared]:
    """Frozen parameters are declared too, as they may be unfrozen later. Forward writes to those in `rescaled`."""
    tables = {layer.weight for layer in module.modules() if _has_sparse_gradient(layer)}
    declared = []
    for name, parameter in shared_parameters(module, ignored).items():
        is_trained_but_sparse = parameter.requires_grad and parameter.layout != torch.strided
        if parameter.device.type not in ("cpu", "cuda") or is_trained_but_sparse:
            raise RuntimeError(
                f"bucketline reduces dense parameters on the CPU and on CUDA, but {name} is {parameter.layout} "
                f"on {parameter.device}"
            )
        if parameter.requires_grad or _could_be_trained(parameter):
            # This keeps a dense parameter's strides and makes any other dense, as autograd does for its gradient.
            like = torch.empty_like(torch.empty_strided(parameter.shape, parameter.stride(), device="meta"))
            order = tuple(sorted(range(like.dim()), key=lambda dimension: -like.stride()[dimension]))
            declared.append(
                Declared(
                    name=name,
                    tensor=parameter,
                    device=cuda.device_of(parameter),
                    dtype=getattr(parameter, "grad_dtype", None) or parameter.dtype,
                    shape=parameter.shape,
                    strides=like.stride(),
                    order=None if like.is_contiguous() else order,
                    sparse=parameter in tables,
                    trainable=parameter.requires_grad,
                    delayed=any(parameter is other for other in delayed),
                    is_compared=parameter not in rescaled and not is_wrapper(parameter),
                )
            )
    return declared


def memory_orders(declared: Sequence[Declared]) -> list[tuple[str, str]]:
    """Buckets hold elements in the order of memory, so the ranks must agree on that as well."""
    return [
        (each.name, describe(each.tensor) + (f" with strides {list(each.strides)}" if each.order else ""))
        for each in declared
    ]


def _has_sparse_gradient(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse


def _is_plain(parameter: Tensor) -> bool:
    return not is_wrapper(parameter) and parameter.layout == torch.strided


def _could_be_trained(parameter: Tensor) -> bool:
    if not _is_plain(parameter):
        return False
    is_float = parameter.is_floating_point() or parameter.is_complex()
    return is_float and parameter.element_size() > 1 and not parameter.is_inference()


class ReplacementCheck:
    """Notices parameters that were added or replaced after wrapping, whose gradients nothing would reduce."""

    def __init__(self, module: nn.Module, ignored: Collection[str], declared: Sequence[Declared]) -> None:
        self._module = module
        self._ignored = ignored
        self._known = {each.tensor for each in declared}
        self._undeclared = {
            name: parameter
            for name, parameter in shared_parameters(module, ignored).items()
            if parameter not in self._known and not _is_plain(parameter)
        }
        self._known.update(self._undeclared.values())
        self._remember()

    def _remember(self) -> None:
        tables = [table for layer in self._module.modules() for table in (layer._parameters, layer._modules)]
        # Half of them are empty, and are quicker to test for that.
        self._tables, self._empty = [*filter(None, tables)], [table for table in tables if not table]
        self._entries = self._present_entries()

    def _present_entries(self) -> list[object]:
        return [*chain.from_iterable([table.values() for table in self._tables])]

    def run(self) -> None:
        for name, parameter in self._undeclared.items():
            if parameter.requires_grad:
                raise RuntimeError(
                    f"the parameter {name} is sparse or wraps other tensors, and was frozen when the model was "
                    f"wrapped, so its gradient would not be reduced; wrap the model again"
                )
        # Walking the model in every step would cost ten times as much as this.
        entries = self._present_entries()
        is_same = len(entries) == len(self._entries) and all(map(operator.is_, entries, self._entries))
        if is_same and not any(self._empty):
            return
        unknown = {
            name: parameter
            for name, parameter in shared_parameters(self._module, self._ignored).items()
            if parameter not in self._known and isinstance(parameter, nn.Parameter)
        }
        for name, parameter in unknown.items():
            if parameter.requires_grad:
                raise RuntimeError(
                    f"the parameter {name} was added or replaced after the model was wrapped, so its gradient would "
                    f"not be reduced; wrap the model again, or freeze the parameter if it is not trained"
                )
        if not unknown:
            self._remember()
