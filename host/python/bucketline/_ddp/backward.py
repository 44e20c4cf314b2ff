"""Finds the start and the true end of a backward pass."""

import dataclasses
import itertools
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

# An output may refer to anything, such as a whole data set, and is searched in every step.
_MOST_VALUES_SEARCHED = 10_000
# Autograd runs hooks on a thread for each device.
_ENTERING = threading.RLock()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_reach(parameters: Iterable[Tensor]) -> bool:
    """Whether the running backward is sure to give one of `parameters` a gradient."""
    edges = (get_gradient_edge(parameter) for parameter in parameters if parameter.requires_grad)
    return any(torch._C._will_engine_execute_node(edge.node) for edge in edges)  # type: ignore[attr-defined]


def will_return(parameter: Tensor) -> bool:
    """Whether the running pass is an `autograd.grad` that returns the gradient of `parameter`."""
    try:
        will_reach([parameter])
    except RuntimeError:
        # PyTorch refuses the question in just that case.
        return True
    return False


def output_nodes(output: object) -> set[Node]:
    """The nodes by which backward enters the tensors in `output`, be they in containers or in objects' attributes."""
    nodes: set[Node | None] = set()
    values, opened = [output], set()
    for value in values:
        if isinstance(value, Tensor):
            # Once a view is changed in place, backward goes straight to its base.
            nodes.update((value.grad_fn, None if value._base is None else value._base.grad_fn))
        elif id(value) not in opened:
            opened.add(id(value))
            values.extend(itertools.islice(_contents(value), _MOST_VALUES_SEARCHED - len(values)))
    return {node for node in nodes if node is not None}


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, nn.Module | type | types.ModuleType):
        return ()
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return getattr(value, "__dict__", {}).values()


class Listener(Protocol):
    def backward_began(self) -> None: ...
    def backward_ended(self) -> None: ...
    def backward_failed(self) -> None: ...


class BackwardWatch:
    """Reentrant checkpoints and hooks nest autograd *tasks*, and only the outermost one's end is that of backward."""

    _numbers = itertools.count()

    def __init__(self, listener: Listener) -> None:
        self.number = next(self._numbers)
        self._listener: Listener = weakref.proxy(listener)
        self._unfinished: set[int] = set()
        self._outer_hooks: list[RemovableHandle] = []
        self._thread: int | None = None
        self._forward_thread: int | None = None
        # A device's thread may drop a task that raised only after the trainer's thread has gone on.
        self._failing = threading.RLock()
        self.is_running = False

    def enter(self, *_: Any) -> None:
        """To be called from a hook. The first call starts the watch."""
        task = torch._C._current_graph_task_id()
        with _ENTERING:
            if task in self._unfinished:
                return
            if not self.is_running:
                self._listener.backward_began()
                # A device's thread is not one of Python's. It works for the one that ran the forward.
                is_pythons = not isinstance(threading.current_thread(), threading._DummyThread)
                self.is_running, self._thread = True, threading.get_ident() if is_pythons else self._forward_thread
            self._unfinished.add(task)
            _TaskEnd.of(task).watches.append(self)

    def fail_if_cut_short(self) -> None:
        """A task that raises before it has run one of our hooks gives no sign, but that its thread has moved on."""
        if not in_backward():
            self._forward_thread = threading.get_ident()
            with self._failing:
                if self.is_running and self._thread == self._forward_thread:
                    self._fail()

    def _fail(self) -> None:
        self._stop()
        self._listener.backward_failed()

    def _task_ended(self, task: int, well: bool) -> None:
        with self._failing:
            if task not in self._unfinished:
                return
            self._unfinished.remove(task)
            if self._unfinished:
                return
            if not well:
                self._fail()
                return
        outer_node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if outer_node is None:
            self._stop()
            self._listener.backward_ended()
            return
        # A task around this one has run none of our hooks yet. Its node may be a leaf, with nothing after it to hook.
        torch.autograd.Variable._execution_engine.queue_callback(_ReturnToOuterTask(self))
        following = (node for node, _ in outer_node.next_functions if node is not None)
        # These serve if another device's thread is the last to hold this task.
        self._outer_hooks += [node.register_prehook(self.enter) for node in following]

    def _stop(self) -> None:
        self.is_running = False
        self._unfinished.clear()
        while self._outer_hooks:
            self._outer_hooks.pop().remove()


class _ReturnToOuterTask:
    """Autograd drops a task's callbacks as its `backward()` returns, when the task around it is current again."""

    def __init__(self, watch: BackwardWatch) -> None:
        self._watch = watch
        self._thread = threading.get_ident()

    def __call__(self) -> None:
        """It is too early here: the nested task is still current."""

    def __del__(self) -> None:
        if self._watch.is_running and in_backward() and threading.get_ident() == self._thread:
            self._watch.enter()


class _TaskEnd:
    """Autograd calls this when a task ends, but only drops it when the task raises."""

    _queued: ClassVar[weakref.WeakValueDictionary[int, "_TaskEnd"]] = weakref.WeakValueDictionary()

    def __init__(self, task: int) -> None:
        self._task = task
        self.watches: list[BackwardWatch] = []

    @classmethod
    def of(cls, task: int) -> "_TaskEnd":
        if (end := cls._queued.get(task)) is None:
            end = cls._queued[task] = cls(task)
            torch.autograd.Variable._execution_engine.queue_callback(end)
        return end

    def __call__(self) -> None:
        del self._queued[self._task]
        try:
            self._tell(well=True)
        finally:
            self._tell(well=False)

    def __del__(self) -> None:
        self._tell(well=False)

    def _tell(self, well: bool) -> None:
        # Each model waits for the other ranks, so they go in the order of wrapping, whatever order backward had.
        self.watches.sort(key=lambda watch: watch.number)
        while self.watches:
            self.watches.pop(0)._task_ended(self._task, well)
