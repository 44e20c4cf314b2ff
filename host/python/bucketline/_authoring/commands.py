"""The command line of `bucketline policy`."""

import argparse

from .._demo import MAX_STEPS
from .._launch import MAX_RANKS
from .._support.command import Subparsers, add_command, seconds, whole_number
from . import build, check, new, push, sdk_path, trial
from .client import DEFAULT_ADDRESS
from .samples import SAMPLES

_MOST_RANKS = 1024
_URL = "'http://127.0.0.1:7070/#token=...'"


def add_commands(subparsers: Subparsers) -> None:
    policy = add_command(
        subparsers,
        "policy",
        "write, build and check a policy, and put it into a running job",
        ["new mine --lang rust", "build mine", "check mine/mine.wasm", f"push mine/mine.wasm --url {_URL}"],
        run=None,
    )
    commands = policy.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_new, _add_build, _add_check, _add_try, _add_push, _add_list, _add_sdk_path):
        add(commands)


def _add_new(commands: Subparsers) -> None:
    examples = ["mine --lang python", "signs --lang rust --world custom-reduction"]
    parser = add_command(commands, "new", "write a working project into a new folder", examples, new.run)
    parser.add_argument("name", metavar="NAME", help="of the policy and its folder: lower-case letters, digits and -")
    parser.add_argument("--lang", required=True, choices=["rust", "python"], help="the project's language")
    parser.add_argument(
        "--world",
        choices=new.WORLDS,
        default="bucketing",
        help="what it decides: the buckets (default), their recipes, or also how to encode and combine them (Rust)",
    )


def _add_build(commands: Subparsers) -> None:
    parser = add_command(commands, "build", "build a project into NAME.wasm", ["mine", ""], build.run)
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default=".", help="the project (default: this folder)")


def _add_check(commands: Subparsers) -> None:
    examples = [
        "mine/mine.wasm",
        "mine/mine.wasm --set count=4 --model recommender",
        "size-cap --config '{\"cap_mb\": 5}' --model my-model.json",
    ]
    parser = add_command(commands, "check", "validate a policy without a job, and print its plan", examples, check.run)
    parser.add_argument("file", metavar="FILE", help="a component, or the name of a built-in policy")
    _add_config(parser)
    parser.add_argument(
        "--model",
        default="transformer",
        help=f"a sample ({', '.join(SAMPLES)}; default: %(default)s), a run record, or a JSON file that lists a "
        'model\'s parameters as {"name", "shape", "dtype", "layout"}',
    )
    parser.add_argument(
        "--ranks", metavar="N", type=whole_number(1, _MOST_RANKS), default=4, help="the job's size (default: 4)"
    )
    parser.add_argument("--json", action="store_true", help="print the whole schema, log and plan as JSON")


def _add_try(commands: Subparsers) -> None:
    summary = "train the demo under a reduction policy and under the mean, and compare them"
    parser = add_command(commands, "try", summary, ["mine/mine.wasm", "quantize --set bits=4"], trial.run)
    parser.add_argument("file", metavar="FILE", help="a component, or the name of a built-in policy")
    _add_config(parser)
    parser.add_argument(
        "--ranks", metavar="N", type=whole_number(2, MAX_RANKS), default=3, help="processes (default: 3)"
    )
    parser.add_argument(
        "--steps", metavar="N", type=whole_number(1, MAX_STEPS), default=400, help="of each run (default: 400)"
    )


def _add_push(commands: Subparsers) -> None:
    examples = [f"mine/mine.wasm --url {_URL}", "mine --config mine.json", "size-cap --set cap_mb=5"]
    parser = add_command(commands, "push", "upload a policy to a running job and activate it", examples, push.run_push)
    parser.add_argument("source", metavar="FILE|NAME", help="a component, or the name of a policy that the job has")
    parser.add_argument("--name", help="the name to upload it under (default: the file's, without .wasm)")
    _add_config(parser)
    parser.add_argument(
        "--model", metavar="N", type=whole_number(0, 2**32), default=0, help="the wrapped model's number (default: 0)"
    )
    parser.add_argument("--no-activate", action="store_true", help="only upload it")
    parser.add_argument(
        "--wait",
        metavar="SECONDS",
        type=seconds,
        default=120.0,
        help="how long to wait for the swap to hold; 0 does not wait (default: 120)",
    )
    _add_url(parser)


def _add_list(commands: Subparsers) -> None:
    _add_url(add_command(commands, "list", "list a running job's policies", [f"--url {_URL}"], push.run_list))


def _add_sdk_path(commands: Subparsers) -> None:
    summary = "print the folder that holds the Python SDK, for PYTHONPATH"
    add_command(commands, "sdk-path", summary, [""], sdk_path.run)


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="JSON|FILE", help="the policy's config: a JSON object, or a file that holds one"
    )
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
