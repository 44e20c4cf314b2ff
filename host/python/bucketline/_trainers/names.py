"""Gives Lightning and Fabric the name "bucketline" for `strategy=`. They have no entry point for that."""

import functools
import importlib
from types import ModuleType
from typing import Any

from .._support import after_import

# A module with a registry, the registry's name, and the module and the name of our strategy.
_REGISTRIES = [
    ("lightning.pytorch.strategies", "StrategyRegistry", "lightning", "DDPStrategy"),
    ("lightning.fabric.strategies", "STRATEGY_REGISTRY", "lightning", "FabricStrategy"),
    ("pytorch_lightning.strategies", "StrategyRegistry", "pytorch_lightning", "DDPStrategy"),
    ("lightning_fabric.strategies", "STRATEGY_REGISTRY", "pytorch_lightning", "FabricStrategy"),
]


def register() -> None:
    for module, registry, ours, strategy in _REGISTRIES:
        after_import.run(module, functools.partial(_register, registry, ours, strategy))


def _register(registry: str, ours: str, strategy: str, module: ModuleType) -> None:
    # Our module imports Lightning, which is still being imported now.
    def make(**options: Any) -> Any:
        return getattr(importlib.import_module(f"..{ours}", __package__), strategy)(**options)

    getattr(module, registry).register("bucketline", make, "DDP on bucketline's reducer", override=True)
