"""Where, and for how long, ranks look for each other."""

import os
from dataclasses import dataclass

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .carrier import TorchCarrier


@dataclass(frozen=True)
class Server:
    """What an error says of the other end of a store's connection."""

    address: str
    process: str


@dataclass(frozen=True)
class Rendezvous:
    store: Store
    rank: int
    size: int
    timeout_s: float
    carrier: TorchCarrier | None = None

    @property
    def server(self) -> Server | None:
        """None for a store that no process serves, such as a file."""
        store = self.store
        while isinstance(store, PrefixStore):
            store = store.underlying_store  # type: ignore[assignment]
        if not isinstance(store, TCPStore):
            return None
        is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Server(f"{store.host}:{store.port}", "torchrun's agent" if is_agents else "the job's rank 0")
