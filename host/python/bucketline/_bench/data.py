"""Seeded inputs, which any rank can make again for any other."""

import math

import torch
from torch import Tensor

_LARGE_PRIME = 15_485_863


def seeded(rank: int) -> torch.Generator:
    return torch.Generator().manual_seed(rank)


def lookups(count: int, rows: int, skewed: bool, generator: torch.Generator) -> Tensor:
    """Row numbers. If they are skewed, the k-th commonest row's chance goes as 1/k, as for words and products."""
    if not skewed:
        return torch.randint(rows, (count,), generator=generator)
    k = torch.empty(count, dtype=torch.float64).uniform_(0, math.log(rows), generator=generator).exp().long()
    # The common rows are not neighbours in a real table.
    return k * _LARGE_PRIME % rows
