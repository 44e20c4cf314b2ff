"""A training step under each wrapper as a peer."""

import copy
import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as Stock

from .._ddp.wrapper import DistributedDataParallel
from .all_reduce import Groups
from .data import seeded
from .models import Model
from .timing import OURS, Clock, Peer

_CAPS_MB = (1, 5, 25, 100)
_TUNING_ROUNDS = 2
# The default policy may plan again in that time.
_STEPS_TO_SETTLE = 30
# Of a gradient's norm. A GPU's convolutions round to 10 bits; another rank's batch changes a gradient far more.
_TOLERANCE = 1e-2


def step_peers(model: Model, groups: Groups, device: torch.device, clock: Clock) -> list[Peer]:
    trainings = _Trainings(model, device)
    backend = "nccl" if "nccl" in groups and not model.is_sparse else "gloo"

    def stock(name: str, **options: object) -> Peer:
        peer = trainings.peer(name, lambda module: Stock(module, process_group=groups[backend], **options))  # type: ignore[arg-type]
        return replace(peer, options={"backend": backend, **options})

    def tuned(cap_mb: int) -> Peer:
        return stock("stock DDP, tuned", bucket_cap_mb=cap_mb, gradient_as_bucket_view=True)

    def seconds_with(cap_mb: int) -> float:
        # One model at a time: a wrapper has cycles, which only the collector frees.
        gc.collect()
        return statistics.mean(clock.rounds([tuned(cap_mb)], _TUNING_ROUNDS)[0])

    best_cap_mb = min(_CAPS_MB, key=seconds_with)
    gc.collect()
    ours = trainings.peer(OURS, lambda module: DistributedDataParallel(module, process_group=groups[OURS]))
    return [
        replace(ours, warm_up=_STEPS_TO_SETTLE),
        stock("stock DDP"),
        tuned(best_cap_mb),
        trainings.peer("no sync", None),
    ]


class _Trainings:
    """Copies of one model. Their learning rate is zero, so every step must give the same gradients."""

    def __init__(self, model: Model, device: torch.device) -> None:
        torch.manual_seed(0)
        self._model, self._device = model, device
        self._module = model.build().to(device)
        self._own = self._mean_gradients([dist.get_rank()])
        self._mean = self._mean_gradients(range(dist.get_world_size()))

    def peer(self, name: str, wrap: Callable[[nn.Module], nn.Module] | None) -> Peer:
        module, batch = copy.deepcopy(self._module), self._batch(dist.get_rank())
        wrapped, expected = (module, self._own) if wrap is None else (wrap(module), self._mean)
        optimizer = torch.optim.SGD(module.parameters(), lr=0)

        def act() -> None:
            optimizer.zero_grad()
            _loss(wrapped, batch).backward()
            optimizer.step()

        def is_right() -> bool:
            act()
            return all(map(_is_close, (parameter.grad for parameter in module.parameters()), expected))

        return Peer(name, act, is_right)

    def _batch(self, rank: int) -> Tensor:
        return self._model.batch(seeded(rank)).to(self._device)

    def _mean_gradients(self, ranks: Sequence[int]) -> list[Tensor]:
        """Without any communication."""
        for rank in ranks:
            (_loss(self._module, self._batch(rank)) / len(ranks)).backward()
        gradients = [parameter.grad for parameter in self._module.parameters() if parameter.grad is not None]
        self._module.zero_grad()
        return gradients


def _loss(module: nn.Module, batch: Tensor) -> Tensor:
    output: Tensor = module(batch)
    return output.square().mean()


def _is_close(gradient: Tensor | None, expected: Tensor) -> bool:
    if gradient is None or gradient.layout != expected.layout:
        return False
    return _norm(gradient - expected) <= _TOLERANCE * _norm(expected)


def _norm(tensor: Tensor) -> float:
    return float((tensor.coalesce().values() if tensor.is_sparse else tensor).norm())
