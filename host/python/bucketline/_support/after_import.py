"""Puts work off until a module is imported. PyTorch's take seconds, and the `policy` commands do without them.

Python has no hook for that but a finder in `sys.meta_path`. Nothing simpler lets `import bucketline` come before
`import torch` and still register the backend, since PyTorch 2.11 does not read our entry point for backends. Importing
the other two modules at once would add seconds to scripts that neither compile nor use `torch.distributed.checkpoint`.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


def run(name: str, action: Action) -> None:
    """Calls `action` on the module `name`: now if that has been imported, and else as soon as it is."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """Lets the other finders find the module, and adds `action` to the end of its import."""

    def __init__(self, name: str, action: Action) -> None:
        self._name = name
        self._action = action
        self._is_asking_the_others = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name or self._is_asking_the_others:
            return None
        self._is_asking_the_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking_the_others = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
