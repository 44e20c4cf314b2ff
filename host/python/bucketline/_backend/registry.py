"""The `torch.distributed` backend. This is the group's life: registering, forming, naming and leaving."""

import atexit
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .. import _native
from .collectives import Collectives
from .rendezvous import Rendezvous
from .work import join_completers

NAME = "bucketline"

_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def register() -> None:
    if NAME not in dist.Backend.backend_capability:
        dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])


@atexit.register
def _leave_all_groups() -> None:
    for group in list(_groups):
        group.shutdown()
    join_completers()


class ProcessGroup(Collectives):
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size, _native.Group(Rendezvous(store, rank, size, timeout.total_seconds())))
        self.timeout = timeout
        self._store = store
        self._name = ""
        self._description = ""
        _groups.add(self)

    def shutdown(self) -> None:
        for native in self._natives():
            native.shut_down(at_once=False)

    def abort(self) -> None:
        for native in self._natives():
            native.shut_down(at_once=True)

    def set_timeout(self, timeout: timedelta) -> None:
        for native in self._natives():
            native.set_timeout(timeout.total_seconds())
        self.timeout = timeout

    def _natives(self) -> list[_native.DeviceGroup | _native.Group]:
        return [*self._routes.on_devices.values(), self._native]

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch is setting the group up, a device would make it attach a recorder that needs a C++ backend.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)  # type: ignore[assignment]
    group_desc = property(getGroupDesc)
