"""The command line of `bucketline policy`."""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from . import build, check, new, push
from .client import DEFAULT_ADDRESS
from .errors import UserError
from .samples import SAMPLES
from .text import printable

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"
Run = Callable[[argparse.Namespace], int]

_MOST_RANKS = 1024
_URL = "'http://127.0.0.1:7070/#token=...'"


def add_commands(subparsers: Subparsers) -> None:
    policy = _add_parser(
        subparsers,
        "policy",
        "write, build and check a policy, and put it into a running job",
        ["new mine --lang rust", "build mine", "check mine/mine.wasm", f"push mine/mine.wasm --url {_URL}"],
    )
    commands = policy.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_new, _add_build, _add_check, _add_push, _add_list):
        add(commands)


def _add_new(commands: Subparsers) -> None:
    examples = ["new mine --lang python", "new signs --lang rust --world custom-reduction"]
    parser = _add_command(commands, "new", "write a working project into a new folder", examples, new.run)
    parser.add_argument("name", metavar="NAME", help="of the policy and its folder: lower-case letters, digits and -")
    parser.add_argument("--lang", required=True, choices=["rust", "python"], help="the project's language")
    parser.add_argument(
        "--world",
        choices=new.WORLDS,
        default="bucketing",
        help="what it decides: the buckets (default), their recipes, or also how to encode and combine them (Rust)",
    )


def _add_build(commands: Subparsers) -> None:
    parser = _add_command(commands, "build", "build a project into NAME.wasm", ["build mine", "build"], build.run)
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default=".", help="the project (default: this folder)")


def _add_check(commands: Subparsers) -> None:
    examples = [
        "check mine/mine.wasm",
        "check mine/mine.wasm --set count=4 --model recommender",
        "check size-cap --config '{\"cap_mb\": 5}' --model my-model.json",
    ]
    parser = _add_command(commands, "check", "validate a policy without a job, and print its plan", examples, check.run)
    parser.add_argument("file", metavar="FILE", help="a component, or the name of a built-in policy")
    _add_config(parser)
    parser.add_argument(
        "--model",
        default="transformer",
        help=f"a sample ({', '.join(SAMPLES)}; default: %(default)s), a run record, or a JSON file that lists a "
        'model\'s parameters as {"name", "shape", "dtype", "layout"}',
    )
    parser.add_argument(
        "--ranks", metavar="N", type=_whole_number(1, _MOST_RANKS), default=4, help="the job's size (default: 4)"
    )
    parser.add_argument("--json", action="store_true", help="print the whole schema, log and plan as JSON")


def _add_push(commands: Subparsers) -> None:
    examples = [f"push mine/mine.wasm --url {_URL}", "push mine --set count=2", "push size-cap --set cap_mb=5"]
    parser = _add_command(commands, "push", "upload a policy to a running job and activate it", examples, push.run_push)
    parser.add_argument("source", metavar="FILE|NAME", help="a component, or the name of a policy that the job has")
    parser.add_argument("--name", help="the name to upload it under (default: the file's, without .wasm)")
    _add_config(parser)
    parser.add_argument(
        "--model", metavar="N", type=_whole_number(0, 2**32), default=0, help="the wrapped model's number (default: 0)"
    )
    parser.add_argument("--no-activate", action="store_true", help="only upload it")
    parser.add_argument(
        "--wait",
        metavar="SECONDS",
        type=_seconds,
        default=120.0,
        help="how long to wait for the swap to hold; 0 does not wait (default: 120)",
    )
    _add_url(parser)


def _add_list(commands: Subparsers) -> None:
    _add_url(_add_command(commands, "list", "list a running job's policies", [f"list --url {_URL}"], push.run_list))


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="JSON", help="the policy's config, as a JSON object")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="one key of the config, over --config; VALUE is JSON, or else text; may be repeated",
    )


def _add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        help=f"the dashboard's address as the job printed it (default: BUCKETLINE_DASHBOARD, else {DEFAULT_ADDRESS}); "
        "if it has no #token=, BUCKETLINE_TOKEN gives the token",
    )


def _add_parser(commands: Subparsers, name: str, summary: str, examples: list[str]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:" + "".join(f"\n  bucketline policy {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def _add_command(
    commands: Subparsers, name: str, summary: str, examples: list[str], run: Run
) -> argparse.ArgumentParser:
    parser = _add_parser(commands, name, summary, examples)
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
    except UserError as error:
        cause = str(error)
    print(printable(f"{command}: {cause}"), file=sys.stderr)
    return 1


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a number of seconds, 0 or more")
