"""The `Work` that the backend's collectives return."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _native
from .._support import cuda

_COMPLETER = "bucketline-future"


def join_completers() -> None:
    """A thread that is inside PyTorch when the interpreter ends aborts the process, so they are waited for."""
    for thread in threading.enumerate():
        if thread.name == _COMPLETER and thread.is_alive():
            thread.join(timeout=5)


class Work(dist.Work):
    """One or more native calls. Each of `started` is a native `Work`, or the result of a call that has run.

    `on_done` is given their results once, on the thread that first sees them done.
    """

    _results: Sequence[Any] | None = None
    _error: Exception | None = None
    _future: Future[Any] | None = None
    _completer: threading.Thread | None = None
    _pending: "dict[Work, Any] | None" = None
    # Each makes the current stream of a device wait for what `on_done` has queued there, perhaps on another stream.
    _followers: Sequence[Callable[[], None]] = ()

    def __init__(
        self, started: Sequence[Any], outputs: Sequence[Tensor], on_done: Callable[[Sequence[Any]], None] | None = None
    ) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._running: Sequence[_native.Work] = [work for work in started if isinstance(work, _native.Work)]
        if self._running:
            self._started, self._on_done, self._lock = started, on_done, threading.Lock()
        else:
            self._finish(started, on_done)

    def _finish(self, results: Sequence[Any], on_done: Callable[[Sequence[Any]], None] | None) -> None:
        if on_done is not None:
            on_done(results)
            self._followers = [*map(cuda.mark_stream, self._devices())]
        self._results = results

    def keep_in(self, pending: "dict[Work, Any]", value: Any) -> None:
        """Stays in `pending` until it is seen done."""
        self._pending = pending
        pending[self] = value

    def is_on_device(self) -> bool:
        return any(work.is_on_device for work in self._running)

    def _devices(self) -> list[cuda.Device]:
        return list(dict.fromkeys(filter(None, map(cuda.device_of, self._outputs))))

    def conclude(self) -> None:
        """Waits on behalf of a later call. If this work has failed, that is for its own caller to hear."""
        for work in self._running:
            work.wait(None)
        self._settle()

    def _settle(self) -> None:
        with self._lock:
            if self._results is None and self._error is None:
                try:
                    results = [work.take() if isinstance(work, _native.Work) else work for work in self._started]
                    self._finish(results, self._on_done)
                except Exception as error:
                    self._error = error
                if self._pending is not None:
                    self._pending.pop(self, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For work on a CUDA device this makes the current stream wait, at each call, and not the host."""
        if self._running:
            # PyTorch passes zero for "no limit of its own".
            seconds = timeout.total_seconds() if timeout else None
            if not all(work.wait(seconds) for work in self._running if self._results is None or work.is_on_device):
                raise dist.DistBackendError(f"the collective did not finish within {seconds} s; it is still running")
            self._settle()
            # As on Gloo, the future's callbacks come first.
            if self._completer and self._completer is not threading.current_thread():
                self._completer.join(seconds)
            if self._error is not None:
                raise self._error
        for follow in self._followers:
            follow()
        return True

    def is_completed(self) -> bool:
        done = all(work.is_done() for work in self._running)
        if done and self._results is None:
            self._settle()
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        self.is_completed()
        return self._error

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        if not self._results or not isinstance(self._results[0], int):
            raise RuntimeError("only a receive has a source rank")
        return self._results[0]

    source_rank = _source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # Only a callback's exception makes a future that C++ sees as failed, so the result comes from one.
            device = next(iter(self._devices()), None)
            ended: Future[Any] = cuda.future_on(device) if device else Future()
            self._future = ended.then(lambda _: self._outputs_or_raise())
            if device and all(work.is_on_device for work in self._running):
                self._complete_on(device, ended)
            elif self.is_completed():
                ended.set_result(None)
            else:
                # A thread each, because callbacks run on it, and they may wait for other futures.
                thread = threading.Thread(target=self._complete, args=(ended,), name=_COMPLETER, daemon=True)
                thread.start()
                self._completer = thread
        return self._future

    def _outputs_or_raise(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs

    def _complete_on(self, device: cuda.Device, ended: Future[Any]) -> None:
        """On this thread, since a callback's collectives must keep their order among the caller's."""
        # Only what is still to be done on the current stream needs that to wait.
        is_apart = bool(self._running) and self._on_done is None
        with cuda.side_stream(device) if is_apart else contextlib.nullcontext():
            self._complete(ended)

    def _complete(self, ended: Future[Any]) -> None:
        try:
            self.wait()
        except Exception as error:
            self._error = error
        ended.set_result(self._outputs)


class FinishedWork(Work):
    """That of a call which has run, and has left its result in `output`. It is quick to make."""

    _running = ()
    _results = (None,)

    def __init__(self, output: Tensor) -> None:
        dist.Work.__init__(self)
        self._outputs = [output]
