"""What the launcher and its ranks tell each other, through files in a private folder."""

import json
from dataclasses import dataclass
from pathlib import Path


class DemoError(Exception):
    """A failure that one line explains."""


@dataclass(frozen=True)
class Job:
    steps: int
    bucketing: str | None
    reduction: str | None
    words: list[int]
    vocabulary_size: int
    record: str | None = None


def save_job(folder: Path, job: Job) -> None:
    (folder / "job").write_text(json.dumps(vars(job)))


def load_job(folder: Path) -> Job:
    return Job(**json.loads((folder / "job").read_text()))


def report_failure(folder: Path, cause: str) -> None:
    with (folder / "failures").open("a") as failures:
        failures.write(json.dumps(" ".join(cause.splitlines())) + "\n")


def first_failure(folder: Path) -> str | None:
    """Later ones repeat it or follow from it."""
    path = folder / "failures"
    lines = path.read_text().splitlines() if path.exists() else []
    return json.loads(lines[0]) if lines else None
