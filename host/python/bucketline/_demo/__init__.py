"""`bucketline demo`: its options. PyTorch is imported only once they have been accepted."""

import argparse
import os
from pathlib import Path

from .._launch import MAX_RANKS, Task, cores_for_each, launch
from .._policy import Policy
from .._support.command import Subparsers, add_command, whole_number
from .._support.policy_option import checked_policy
from . import text
from .job import Job

MAX_STEPS = 10_000_000
# The model is too small to gain from more.
_MAX_THREADS = 4

_DESCRIPTION = """\
Trains a next-word model, a sparse embedding under dense layers, on ranks that torchrun starts on this host.
The dashboard is on 127.0.0.1:7070 unless BUCKETLINE_DASHBOARD gives another address. Runs are seeded.
A policy's config may follow a colon, as in quantize:bits=4."""


def add_commands(subparsers: Subparsers) -> None:
    examples = ["", "--ranks 4 --steps 5000 --text book.txt", "--bucketing fine-grained", "--bucketing mine.wasm"]
    summary = "train a small model on this host, with a live dashboard"
    parser = add_command(subparsers, "demo", summary, examples, _run, _DESCRIPTION)
    parser.add_argument(
        "--ranks", type=whole_number(1, MAX_RANKS), default=2, metavar="N", help="processes (default: 2)"
    )
    parser.add_argument(
        "--steps",
        type=whole_number(1, MAX_STEPS),
        default=800,
        metavar="N",
        help="training steps (default: %(default)s)",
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


def _run(arguments: argparse.Namespace) -> int:
    bucketing, reduction = (
        None if given is None else checked_policy(given, role, f"--{role}")
        for role, given in [("bucketing", arguments.bucketing), ("reduction", arguments.reduction)]
    )
    corpus = text.python_topics() if arguments.text is None else text.read(arguments.text)
    print(f"Text: {corpus.description}", flush=True)
    job = Job(arguments.steps, bucketing, reduction, corpus.words, corpus.vocabulary_size, arguments.record)
    os.environ["BUCKETLINE_DASHBOARD"] = os.environ.get("BUCKETLINE_DASHBOARD") or "1"
    ranks = arguments.ranks
    print(f"Starting {ranks} rank{'s' * (ranks > 1)} through torchrun; Ctrl-C stops the demo", flush=True)
    task = Task("bucketline", f"{__name__}.train:train", job)
    return launch("demo", task, ranks, min(cores_for_each(ranks), _MAX_THREADS))


def compare(reduction: Policy, ranks: int, steps: int) -> int:
    """Trains under `reduction` and under the mean, and prints both. Returns the exit status."""
    corpus = text.python_topics()
    print(f"Training the demo's model twice, for {steps} steps on {ranks} ranks", flush=True)
    task = Task(
        "bucketline",
        f"{__name__}.comparison:compare",
        Job(steps, None, reduction, corpus.words, corpus.vocabulary_size),
    )
    return launch("policy try", task, ranks, min(cores_for_each(ranks), _MAX_THREADS))
