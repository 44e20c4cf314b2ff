"""The `bucketline` command.

A sub-command's module has `add_commands(subparsers)`, which adds its parser and calls `set_defaults(run=function)`.
The function takes the parsed arguments and returns the exit status.
"""

import argparse
import signal
from collections.abc import Sequence
from typing import NoReturn

from . import _authoring, _demo, _doctor, _view
from ._native import __version__

_EXAMPLES = """\
examples:
  bucketline demo                             train a small model on 2 ranks, with a live dashboard
  bucketline demo --ranks 4 --text book.txt   the same on 4 ranks and your own text
  bucketline view run.jsonl                   show a recorded run in the dashboard
  bucketline policy new mine --lang python    start a policy of your own
  bucketline demo --help                      a command's own options
"""


class _Parser(argparse.ArgumentParser):
    """Sub-commands' parsers are of this class too."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bucketline",
        description="Gradient reduction for data-parallel training.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"bucketline {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _demo.add_commands(subparsers)
    _doctor.add_commands(subparsers)
    _view.add_commands(subparsers)
    _authoring.add_commands(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
