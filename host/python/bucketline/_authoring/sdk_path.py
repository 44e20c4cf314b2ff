"""`policy sdk-path`: says where unit tests and editors can import `bucketline_policy` from."""

import argparse

from .layout import PYTHON_SDK


def run(_: argparse.Namespace) -> int:
    print(PYTHON_SDK.parent)
    return 0
