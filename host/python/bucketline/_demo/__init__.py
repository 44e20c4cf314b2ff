"""`bucketline demo`: its options. PyTorch is imported only once they have been accepted."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import text
from .job import DemoError, Job

MAX_RANKS = 64
MAX_STEPS = 10_000_000

_DESCRIPTION = """\
Trains a next-word model, a sparse embedding under dense layers, on ranks that torchrun starts on this host.
The dashboard is on 127.0.0.1:7070 unless BUCKETLINE_DASHBOARD gives another address. Runs are seeded."""

_EXAMPLES = """\
examples:
  bucketline demo
  bucketline demo --ranks 4 --steps 5000 --text book.txt
  bucketline demo --bucketing fine-grained
  bucketline demo --bucketing mine.wasm
"""


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="train a small model on this host, with a live dashboard",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--ranks", type=_count(MAX_RANKS), default=2, metavar="N", help="processes (default: 2)")
    parser.add_argument(
        "--steps", type=_count(MAX_STEPS), default=800, metavar="N", help="training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"plain text in UTF-8, UTF-16 or UTF-32, of {text.MIN_WORDS} words or more. Its first {text.MAX_MIB} MiB "
        f"are read, and its {text.MAX_VOCABULARY:,} commonest words told apart (default: Python's help topics)",
    )
    parser.add_argument(
        "--bucketing", metavar="POLICY", help="a policy's name or .wasm file (default: size-cap with a cap of 1 MiB)"
    )
    parser.add_argument("--reduction", metavar="POLICY", help="a policy's name or .wasm file (default: mean)")
    parser.add_argument("--record", metavar="FILE", help="record the run there, for `bucketline view FILE`")
    parser.set_defaults(run=_run)


def _count(most: int) -> Callable[[str], int]:
    def parse(given: str) -> int:
        try:
            if 1 <= int(given) <= most:
                return int(given)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most}, not {given!r}")

    return parse


def _run(arguments: argparse.Namespace) -> int:
    try:
        corpus = text.python_topics() if arguments.text is None else text.read(arguments.text)
        print(f"Text: {corpus.description}", flush=True)
        job = Job(
            arguments.steps,
            arguments.bucketing,
            arguments.reduction,
            corpus.words,
            corpus.vocabulary_size,
            arguments.record,
        )
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        from .launch import launch

        return launch(job, arguments.ranks)
    except DemoError as error:
        print(f"bucketline demo: {error}", file=sys.stderr)
        return 1
