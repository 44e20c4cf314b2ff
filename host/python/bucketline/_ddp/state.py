"""Gives every rank the parameters and the buffers of one."""

import functools
import json
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from .._backend.groups import count_collectives
from .._backend.tensors import Staging, fill_from_bytes, to_bytes, to_send
from .._support import cuda
from .contents import Contents, Part, SparseSizes
from .layouts import Layout, check_layout, describe_changes, raise_if_buffers_differ, unset_buffers
from .reducer import Reducer
from .snapshots import Snapshot, Snapshots


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class StateSync:
    """The methods are collectives, but for those under "Evaluation"."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, reducer: Reducer) -> None:
        self._module = module
        self._group = group
        self._reducer = reducer
        self._snapshots: Snapshots | None = None
        self._buffer_layout: Layout | None = None
        self._versions: dict[str, tuple[Tensor, int]] = {}
        self._earlier_versions = self._versions
        self._broadcasts = 0
        self._collectives_at_broadcast = self._count_collectives()
        self._last_evaluation = (0, 0, 0)
        self.any_rank_has_buffers = False
        # An evaluation used a snapshot. Ranks that did not evaluate will broadcast in their next forward.
        self.owes_broadcast = False

    def connect(self, has_buffers: bool) -> None:
        if self._snapshots is None:
            answers = self._reducer.native.gather("setting up buffers", json.dumps([uuid.uuid4().hex, has_buffers]))
            ids, have_buffers = zip(*map(json.loads, answers), strict=True)
            self._snapshots, self.any_rank_has_buffers = Snapshots(self._group, ids[0]), any(have_buffers)

    def broadcast_parameters(self, parameters: Mapping[str, Tensor], root: int) -> None:
        self._broadcast("parameters", Contents(parameters), root, agreed=None)

    def broadcast_buffers(self, buffers: Mapping[str, Tensor], root: int, keep_own: bool = False) -> None:
        self.connect(bool(buffers))
        contents = Contents(buffers)
        self._broadcast("buffers", contents, root, self._buffer_layout, buffers if keep_own else ())
        self._buffer_layout, self.owes_broadcast = contents.layout, False
        self._broadcasts += 1
        self._collectives_at_broadcast = self._count_collectives()

    def broadcast_unnamed(self, tensors: Sequence[Tensor], root: int) -> None:
        contents = Contents({f"tensor {number}": tensor for number, tensor in enumerate(tensors)})
        self._broadcast("buffers", contents, root, agreed=contents.layout)

    def _broadcast(
        self, what: str, contents: Contents, root: int, agreed: Layout | None, kept: Collection[str] = ()
    ) -> None:
        """`agreed` is the layout that all ranks had in the last such broadcast."""
        is_root = root == self._group.rank()
        sizes = self._compare(what, contents, root, agreed)
        parts = contents.to_send() if is_root else contents.to_receive(sizes, kept)
        self._move(what, parts, root)
        contents.finish()

    def _compare(self, what: str, contents: Contents, root: int, agreed: Layout | None) -> SparseSizes:
        """Returns the sizes of the root's sparse tensors. Dense ones that are laid out as before need no exchange."""
        layout, sizes = contents.layout, contents.sparse_sizes()
        is_new = agreed is None or [*layout.items()] != [*agreed.items()]
        if not is_new and not sizes:
            return sizes
        name = f"broadcast of {what}"
        if is_new and agreed is not None:
            # Ranks without this change are in another collective, and the error about that shows both names.
            name += f" after {describe_changes(agreed, layout)}"
        own = [sizes, layout, unset_buffers(self._module)] if is_new else [sizes, {}, []]
        all_sizes, layouts, unset = zip(
            *map(json.loads, self._reducer.native.gather(name, json.dumps(own))), strict=True
        )
        for rank in range(1, len(layouts)):
            check_layout(what, layouts[0], layouts[rank], rank, {*unset[0], *unset[rank]})
        root_sizes: SparseSizes = all_sizes[root]
        return root_sizes

    def _move(self, what: str, parts: Sequence[Part], root: int) -> None:
        native, devices = self._reducer.native, self._reducer.devices
        by_device: dict[cuda.Device | None, list[Tensor]] = {device: [] for device in [None, *devices]}
        for tensor, device in parts:
            # A device without parameters has no communicator, so its tensors go through main memory.
            by_device[device if device in by_device else None].append(tensor)
        for device, those in by_device.items():
            staging, is_root = Staging(on_cpu=device is None), root == self._group.rank()
            plain = [to_send(each, staging.on_cpu) if is_root else staging.to_receive(each) for each in those]
            if device is not None:
                self._move_on_device(what, root, devices.index(device), plain)
            elif plain or not devices:
                native.broadcast(what, root, plain)
            staging.copy_back()

    def _move_on_device(self, what: str, root: int, number: int, tensors: Sequence[Tensor]) -> None:
        try:
            self._reducer.native.broadcast_on_device(what, root, number, tensors)
        except dist.DistBackendError as error:
            raise_if_buffers_differ(self._reducer.native, error)
            raise

    # Evaluation

    def note_versions(self, buffers: Mapping[str, Tensor]) -> None:
        """After a synchronised forward. Later writes to the buffers are the user's own."""
        self._earlier_versions = self._versions
        self._versions = {name: (buffer, _version(buffer)) for name, buffer in buffers.items()}

    def _count_writes(self, name: str, buffer: Tensor) -> int:
        noted, version = self._versions.get(name, (None, 0))
        return _version(buffer) - version if buffer is noted else _version(buffer) + 1

    def share_for_evaluation(self, buffers: Mapping[str, Tensor]) -> None:
        """Gives this rank the buffers of rank 0, which waits only for ranks that are known to evaluate too."""
        if self._snapshots is not None and self._group.size() > 1 and self._use_snapshot(self._snapshots, buffers):
            self.owes_broadcast = True
        else:
            self.broadcast_buffers(buffers, root=0)

    def continue_evaluation(self, buffers: Callable[[], Mapping[str, Tensor]]) -> None:
        """For a forward under `no_grad` that follows another, which may be the first of the other ranks."""
        if self._snapshots is not None and self.owes_broadcast and self._group.rank() == 0:
            self._snapshots.renew(self._collectives_since_broadcast(), lambda: self._take_snapshot(buffers()))

    def _count_collectives(self) -> int:
        return sum(count_collectives(group) for group in {self._group, dist.group.WORLD} if group is not None)

    def _collectives_since_broadcast(self) -> int:
        return self._count_collectives() - self._collectives_at_broadcast

    def _use_snapshot(self, snapshots: Snapshots, buffers: Mapping[str, Tensor]) -> bool:
        now = (self._reducer.steps.finished, self._broadcasts)
        self._last_evaluation = (*now, self._last_evaluation[2] + 1 if now == self._last_evaluation[:2] else 0)
        evaluation, collectives = "-".join(map(str, self._last_evaluation)), self._collectives_since_broadcast()
        take_own = functools.partial(self._take_snapshot, buffers)
        if self._group.rank() == 0:
            return snapshots.offer(evaluation, self._reducer.steps.finished, collectives, take_own)
        try:
            return snapshots.take(
                evaluation, collectives, functools.partial(self._apply_snapshot, buffers=buffers), take_own
            )
        except dist.DistError as error:
            # Rank 0 may serve the store, and may have ended its last evaluation and exited.
            if (name := self._find_own_buffer(buffers)) is not None:
                raise RuntimeError(
                    f"this rank would evaluate with its own {name}, since rank 0's buffers cannot be read: {error}. If "
                    f"rank 0 has exited, end the script with torch.distributed.barrier()"
                ) from error
            return True

    def _find_own_buffer(self, buffers: Mapping[str, Tensor]) -> str | None:
        """One that the last training forward has written, and which the script has not loaded since."""
        layers = (layer for layer in self._module.modules() if isinstance(layer, nn.SyncBatchNorm))
        kept_equal = {buffer for layer in layers for buffer in layer.buffers()}
        for name, (buffer, version) in self._versions.items():
            earlier, earlier_version = self._earlier_versions.get(name, (None, 0))
            was_written = earlier is not buffer or earlier_version != version
            if (
                was_written
                and buffer not in kept_equal
                and name in buffers
                and not self._count_writes(name, buffers[name])
            ):
                return name
        return None

    def _take_snapshot(self, buffers: Mapping[str, Tensor]) -> Snapshot:
        contents = Contents(buffers)
        writes = [self._count_writes(*each) for each in buffers.items()]
        description = [contents.layout, unset_buffers(self._module), contents.sparse_sizes(), writes]
        return Snapshot(description, to_bytes([tensor for tensor, _ in contents.to_send()]))

    def _apply_snapshot(self, snapshot: Snapshot, buffers: Mapping[str, Tensor]) -> None:
        layout, unset, sizes, writes = snapshot.description
        contents = Contents(buffers)
        check_layout("buffers", layout, contents.layout, self._group.rank(), {*unset, *unset_buffers(self._module)})
        # The snapshot may be from an evaluation of rank 0 alone, since which all ranks have loaded a checkpoint.
        pairs = zip(buffers.items(), writes, strict=True)
        newer = {name for (name, buffer), count in pairs if self._count_writes(name, buffer) > count}
        fill_from_bytes([tensor for tensor, _ in contents.to_receive(sizes, newer)], snapshot.data)
        contents.finish()
