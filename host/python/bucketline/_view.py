"""`bucketline view`: serves the dashboard from a run record. It needs no PyTorch."""

import argparse
import signal
import sys
from typing import Any

from . import _native
from ._settings import DEFAULT_DASHBOARD

_DESCRIPTION = """\
Shows a run in the dashboard's page, read-only, from the file that DistributedDataParallel(..., record=FILE) wrote.
It prints the page's address and serves it until Ctrl-C."""


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("view", help="show a recorded run in the dashboard", description=_DESCRIPTION)
    parser.add_argument("file", metavar="FILE", help="a run record, such as run.jsonl")
    parser.add_argument(
        "--address",
        metavar="HOST:PORT",
        default=DEFAULT_DASHBOARD,
        help="where to listen; port 0 is any free port (default: %(default)s)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    try:
        viewer = _native.Viewer(arguments.file, arguments.address)
    except (RuntimeError, UnicodeError) as error:
        print(f"bucketline view: {error}", file=sys.stderr)
        return 1
    print(f"bucketline dashboard: {viewer.url}", flush=True)
    while True:
        signal.pause()
