"""Builds a Python project with componentize-py."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .._support.command import UserError
from .layout import PYTHON_SDK, WIT

_WORLD_OF_BASE = {"Bucketing": "bucketing", "Reduction": "reduction"}
_ENTRY = """\
from bucketline_policy._exports import {world}_exports
from policy import {policy} as chosen

globals().update({world}_exports(chosen))
"""
# Its script need not be on PATH, as when an environment is used without being activated.
_COMPONENTIZE = "import sys, componentize_py; sys.exit(componentize_py.script())"


def build_python(folder: Path) -> Path:
    policy, world = _find_policy(folder / "policy.py")
    if importlib.util.find_spec("componentize_py") is None:
        raise UserError("componentize-py is missing; get it with `pip install 'bucketline[python-policies]'`")
    component = folder / f"{folder.name}.wasm"
    with tempfile.TemporaryDirectory(prefix="bucketline-policy-") as scratch:
        sdk = Path(scratch, PYTHON_SDK.name)
        sdk.mkdir()
        for module in PYTHON_SDK.glob("*.py"):
            shutil.copyfile(module, sdk / module.name)
        Path(scratch, "bucketline_entry.py").write_text(_ENTRY.format(world=world, policy=policy), encoding="utf-8")
        output = Path(scratch, "policy.wasm")
        command: list[str | Path] = [sys.executable, "-c", _COMPONENTIZE, "--quiet", "-d", WIT, "-w", world]
        command += ["componentize", "--stub-wasi", "-p", scratch, "-p", folder, "-o", output, "bucketline_entry"]
        environment = {**os.environ, "RUST_BACKTRACE": "0"}
        if subprocess.run(command, cwd=scratch, env=environment, check=False).returncode != 0:
            raise UserError(f"{folder.name} did not build; the cause is above")
        shutil.copyfile(output, component)
    return component


def _find_policy(source: Path) -> tuple[str, str]:
    """The policy's class and world. The source is only read: it runs nowhere but in a sandbox."""
    try:
        module = ast.parse(source.read_bytes(), source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{source} is not valid Python: {error}") from None
    found = [
        (node.name, world)
        for node in module.body
        if isinstance(node, ast.ClassDef)
        for base in node.bases
        if (world := _WORLD_OF_BASE.get(ast.unparse(base).rpartition(".")[2]))
    ]
    if len(found) != 1:
        raise UserError(f"{source} must define one class that derives from Bucketing or Reduction, not {len(found)}")
    return found[0]
