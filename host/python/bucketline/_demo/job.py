"""What the ranks are to train on, and how."""

from dataclasses import dataclass

from .._policy import Policy


@dataclass(frozen=True)
class Job:
    steps: int
    bucketing: Policy | None
    reduction: Policy | None
    words: list[int]
    vocabulary_size: int
    record: str | None = None
