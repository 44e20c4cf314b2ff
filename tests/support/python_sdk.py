"""The Python SDK for policies, imported as an author's unit tests import it."""

import contextlib
import importlib
import io
import sys
from types import ModuleType

import pytest

from bucketline._cli.main import main


def import_sdk():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["policy", "sdk-path"])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(printed.getvalue().removesuffix("\n"))
        patch.setattr(sys, "dont_write_bytecode", True)
        return importlib.import_module("bucketline_policy")


def run_as_policy_module(source):
    """Runs the source of a `policy.py`, which later code can then import as `policy`."""
    import_sdk()
    module = sys.modules["policy"] = ModuleType("policy")
    exec(source, vars(module))
    return module
