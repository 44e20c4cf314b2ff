"""What can be known of a backward on devices as it begins, so that its buckets overlap it without a deadlock."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .. import _native
from .._support import cuda
from .settings import Settings

_requires_grad = operator.attrgetter("requires_grad")


@dataclass(frozen=True)
class Forecast:
    """The fields are explained in `host/core/src/step/options.rs`."""

    unreached: Sequence[int]
    skips_unreached: bool = False
    communicates: bool = False
    gives_way: bool = False
    count_collectives: Callable[[], int] | None = None


def _collectives_from_now() -> Callable[[], int]:
    """Gives the number of collectives that the process has made on devices since now, apart from wrappers' own."""
    counters = [_native.count_device_collectives, *cuda.nccl_counters()]
    before = sum(counter() for counter in counters)
    return lambda: sum(counter() for counter in counters) - before


class Forecaster:
    def __init__(self, parameters: Sequence[Tensor], settings: Settings) -> None:
        self._parameters = parameters
        self._is_static = settings.is_static
        # Were the forecast wrong, a bucket that is summed in place could not be summed again.
        self._skips_unreached = settings.finds_unused or not settings.in_place
        self._trainable: list[bool] = []
        self._accumulators: list[Node | None] = []
        self._count_in_forward: Callable[[], int] | None = None
        self._forward_communicated = False

    def forward_began(self) -> None:
        self._count_in_forward = None if self._is_static else _collectives_from_now()

    def forward_ended(self) -> None:
        self._forward_communicated = self._count_in_forward is not None and self._count_in_forward() > 0
        self._count_in_forward = None

    def of_running_backward(self, gives_way: bool) -> Forecast:
        is_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
        unreached = [at for at, node in enumerate(self._nodes()) if node is None or not is_run(node)]
        if self._is_static:
            return Forecast(unreached, self._skips_unreached)
        return Forecast(
            unreached, self._skips_unreached, self._forward_communicated, gives_way, _collectives_from_now()
        )

    def _nodes(self) -> list[Node | None]:
        """They are kept, since finding one takes ten times as long as asking about it."""
        trainable = [*map(_requires_grad, self._parameters)]
        if trainable != self._trainable:
            self._trainable = trainable
            self._accumulators = [
                get_gradient_edge(each).node if each.requires_grad else None for each in self._parameters
            ]
        return self._accumulators
