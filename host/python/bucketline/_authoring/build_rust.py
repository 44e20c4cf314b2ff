"""Builds a Rust project with the script that builds the built-in policies."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from .._support.command import UserError
from .layout import RUST_WORKSPACE


def build_rust(folder: Path) -> Path:
    cache = _cache()
    if not any(map(shutil.which, ("cargo", "micromamba", str(cache / "wasm-rust/bin/cargo")))):
        raise UserError(
            "cargo is missing; get it with `curl https://sh.rustup.rs -sSf | sh`, or start from --lang python"
        )
    _forget_namesakes(folder, cache)
    script = (RUST_WORKSPACE / "build").resolve()
    built = subprocess.run(["bash", script, folder], stdout=subprocess.PIPE, check=False)
    if built.returncode != 0:
        raise UserError(f"{folder.name} did not build; the cause is above")
    return Path(os.fsdecode(built.stdout.removesuffix(b"\n")))


def _cache() -> Path:
    """The folder that the script keeps its files in."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BUCKETLINE_CACHE") or caches / "bucketline")


def _forget_namesakes(folder: Path, cache: Path) -> None:
    """All projects share one target folder, in which cargo takes another project of this name for this one."""
    manifest = (folder / "Cargo.toml").read_text(errors="replace")
    for name in re.findall(r"""\bname\s*=\s*["']([\w-]+)["']""", manifest):
        for component in cache.glob(f"guest-target/wasm32-*/**/{name.replace('-', '_')}.wasm"):
            component.unlink(missing_ok=True)
