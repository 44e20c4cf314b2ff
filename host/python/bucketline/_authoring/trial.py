"""`policy try`: trains the demo's model under a reduction policy and under the mean."""

import argparse

from .._demo import compare
from .._policy import Policy
from .config import read_config


def run(arguments: argparse.Namespace) -> int:
    policy = Policy(arguments.file, **read_config(arguments.config, arguments.set))
    return compare(policy, arguments.ranks, arguments.steps)
