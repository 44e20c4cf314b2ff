"""Trains one model under each built-in reduction and each of stock DDP's hooks, for their speed and their loss."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as Stock

from .._ddp.wrapper import DistributedDataParallel
from .._policy import Policy
from . import report
from .advice import REDUCTIONS, STOCK
from .all_reduce import Groups
from .catalogue import Settings
from .data import seeded
from .language_model import Predictor, training_and_held_out
from .timing import OURS, Clock, Peer

# Losses compare only after equally many steps, so a turn is counted in steps of this length.
_NOMINAL_STEP_S = 0.01
_WIDTHS = {"cpu": 192, "cuda": 768}
_BATCHES = {"cpu": 8, "cuda": 128}
_POWER_SGD_RANK = 16

Wrap = Callable[[nn.Module], nn.Module]


def compare(work: str, groups: Groups, device: torch.device, clock: Clock, settings: Settings) -> list[dict[str, Any]]:
    repeats = max(1, math.ceil(round(settings.turn_s / _NOMINAL_STEP_S, 6)))
    torch.manual_seed(0)
    module, (text, held_out) = Predictor(_WIDTHS[device.type]).to(device), training_and_held_out(device)
    wraps = _wraps(groups)
    trainings = [_Training(copy.deepcopy(module), wrap, text, repeats * settings.rounds) for wrap in wraps.values()]
    peers = [Peer(name, each.step, each.has_equal_replicas) for name, each in zip(wraps, trainings, strict=True)]
    results = report.summarise(work, peers, clock.rounds_of(repeats, peers, settings.rounds))
    return [{**result, "loss": each.loss(held_out)} for result, each in zip(results, trainings, strict=True)]


def _wraps(groups: Groups) -> dict[str, Wrap]:
    theirs = groups.get("nccl", groups["gloo"])

    def ours(name: str, config: dict[str, Any]) -> Wrap:
        policy = Policy(name, **config)
        return lambda module: DistributedDataParallel(module, process_group=groups[OURS], reduction=policy)

    def hooked(state: object, hook: Callable[..., Any], cap_mb: int | None = None) -> Wrap:
        def wrap(module: nn.Module) -> nn.Module:
            wrapped = Stock(module, process_group=theirs, bucket_cap_mb=cap_mb)
            wrapped.register_comm_hook(state, hook)
            return wrapped

        return wrap

    power_sgd = PowerSGDState(theirs, _POWER_SGD_RANK, start_powerSGD_iter=2)  # type: ignore[no-untyped-call]
    return {
        **{title: ours(*policy) for title, policy in REDUCTIONS.items()},
        STOCK: lambda module: Stock(module, process_group=theirs),
        f"{STOCK}, fp16 hook": hooked(theirs, fp16_compress_hook),
        # With several buckets, the collectives in its callbacks can come in different orders and hang.
        f"{STOCK}, PowerSGD hook": hooked(power_sgd, powerSGD_hook, cap_mb=1000),
    }


class _Training:
    """All get the same batches."""

    def __init__(self, module: nn.Module, wrap: Wrap, text: Tensor, steps: int) -> None:
        self._module, self._wrapped, self._text = module, wrap(module), text
        self._generator = seeded(dist.get_rank())
        self._optimizer = torch.optim.AdamW(module.parameters(), 2e-3 * 192 / _WIDTHS[text.device.type], fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )

    def step(self) -> None:
        rows = torch.randint(len(self._text), (_BATCHES[self._text.device.type],), generator=self._generator)
        self._optimizer.zero_grad()
        self._wrapped(self._text[rows]).backward()
        self._optimizer.step()
        self._schedule.step()

    def has_equal_replicas(self) -> bool:
        """Hosts with different processors may round the optimizer's step differently."""
        own = nn.utils.parameters_to_vector(self._module.parameters()).detach().cpu()
        dist.broadcast(first := own.clone(), 0)
        return bool((own - first).norm() <= 1e-4 * first.norm())

    @torch.no_grad()
    def loss(self, windows: Tensor) -> float:
        return float(self._module(windows))
