"""One rank's part in a run."""

import gc
import os
import platform
import sys
from typing import Any, TextIO

import torch
import torch.distributed as dist

from .. import _native
from .._backend import registry
from .._support.command import UserError
from . import reductions, report
from .advice import advise
from .all_reduce import Groups, dense_peers, sparse_peers
from .catalogue import WORK, Dense, Reductions, Settings, Sparse, Step, usual_work
from .models import MODELS
from .steps import step_peers
from .timing import OURS, Clock, Peer


def join_and_run(settings: Settings) -> None:
    """For a rank that the user's own torchrun started."""
    try:
        dist.init_process_group("gloo")
        run(settings)
        dist.destroy_process_group()
    except (RuntimeError, ValueError) as error:
        raise UserError(f"rank {os.environ['RANK']}: {error}") from None


def run(settings: Settings) -> None:
    """The default group must be on Gloo."""
    output = _take_stdout()
    # That is the default, but PyTorch 2.11 warns unless it is chosen.
    torch.sparse.check_sparse_tensor_invariants.disable()
    device = torch.device("cpu")
    if settings.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    registry.register()
    backends = [OURS, "nccl", "gloo"] if device.type == "cuda" else [OURS, "gloo"]
    groups: dict[str, Any] = {backend: dist.new_group(backend=backend) for backend in backends}
    clock, setup = Clock(device, settings.turn_s), _setup(settings, device)

    # A collection, within a turn or between models, need not go through all that PyTorch has imported.
    gc.freeze()
    form = report.Json if settings.as_json else report.Table
    shown = form(setup, output) if dist.get_rank() == 0 else None
    for name in settings.work or usual_work(setup["hosts"]):
        work = WORK[name]
        try:
            if isinstance(work, Reductions):
                results = reductions.compare(name, groups, device, clock, settings)
            else:
                results = _time(name, _peers(work, groups, device, clock), clock, settings)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        if shown and isinstance(work, Reductions):
            shown.add_reductions(results, advise(results))
        elif shown:
            shown.add(results)
        gc.collect()
    if shown:
        shown.end()
    # What stays frozen is never freed, and at exit Triton's bindings would list it as leaked.
    gc.unfreeze()
    # No rank leaves while another may still need it.
    dist.barrier()


def _take_stdout() -> TextIO:
    """NCCL logs to standard output, where it would spoil the report. From now on that goes to standard error."""
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return output


def _time(name: str, peers: list[Peer], clock: Clock, settings: Settings) -> list[dict[str, Any]]:
    return report.summarise(name, peers, clock.rounds(peers, settings.rounds))


def _peers(work: Dense | Sparse | Step, groups: Groups, device: torch.device, clock: Clock) -> list[Peer]:
    if isinstance(work, Dense):
        return dense_peers(work, groups, device)
    if isinstance(work, Sparse):
        return sparse_peers(work, groups, device)
    return step_peers(MODELS[work.model], groups, device, clock)


def _setup(settings: Settings, device: torch.device) -> dict[str, Any]:
    firsts_of_hosts = torch.tensor(int(os.environ.get("LOCAL_RANK", "0") == "0"))
    dist.all_reduce(firsts_of_hosts)
    return {
        "bucketline": _native.__version__,
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "hosts": int(firsts_of_hosts),
        "ranks": dist.get_world_size(),
        "threads_a_rank": torch.get_num_threads(),
        "rounds": settings.rounds,
    }
