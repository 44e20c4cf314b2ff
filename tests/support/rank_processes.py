"""Forked processes that form a group and run what they are told to, each time under a deadline."""

import contextlib
import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bucketline._support import instances

# Once a rank has failed, the others may be waiting for it, and the outcome is known.
AFTER_A_FAILURE_S = 15
DUMP_STACKS = signal.SIGUSR2


@dataclass(frozen=True)
class Rank:
    rank: int
    size: int
    folder: Path
    """Shared by the ranks, and removed afterwards."""


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: str | None = None


# What a rank must do before it forms a group of NCCL's, which may set its device up at once.
BEFORE_GROUP = []


def _serve(function, me, backend, timeout, pipe, stacks):
    faulthandler.register(DUMP_STACKS, stacks.open("w"))
    torch.set_num_threads(1)
    # Each search or collection would otherwise walk pytest's whole heap, and thereby copy it.
    gc.freeze()
    instances._FROZEN_BY_THE_USER += gc.get_freeze_count()
    # A rank stays after its answer, so that no other rank's error is caused by its exit.
    with contextlib.suppress(EOFError):
        while True:
            arguments = pipe.recv()
            try:
                if backend is not None:
                    for prepare in BEFORE_GROUP if backend == "nccl" else ():
                        prepare(me)
                    limit, store = datetime.timedelta(seconds=timeout), f"file://{me.folder}/store"
                    dist.init_process_group(backend, init_method=store, rank=me.rank, world_size=me.size, timeout=limit)
                    backend = None
                torch.manual_seed(0)
                pipe.send(Answer(function(me, *arguments)))
            except BaseException:
                pipe.send(Answer(error=traceback.format_exc()))
    os._exit(0)


class RankProcesses:
    """The ranks are forked, so the test's own process must run no backward pass or parallel operation."""

    def __init__(self, function, size, backend="bucketline", timeout=60):
        context = multiprocessing.get_context("fork")
        self._processes, self._pipes = [], []
        self._scratch = tempfile.TemporaryDirectory()
        shared = Path(self._scratch.name, "shared")
        shared.mkdir()
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (function, Rank(rank, size, shared), backend, timeout, theirs, self._stacks_file(rank))
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def call(self, *arguments, patience_s, dies=()):
        """Each rank's answer to `function(rank, *arguments)`. That of a rank which hangs holds its threads' stacks."""
        start, answers = time.monotonic(), {}
        deadline, waiting = start + patience_s, {pipe: rank for rank, pipe in enumerate(self._pipes)}
        for pipe in waiting:
            with contextlib.suppress(ConnectionError):
                pipe.send(arguments)
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    answers[rank] = Answer(error="its process died")
                if answers[rank].error and rank not in dies:
                    deadline = min(deadline, time.monotonic() + AFTER_A_FAILURE_S)
        waited = time.monotonic() - start
        for rank in waiting.values():
            answers[rank] = Answer(error=f"it hung, and after {waited:.0f} s was here:\n{self._stacks(rank)}")
        return [answers[rank] for rank in range(len(self._pipes))]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._scratch.cleanup()

    def _stacks_file(self, rank):
        return Path(self._scratch.name, f"stacks-{rank}")

    def _stacks(self, rank):
        """Python's stacks, and where in the kernel each native thread waits."""
        process, threads = self._processes[rank].pid, []
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{process}/task").iterdir():
                threads.append(f"{(thread / 'comm').read_text().strip()} ({(thread / 'wchan').read_text()})")
        with contextlib.suppress(OSError):
            os.kill(process, DUMP_STACKS)
            for _ in range(20):
                has_begun = self._stacks_file(rank).stat().st_size > 0
                time.sleep(0.25)
                if has_begun:
                    break
            return f"{self._stacks_file(rank).read_text()}All threads: {', '.join(threads)}"
        return "it could not be asked"
