"""The `bucketline` command.

A sub-command's module has `add_commands(subparsers)`, which adds its parser with `_command.add_command`.
"""

import argparse
import signal
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import _authoring, _bench, _demo
from .._native import __version__, did_you_mean
from . import doctor, report, run, view

_EXAMPLES = """\
examples:
  bucketline run --nproc-per-node 2 train.py   run an unchanged script, as torchrun does
  bucketline demo                              train a small model on 2 ranks, with a live dashboard
  bucketline demo --ranks 4 --text book.txt    the same on 4 ranks and your own text
  bucketline bench                             measure bucketline beside Gloo and stock DDP on this host
  bucketline view run.jsonl                    show a recorded run in the dashboard
  bucketline report run.jsonl                  print a run's figures and findings
  bucketline policy new mine --lang python     start a policy of your own
  bucketline demo --help                       a command's own options
"""


class _Parser(argparse.ArgumentParser):
    """Sub-commands' parsers are of this class too."""

    def __init__(self, **options: Any) -> None:
        # A script that shortened an option would break when a later release adds one that begins alike.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if "passed_on" not in arguments:
            return arguments, unknown
        # These are the options before the first plain word, where the rest begins.
        arguments.passed_on[:0] = unknown
        return arguments, []

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def _check_value(self, action: argparse.Action, value: str) -> None:
        if action.choices is not None and value not in action.choices:
            hint, choices = did_you_mean(value, [*action.choices]), ", ".join(action.choices)
            raise argparse.ArgumentError(action, f"invalid choice: {value!r}{hint}; choose from {choices}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bucketline",
        description="Gradient reduction for data-parallel training.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"bucketline {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    run.add_commands(subparsers)
    _demo.add_commands(subparsers)
    _bench.add_commands(subparsers)
    doctor.add_commands(subparsers)
    view.add_commands(subparsers)
    report.add_commands(subparsers)
    _authoring.add_commands(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
