"""Makes Accelerate, and so the Transformers `Trainer`, use bucketline."""

import functools
import inspect
import warnings
from types import ModuleType
from typing import Any

from ._support.missing import needs

with needs(__name__, "accelerate", "'bucketline[accelerate]'"):
    from accelerate import Accelerator

from torch import nn

from ._ddp.wrapper import DistributedDataParallel
from ._native import did_you_mean
from ._support import after_import, models
from ._trainers import checkpoints

__all__ = ["enable"]

_stock_prepare_model = Accelerator.prepare_model
_StockWrapper = nn.parallel.distributed.DistributedDataParallel


def enable(**options: Any) -> None:
    """From now on, every `Accelerator` of this process wraps models in `bucketline.DistributedDataParallel`.

    Call it on every rank, before `Accelerator.prepare` or `Trainer.train`. A later call replaces the options.

    Args:
        options: the wrapper's keyword arguments: `bucketing`, `reduction`, `dashboard`, `record` and all of PyTorch's.
            They go over those from `DistributedDataParallelKwargs` or `TrainingArguments`.
    """
    _check_names(options)

    @functools.wraps(_stock_prepare_model)
    def prepare_model(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
        kind = accelerator.distributed_type.name
        if kind.startswith("MULTI_"):
            _replace_next_wrapper(options)
            _keep_policy_state_in_checkpoints(accelerator)
        elif kind != "NO":
            remedy = "; with FSDP2, call bucketline.attach on the prepared model" if kind == "FSDP" else ""
            warnings.warn(f"bucketline replaces DDP, and has no part in this {kind} job{remedy}", stacklevel=2)
        elif options.get("dashboard") or options.get("record"):
            lacking = "nothing serves the dashboard" if options.get("dashboard") else "nothing is recorded"
            warnings.warn(f"bucketline: Accelerate wraps no model in a job of one process, so {lacking}", stacklevel=2)
        try:
            return _stock_prepare_model(accelerator, *args, **kwargs)
        finally:
            _restore_wrapper()

    Accelerator.prepare_model = prepare_model


def _check_names(options: dict[str, Any]) -> None:
    """A job of one process makes no wrapper, which would have found a misspelt name."""
    names = {name for each in (DistributedDataParallel, _StockWrapper) for name in inspect.signature(each).parameters}
    names -= {"module", "args", "kwargs"}
    for name in options:
        if name not in names:
            raise TypeError(f"enable() has no option {name!r}{did_you_mean(name, [*names])}")


def _save_policy_state(prepared: list[nn.Module], _weights: object, folder: str) -> None:
    # Accelerate keeps each model as it was given.
    checkpoints.save_files(map(models.find, prepared), folder)


def _load_policy_state(prepared: list[nn.Module], folder: str) -> None:
    checkpoints.load_files(map(models.find, prepared), folder)


def _keep_policy_state_in_checkpoints(accelerator: Accelerator) -> None:
    _adapt_the_trainer_once()
    if _save_policy_state not in accelerator._save_model_state_pre_hook.values():
        # They go first, since a script's own hooks take the models that they have dealt with out of the list.
        saving = accelerator.register_save_state_pre_hook(_save_policy_state)
        accelerator._save_model_state_pre_hook.move_to_end(saving.id, last=False)
        loading = accelerator.register_load_state_pre_hook(_load_policy_state)
        accelerator._load_model_state_pre_hook.move_to_end(loading.id, last=False)


@functools.cache
def _adapt_the_trainer_once() -> None:
    after_import.run("transformers.trainer", _adapt_the_trainer)


def _adapt_the_trainer(module: ModuleType) -> None:
    """It writes its checkpoints by itself. Every rank makes these two calls, for every checkpoint."""
    save, load = module.Trainer._save_rng_state, module.Trainer._load_optimizer_and_scheduler

    def save_with_policy_state(trainer: Any, folder: str) -> None:
        save(trainer, folder)
        checkpoints.save_files([trainer.model_wrapped], folder)

    def load_with_policy_state(trainer: Any, folder: str | None) -> None:
        load(trainer, folder)
        if folder is not None:
            checkpoints.load_files([trainer.model_wrapped], folder)

    module.Trainer._save_rng_state = save_with_policy_state
    module.Trainer._load_optimizer_and_scheduler = load_with_policy_state


def _replace_next_wrapper(options: dict[str, Any]) -> None:
    """Accelerate has no setting for the wrapper's class, but looks it up in `torch.nn.parallel` each time."""

    def wrap(module: nn.Module, **theirs: Any) -> DistributedDataParallel:
        # What Accelerate does next, such as compiling, may ask for the real class.
        _restore_wrapper()
        return DistributedDataParallel(module, **{**theirs, **options})

    nn.parallel.DistributedDataParallel = wrap  # type: ignore[assignment, misc]


def _restore_wrapper() -> None:
    nn.parallel.DistributedDataParallel = _StockWrapper  # type: ignore[misc]
