"""The command's options, and where its output goes."""

import argparse
import os
import sys
import time
from pathlib import Path

from ..._support.command import Subparsers, UserError, add_command, whole_number
from .content import Report
from .sources import JobSource, RecordSource
from .to_html import as_html
from .to_text import as_text

_DESCRIPTION = """\
Prints how much of a run's time is lost to communication, and why, from a run record or from a running job's dashboard.
The figures cover the last 200 steps since the latest swap."""
_EXAMPLES = ["run.jsonl", "run.jsonl --html run.html", "'http://127.0.0.1:7070/#token=TOKEN' --watch"]
_WATCH_PERIOD_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_commands(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "report", "print a run's figures and findings", _EXAMPLES, _run, _DESCRIPTION)
    parser.add_argument("source", metavar="RECORD|URL", help="a run record, or a dashboard's address with http://")
    parser.add_argument(
        "--model",
        metavar="N",
        type=whole_number(0, sys.maxsize),
        help="which of a job's models (default: the first that is training)",
    )
    parser.add_argument("--watch", action="store_true", help="keep the report up to date until the run ends, or Ctrl-C")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained page in place of the text")


def _run(arguments: argparse.Namespace) -> int:
    source = _source(arguments)
    shown = None
    while True:
        began = time.monotonic()
        report = source.read()
        if report != shown:
            _show(report, arguments, is_first=shown is None)
            shown = report
        if report.is_final or not arguments.watch:
            return 0
        # A long record is read whole each time, which must not take a core from its job.
        time.sleep(max(_WATCH_PERIOD_S, 4 * (time.monotonic() - began)))


def _source(arguments: argparse.Namespace) -> JobSource | RecordSource:
    # A token without a scheme is an address too, and must not be repeated as a file's name in an error.
    if "://" in arguments.source or "#token=" in arguments.source:
        return JobSource(arguments.source, arguments.model)
    if arguments.model:
        raise UserError("a record holds one model, so leave --model out")
    if arguments.html is not None and arguments.html.exists() and os.path.samefile(arguments.html, arguments.source):
        raise UserError("--html would overwrite the record; give the page another name")
    return RecordSource(arguments.source)


def _show(report: Report, arguments: argparse.Namespace, is_first: bool) -> None:
    if arguments.html is not None:
        arguments.html.write_text(as_html(report), encoding="utf-8")
        return
    start = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else "" if is_first else "\n"
    encoding = sys.stdout.encoding or "utf-8"
    print(start + as_text(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)
