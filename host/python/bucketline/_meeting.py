"""Where, and for how long, ranks look for each other."""

from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    rank: int
    size: int
    timeout_s: float
