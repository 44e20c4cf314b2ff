"""What the ranks are to train on, and how."""

from dataclasses import dataclass

from .._policy import PolicyLike


@dataclass(frozen=True)
class Job:
    steps: int
    bucketing: str | None
    reduction: PolicyLike | None
    words: list[int]
    vocabulary_size: int
    record: str | None = None
