"""Where, and for how long, ranks look for each other."""

from dataclasses import dataclass

from torch._C._distributed_c10d import Store

from ._carrier import TorchCarrier


@dataclass(frozen=True)
class Meeting:
    store: Store
    rank: int
    size: int
    timeout_s: float
    carrier: TorchCarrier | None = None
