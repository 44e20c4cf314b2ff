"""`policy new`: writes a project."""

import argparse
import re
import shutil
from pathlib import Path

from .._support.command import UserError
from .layout import KIT, RUST_WORKSPACE, TEMPLATES
from .text import say

WORLDS = ("bucketing", "reduction", "custom-reduction")

# A name has to serve as a folder's, a crate's, a file's and a policy's.
_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_LONGEST_NAME = 64
# Cargo cannot build a crate that is named after a keyword for a path, or after a crate that it depends on.
_TAKEN_IN_RUST = {"bucketline-policy", "core", "crate", "schemars", "self", "serde", "std", "super"}


def run(arguments: argparse.Namespace) -> int:
    name, world = arguments.name, arguments.world
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise UserError(
            f"{name!r} cannot name a policy; start with a letter, and use at most {_LONGEST_NAME} lower-case letters, "
            "digits and single hyphens, as in my-policy"
        )
    if arguments.lang == "rust" and name in _TAKEN_IN_RUST:
        raise UserError(f"{name!r} is taken in a Rust project; choose another name, such as my-{name}")
    if arguments.lang == "python" and world == "custom-reduction":
        raise UserError("a Python policy gives buckets or recipes only; use --lang rust for custom-reduction")

    folder = Path(name)
    try:
        folder.mkdir()
    except FileExistsError:
        raise UserError(f"{name} exists already; choose another name, or move it away") from None
    try:
        source = _write_rust(folder, world) if arguments.lang == "rust" else _write_python(folder, world)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    say(f"Wrote a {world} policy to {source}. Next:")
    say(f"  bucketline policy build {name}")
    say(f"  bucketline policy check {name}/{name}.wasm")
    say(f"  bucketline policy push {name}/{name}.wasm --url URL")
    return 0


def _write_rust(folder: Path, world: str) -> Path:
    # With its own copy of the SDK, a project outlives the environment that made it.
    for part in ("guest-policies/sdk", "wit"):
        _copy_tree(KIT / part, folder / "bucketline" / part)
    # Cargo keeps these versions, which the SDK is tested with, and drops the entries that it has no use for.
    _copy(RUST_WORKSPACE / "Cargo.lock", folder / "Cargo.lock")
    manifest = (TEMPLATES / "manifest.toml").read_text()
    (folder / "Cargo.toml").write_text(manifest.replace("NAME", folder.name))
    (folder / ".gitignore").write_text("/target/\n/*.wasm\n")
    return _copy(TEMPLATES / f"{world}.rs", folder / "src/lib.rs")


def _write_python(folder: Path, world: str) -> Path:
    (folder / ".gitignore").write_text("__pycache__/\n/*.wasm\n")
    return _copy(TEMPLATES / f"{world}.py", folder / "policy.py")


def _copy_tree(source: Path, target: Path) -> None:
    for file in source.rglob("*"):
        if file.is_file():
            _copy(file, target / file.relative_to(source))


def _copy(source: Path, target: Path) -> Path:
    """Leaves the permissions behind, since an installation may be read-only."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    return target
