"""Tells the sandbox how to start the child process in which it compiles users' policies."""

import sys

from .. import _native

# It loads the native module by its path, since -I and -S leave it no way to find the package.
_PROGRAM = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
sys.exit(native.compiler_main())
"""


def register() -> None:
    # An embedded interpreter may have no executable, and then compiles in its own process.
    if sys.executable:
        _native.set_compiler([sys.executable, "-I", "-S", "-c", _PROGRAM, _native.__file__])
