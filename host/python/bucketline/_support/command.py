"""What the sub-commands share: help with examples, argument types, and failures in one line."""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"
Run = Callable[[argparse.Namespace], int]


class UserError(Exception):
    """It is shown without a traceback. Its text names the cause and the way out."""


def printable(text: str) -> str:
    """Escapes what a terminal would obey. Guests, files and servers choose much of what is printed."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def add_command(
    commands: Subparsers, name: str, summary: str, examples: Sequence[str], run: Run | None, description: str = ""
) -> argparse.ArgumentParser:
    """An example is what follows the command's name. `run` returns the exit status, and is None for a group."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=description or f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.epilog = "examples:" + "".join(f"\n  {parser.prog} {example}".rstrip() for example in examples)
    if run is not None:
        parser.set_defaults(run=functools.partial(_run_plainly, parser.prog, run))
    return parser


def _run_plainly(command: str, run: Run, arguments: argparse.Namespace) -> int:
    try:
        return run(arguments)
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (UserError, ModuleNotFoundError) as error:
        cause = str(error)
    print(printable(f"{command}: {cause}"), file=sys.stderr)
    return 1


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")

    return parse


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, not {text!r}")
