"""Runs a function on several real processes that form a group."""

import contextlib
import datetime
import functools
import inspect
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

from bucketline import DistributedDataParallel  # noqa: F401  (imported once here, and not by every forked rank)

# Only turns a hang into a failure.
PATIENCE_S = 120
TEST_GUESTS = Path(__file__).parents[1] / "guest-policies" / "dist" / "testing"


@dataclass(frozen=True)
class Rank:
    rank: int
    size: int
    folder: Path
    """Shared by the ranks, and removed afterwards."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _main(function, me, backend, timeout, pipe):
    try:
        torch.set_num_threads(1)
        if backend is not None:
            limit = datetime.timedelta(seconds=timeout)
            store = f"file://{me.folder}/store"
            dist.init_process_group(backend, init_method=store, rank=me.rank, world_size=me.size, timeout=limit)
        torch.manual_seed(0)
        pipe.send((function(me), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    # Stays until all have answered, so that no rank's error is caused by another's exit.
    pipe.recv()
    os._exit(0)


def _answer(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else (None, "it hung")
    except (EOFError, ConnectionError):
        return None, "its process died"


def run_ranks(function, size=3, backend="bucketline", timeout=60, dies=(), patience_s=PATIENCE_S) -> list[Any]:
    """Returns each rank's result, which must not hold tensors. Any failure outside `dies` fails the test.

    The ranks are forked, so the test's own process must run no backward pass or parallel operation.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        started = []
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                me = Rank(rank, size, Path(folder))
                process = context.Process(target=_main, args=(function, me, backend, timeout, theirs))
                process.start()
                theirs.close()
                started.append((process, ours))
            deadline = time.monotonic() + patience_s
            answers = [_answer(pipe, deadline) for _, pipe in started]
        finally:
            for process, _ in started:
                process.kill()
                process.join()
    failures = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(answers) if error and rank not in dies]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [value for value, _ in answers]


def on_ranks(*sizes, **options):
    """Makes a test of a function whose first argument is a `Rank`, run once for each of `sizes` (3 by default)."""

    def decorate(function):
        @functools.wraps(function)
        def test(size, **arguments):
            run_ranks(functools.partial(function, **arguments), size, **options)

        _, *others = inspect.signature(function).parameters.values()
        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *others])
        return pytest.mark.parametrize("size", sizes or [3], ids=lambda count: f"{count}-ranks")(test)

    return decorate


def cases_on_ranks(*sizes, around=contextlib.nullcontext, **options):
    """Like `on_ranks`, for each `test_` method of a class. They share one launch, as ranks are slow to warm up.

    After a failure the ranks may be out of step, so the cases that follow it get a new launch. Each case
    runs in the context that `around` makes of its rank.
    """

    def decorate(cases):
        bodies = {name: body for name, body in vars(cases).items() if name.startswith("test_")}
        passed, failures = set(), {}

        def run_all(me, names):
            for name in names:
                torch.manual_seed(0)
                try:
                    with around(me):
                        bodies[name](me)
                    dist.barrier()
                except BaseException:
                    # Leaving the group ends the others' wait at the barrier.
                    failure = name, traceback.format_exc(limit=8)
                    dist.destroy_process_group()
                    return failure
            return None

        def make_test(name):
            def test(self, size, request):
                if (name, size) not in passed and (name, size) not in failures:
                    chosen = [item for item in request.session.items if getattr(item, "cls", None) is cases]
                    names = [item.originalname for item in chosen if item.callspec.params["size"] == size]
                    names = names[names.index(name) :]
                    results = run_ranks(functools.partial(run_all, names=names), size, **{"patience_s": 280, **options})
                    first = min((names.index(result[0]) for result in results if result), default=len(names))
                    passed.update((each, size) for each in names[:first])
                    for rank, result in enumerate(results):
                        if result and result[0] == names[first]:
                            failures.setdefault((result[0], size), []).append(f"rank {rank}: {result[1]}")
                if (name, size) in failures:
                    pytest.fail("\n".join(failures[name, size]), pytrace=False)

            return pytest.mark.parametrize("size", sizes or [3], ids=lambda count: f"{count}-ranks")(test)

        for name in bodies:
            setattr(cases, name, make_test(name))
        return cases

    return decorate


def seeded(*keys):
    """A generator that any rank can make again from the same integers."""
    return torch.Generator().manual_seed(hash(keys) % 2**63)


def assert_same_on_all_ranks(tensors, group=None):
    """Bit for bit, and in layout. An entry may be None."""

    def fingerprint(tensor):
        if tensor is None:
            return None
        parts = [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor.detach().resolve_conj()]
        return [
            part.new_empty(part.numel()).copy_(part.flatten()).view(torch.uint8).numpy().tobytes() for part in parts
        ]

    own = [fingerprint(tensor) for tensor in tensors]
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group=group)
    differing = [rank for rank, other in enumerate(gathered) if other != own]
    assert not differing, f"ranks {differing} differ from this one"
