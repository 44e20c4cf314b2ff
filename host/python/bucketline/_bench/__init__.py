"""`bucketline bench`: its options. PyTorch is imported only once they have been accepted."""

import argparse
import os
import sys
import textwrap

from .._launch import MAX_RANKS, Task, cores_for_each, import_torch, launch
from .._support.command import Subparsers, UserError, add_command, seconds, whole_number
from .catalogue import WORK, Settings, choose

_MAX_ROUNDS = 1000

_DESCRIPTION = f"""\
Times all-reduce and training steps beside Gloo, NCCL and stock DDP. Each peer's result is checked first. The peers then
take turns, in several rounds. The default run takes about two minutes, and 2 GiB of memory a rank.
The CUDA mode has not yet been run on a GPU.

Alone, it starts its ranks on this host. Under torchrun it is one of the ranks, on any number of hosts:
  torchrun --nnodes 2 --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint HOST -m bucketline bench
On several hosts it also trains a small model under each built-in reduction and each of stock DDP's hooks, and says
which to use. A slow link makes the other work long, so `bucketline bench reductions` runs that part alone.

work:
{textwrap.fill(", ".join(WORK), 118, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)}"""


def add_commands(subparsers: Subparsers) -> None:
    examples = ["", "dense step/deep --ranks 4", "--device cuda --json > figures.json"]
    summary = "measure all-reduce and training steps, beside Gloo, NCCL and stock DDP"
    parser = add_command(subparsers, "bench", summary, examples, _run, _DESCRIPTION)
    parser.add_argument(
        "work", metavar="WORK", nargs="*", help="dense, sparse, step, or one name (default: all that apply)"
    )
    parser.add_argument(
        "--ranks",
        type=whole_number(1, MAX_RANKS),
        metavar="N",
        help="processes to start (default: 2, or on CUDA one for each GPU)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the tensors (default: cpu)")
    parser.add_argument(
        "--rounds", type=whole_number(1, _MAX_ROUNDS), default=5, metavar="N", help="turns for each peer (default: 5)"
    )
    parser.add_argument("--seconds", type=seconds, default=0.4, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's time, and no table")


def _run(arguments: argparse.Namespace) -> int:
    settings = Settings(choose(arguments.work), arguments.device, arguments.rounds, arguments.seconds, arguments.json)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _be_a_rank(settings, arguments.ranks)
    ranks = arguments.ranks or 2
    if settings.device == "cuda":
        ranks = _ranks_on_gpus(arguments.ranks)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"Starting {ranks} rank{'s' * (ranks > 1)} through torchrun", file=sys.stderr, flush=True)
    return launch("bench", Task("gloo", f"{__name__}.run:run", settings), ranks, cores_for_each(ranks))


def _be_a_rank(settings: Settings, ranks: int | None) -> int:
    if ranks is not None:
        raise UserError("torchrun has started the ranks already; leave out --ranks")
    if settings.device == "cuda":
        _ranks_on_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    import_torch()
    from .run import join_and_run

    join_and_run(settings)
    return 0


def _ranks_on_gpus(wanted: int | None) -> int:
    import_torch()
    import torch

    gpus = torch.cuda.device_count()
    if gpus == 0:
        raise UserError("PyTorch finds no GPU; `bucketline doctor` says what is missing")
    if wanted is not None and wanted > gpus:
        raise UserError(f"NCCL needs a GPU for each of the {wanted} ranks on this host, which has {gpus}; start fewer")
    return wanted or gpus
