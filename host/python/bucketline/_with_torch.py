"""Puts work off until PyTorch is imported, which takes seconds and which the `policy` commands do without."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def run(action: Callable[[], object]) -> None:
    """Calls `action` now if PyTorch has been imported, and else as soon as it is."""
    if sys.modules.get("torch") is not None:
        action()
    else:
        sys.meta_path.insert(0, _Lookout(action))


class _Lookout:
    """Lets the other finders find PyTorch, and adds `action` to the end of its import."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._is_asking_the_others = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != "torch" or self._is_asking_the_others:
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
                if module.__name__ == "torch":
                    self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
