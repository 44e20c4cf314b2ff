"""What the launcher and its ranks tell each other, through files in a private folder."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Task:
    backend: str
    """Of the default process group."""
    function: str
    """What each rank calls, as "module:name". The launcher need not import it."""
    argument: object


def save_task(folder: Path, task: Task) -> None:
    (folder / "task").write_bytes(pickle.dumps(task))


def load_task(folder: Path) -> Task:
    task: Task = pickle.loads((folder / "task").read_bytes())
    return task


def save_script(folder: Path) -> Path:
    """What a rank starts with. Under `python -m`, a user's statistics.py would be taken for Python's own."""
    script = folder / "start_rank.py"
    script.write_text(f"import runpy\nrunpy.run_module('{__package__}.rank', run_name='__main__')\n")
    return script


def report_failure(folder: Path, cause: str) -> None:
    with (folder / "failures").open("a") as failures:
        failures.write(json.dumps(" ".join(cause.splitlines())) + "\n")


def first_failure(folder: Path) -> str | None:
    """Later ones repeat it or follow from it."""
    path = folder / "failures"
    lines = path.read_text().splitlines() if path.exists() else []
    return json.loads(lines[0]) if lines else None
