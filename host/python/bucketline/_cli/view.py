"""`bucketline view`: serves the dashboard from a run record. It needs no PyTorch."""

import argparse
import time

from .. import _native
from .._support.address import DEFAULT_DASHBOARD
from .._support.command import Subparsers, UserError, add_command

_DESCRIPTION = """\
Shows a run in the dashboard's page, read-only, from the file that DistributedDataParallel(..., record=FILE) wrote.
It prints the page's address and serves it until Ctrl-C."""


def add_commands(subparsers: Subparsers) -> None:
    examples = ["run.jsonl", "run.jsonl --address 127.0.0.1:8000"]
    parser = add_command(subparsers, "view", "show a recorded run in the dashboard", examples, _run, _DESCRIPTION)
    parser.add_argument("file", metavar="FILE", help="a run record, such as run.jsonl")
    parser.add_argument(
        "--address",
        metavar="HOST:PORT",
        default=DEFAULT_DASHBOARD,
        help="where to listen; port 0 is any free port (default: %(default)s)",
    )


def _run(arguments: argparse.Namespace) -> int:
    try:
        viewer = _native.Viewer(arguments.file, arguments.address)
    except (RuntimeError, UnicodeError) as error:
        raise UserError(str(error)) from None
    print(f"bucketline dashboard: {viewer.url}", flush=True)
    while True:
        # signal.pause() would miss a Ctrl-C that comes just before it, or that goes to one of the server's threads.
        time.sleep(0.2)
