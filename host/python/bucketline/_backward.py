"""Finds the start and the true end of a backward pass."""

import weakref
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Listener(Protocol):
    def backward_began(self) -> None: ...
    def backward_ended(self) -> None: ...
    def backward_failed(self) -> None: ...


class BackwardWatch:
    """Reentrant checkpointing nests autograd *tasks*, and only the outermost one's end is the end of backward."""

    def __init__(self, listener: Listener) -> None:
        self._listener: Listener = weakref.proxy(listener)
        self._unfinished: set[int] = set()
        self._lookouts: list[RemovableHandle] = []
        self.is_running = False

    def enter(self, *_: Any) -> None:
        """To be called from a hook. The first call starts the watch."""
        task = torch._C._current_graph_task_id()
        if task in self._unfinished:
            return
        if not self.is_running:
            self._listener.backward_began()
            self.is_running = True
        self._unfinished.add(task)
        torch.autograd.Variable._execution_engine.queue_callback(_TaskEnd(self, task))

    def fail(self) -> None:
        if self.is_running:
            self._stop()
            self._listener.backward_failed()

    def _task_ended(self, task: int, well: bool) -> None:
        if task not in self._unfinished:
            return
        self._unfinished.remove(task)
        if self._unfinished:
            return
        if not well:
            self.fail()
        elif (outer_node := torch._C._current_autograd_node()) is None:
            self._stop()
            self._listener.backward_ended()
        else:
            # The task around this one has run none of our hooks yet, but it is sure to run these nodes next.
            following = (node for node, _ in outer_node.next_functions if node is not None)
            self._lookouts += [node.register_prehook(self.enter) for node in following]

    def _stop(self) -> None:
        self.is_running = False
        self._unfinished.clear()
        while self._lookouts:
            self._lookouts.pop().remove()


class _TaskEnd:
    """Autograd calls this when a task ends, but only drops it when the task raises."""

    def __init__(self, watch: BackwardWatch, task: int) -> None:
        self._watch = watch
        self._task = task

    def __call__(self) -> None:
        self._watch._task_ended(self._task, well=True)

    def __del__(self) -> None:
        self._watch._task_ended(self._task, well=False)
