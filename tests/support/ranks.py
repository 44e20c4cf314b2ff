"""Runs a function on several real processes that form a group."""

import contextlib
import functools
import inspect
import socket
import time
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

from bucketline import DistributedDataParallel  # noqa: F401  (imported once here, and not by every forked rank)
from rank_processes import RankProcesses

# Only turns a hang into a failure.
PATIENCE_S = 120
TEST_GUESTS = Path(__file__).parents[2] / "guest-policies" / "dist" / "testing"
CUSTOM_TOP_K = TEST_GUESTS / "custom-top-k.wasm"


def free_port():
    """The system gives it to no other socket that asks for any port, for the minute that a closed one lingers."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def meet(me, name):
    """A barrier that does without the group, and so can stand where a rank is about to break that."""
    (me.folder / f"{name}-{me.rank}").touch()
    wait_until(lambda: len(list(me.folder.glob(f"{name}-*"))) == me.size)


def _values(answers, dies=()):
    failures = [f"rank {rank}: {each.error}" for rank, each in enumerate(answers) if each.error and rank not in dies]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [each.value for each in answers]


def run_ranks(function, size=3, backend="bucketline", timeout=60, dies=(), patience_s=PATIENCE_S) -> list[Any]:
    """Returns each rank's result, which must not hold tensors. Any failure outside `dies` fails the test."""
    with contextlib.closing(RankProcesses(function, size, backend, timeout)) as ranks:
        return _values(ranks.call(patience_s=patience_s, dies=dies), dies)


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


def cases_on_ranks(*sizes, around=contextlib.nullcontext, patience_s=2 * PATIENCE_S, **options):
    """Like `on_ranks`, for each `test_` method of a class. They share one launch, as ranks are slow to warm up.

    Each case has its own deadline, and runs in the context that `around` makes of its rank. After a failure the ranks
    may be out of step, so the next case gets a new launch.
    """

    def decorate(cases):
        bodies = {name: body for name, body in vars(cases).items() if name.startswith("test_")}
        launches = {}

        def run_case(me, name):
            try:
                with around(me):
                    bodies[name](me)
                dist.barrier()
            except BaseException:
                # Leaving the group ends the others' wait at the barrier.
                dist.destroy_process_group()
                raise

        def make_test(name):
            def test(self, size):
                ranks = launches.pop(size, None) or RankProcesses(run_case, size, **options)
                try:
                    _values(ranks.call(name, patience_s=patience_s))
                except BaseException:
                    ranks.close()
                    raise
                launches[size] = ranks

            return pytest.mark.parametrize("size", sizes or [3], ids=lambda count: f"{count}-ranks")(test)

        def end_launches(_):
            while launches:
                launches.popitem()[1].close()

        for name in bodies:
            setattr(cases, name, make_test(name))
        cases.teardown_class = classmethod(end_launches)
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
