"""`bucketline run`: an unchanged script under torchrun, with bucketline in the place of PyTorch's wrapper."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from .. import _launch, _run
from .._support import environment, models
from .._support.address import dashboard_address
from .._support.command import Subparsers, UserError, add_command
from .._support.policy_option import checked_policy

_DESCRIPTION = """\
Run an unchanged script under torchrun, with bucketline in the place of PyTorch's DistributedDataParallel.
It attaches to FSDP2 models too. All other options before the script are torchrun's (see torchrun --help).

A POLICY is a built-in's name or the path of a .wasm file. Its config may follow a colon, as KEY=VALUE,KEY=VALUE or
as a JSON object."""
_EXAMPLES = [
    "--dashboard --nproc-per-node 4 train.py --epochs 3",
    "--record run.jsonl --reduction quantize:bits=4 --nproc-per-node 4 train.py",
    "--dashboard --exec accelerate launch train.py",
]


def add_commands(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "run", "run an unchanged training script", _EXAMPLES, _run_script, _DESCRIPTION)
    _add_options(parser)
    parser.add_argument(
        "--exec",
        action="store_true",
        help="run the command that follows in place of torchrun, such as srun, accelerate launch or python",
    )
    parser.add_argument(
        "passed_on", nargs=argparse.REMAINDER, metavar="...", help="torchrun's options, the script and its arguments"
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dashboard", action="store_true", help=f"serve the live page from rank 0 ({environment.DASHBOARD}=1)")
    add("--address", metavar="HOST:PORT", help=f"the same, on this address ({environment.DASHBOARD})")
    add("--record", metavar="FILE", help=f"record the run there ({environment.RECORD})")
    add("--bucketing", metavar="POLICY", help=f"the bucketing policy ({environment.BUCKETING})")
    add("--reduction", metavar="POLICY", help=f"the reduction policy ({environment.REDUCTION})")


def _run_script(arguments: argparse.Namespace) -> int:
    if not arguments.passed_on:
        raise UserError("give the script to run, as in `bucketline run --nproc-per-node 2 train.py`")
    if arguments.exec:
        command = arguments.passed_on[arguments.passed_on[0] == "--" :] or [""]
        if not command[0] or command[0].startswith("-"):
            raise UserError(f"--exec must be followed by a command, such as python, not by {command[0]!r}")
        _prepare_environment(arguments)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            raise UserError(f"cannot run {command[0]}: {error.strerror}") from None
    return _run_under_torchrun(arguments)


def _run_under_torchrun(arguments: argparse.Namespace) -> int:
    _launch.import_torch()
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Only torchrun's parser can tell where the script's own arguments begin, and ours may stand among its options.
    parser = torchrun.get_args_parser()
    parser.prog, parser.usage = "bucketline run", "%(prog)s [its options] [torchrun's options] script [arguments]"
    _add_options(parser)
    parser.parse_args(arguments.passed_on, arguments)
    _prepare_environment(arguments)
    with tempfile.TemporaryDirectory(prefix="bucketline-run-") as folder:
        os.environ[models.MARKER] = marker = os.path.join(folder, "marker")
        try:
            torchrun.run(arguments)
        except SignalException as stopped:
            return 128 + stopped.sigval
        except ChildFailedError as error:
            print(error, file=sys.stderr)
            return 1
        if not os.path.exists(marker):
            print(f"bucketline run: the script has ended, but {models.notice()}", file=sys.stderr)
    return 0


def _prepare_environment(arguments: argparse.Namespace) -> None:
    """Paths are made absolute, since a script may change its folder."""
    if arguments.address:
        os.environ[environment.DASHBOARD] = arguments.address
    elif arguments.dashboard and not dashboard_address(None):
        os.environ[environment.DASHBOARD] = "1"
    if record := arguments.record or environment.read(environment.RECORD):
        os.environ[environment.RECORD] = os.path.abspath(os.path.expanduser(record))
    for role, variable in [("bucketing", environment.BUCKETING), ("reduction", environment.REDUCTION)]:
        given = getattr(arguments, role)
        if (text := environment.read(variable) if given is None else given) is not None:
            name = variable if given is None else f"--{role}"
            os.environ[variable] = environment.format_policy(checked_policy(text, role, name))
    startup = str(Path(_run.__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
