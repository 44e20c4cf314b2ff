"""`policy build`: makes a project's component."""

import argparse
from pathlib import Path

from .._support.command import UserError
from .build_python import build_python
from .build_rust import build_rust
from .text import say, size


def run(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.folder)
    if (folder / "Cargo.toml").is_file():
        name = build_rust(folder.resolve()).name
    elif (folder / "policy.py").is_file():
        name = build_python(folder.resolve()).name
    else:
        raise UserError(
            f"there is no Cargo.toml or policy.py in {folder.resolve()}; name a project's folder, or make one with "
            "`bucketline policy new NAME --lang rust`"
        )
    say(f"Built {folder / name} ({size((folder / name).stat().st_size)})")
    return 0
