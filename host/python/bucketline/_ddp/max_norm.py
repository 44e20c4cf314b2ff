"""Keeps tables with `max_norm` equal on all ranks, whose forwards rescale only the rows that they look up.

Each rank notes its lookups, and at the end of a step repeats those of the others. Rescaling a row a second time can
change its bits again, so lookups are counted.
"""

import base64
import json
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._backend.tensors import fill_from_bytes, to_bytes
from .declared import shared_parameters
from .fingerprint import fingerprint, first_difference

_Layer = nn.Embedding | nn.EmbeddingBag
# A layer's `max_norm` and `norm_type`.
_Limit = tuple[float, float]

# Counting makes the host wait for a device, so it is put off. But an evaluation may have any number of lookups.
_MOST_UNCOUNTED = 64
# A bag may look up far more rows than a copy should hold.
_MOST_ROWS_WATCHED = 4096


def tables_with_max_norm(module: nn.Module, ignored: Collection[str]) -> dict[nn.Parameter, list[_Layer]]:
    """Each table with the layers that rescale it. The ranks' copies differ from a lookup until its step has ended."""
    layers = [layer for layer in module.modules() if isinstance(layer, _Layer) and layer.max_norm is not None]
    shared = set(shared_parameters(module, ignored).values()) if layers else set()
    tables: dict[nn.Parameter, list[_Layer]] = {}
    for layer in layers:
        if (weight := layer._parameters.get("weight")) in shared:
            tables.setdefault(weight, []).append(layer)
    return tables


@dataclass(frozen=True)
class _Counts:
    """Distinct rows, and the number of lookups that had each. Both are on the CPU."""

    rows: Tensor
    lookups: Tensor

    @classmethod
    def sum(cls, parts: Sequence["_Counts"]) -> "_Counts":
        rows, places = torch.cat([part.rows for part in parts]).unique(return_inverse=True)
        return cls(rows, torch.zeros_like(rows).index_add_(0, places, torch.cat([part.lookups for part in parts])))

    def without(self, rows: Tensor) -> "_Counts":
        return self._where(~torch.isin(self.rows, rows))

    def among(self, rows: Tensor) -> "_Counts":
        return self._where(torch.isin(self.rows, rows))

    def _where(self, stays: Tensor) -> "_Counts":
        return _Counts(self.rows[stays], self.lookups[stays])

    def encode(self) -> list[Any]:
        return [len(self.rows), base64.b64encode(to_bytes([self.rows, self.lookups])).decode()]

    @classmethod
    def decode(cls, length: int, text: str) -> "_Counts":
        both = torch.empty(2, length, dtype=torch.int64, device="cpu")
        fill_from_bytes([both], base64.b64decode(text))
        return cls(both[0], both[1])


def _bits(rows: Tensor) -> Tensor:
    """Unlike its value, the bits of a NaN equal themselves."""
    return rows.contiguous().view(torch.uint8)


class _Table:
    """One rank's lookups in a table since the last step."""

    def __init__(self, name: str, weight: Tensor) -> None:
        self.name, self.weight = name, weight
        # By how much the layers' lookups have raised the table's version, in all.
        self._versions_by_lookups = self._version_before_lookup = 0
        self._before: Tensor | None = None
        self.forget()

    def forget(self) -> None:
        self._counts: dict[_Limit, _Counts] = {}
        # Lookups in their order. A tensor among them tells whether the table was written at that point.
        self._uncounted: list[tuple[_Limit, Tensor] | Tensor] = []
        self._last_seen: tuple[Tensor, Tensor, int] | None = None
        self._was_written = False

    @property
    def other_writes(self) -> int:
        return self.weight._version - self._versions_by_lookups

    def before_lookup(self, shows_rows: bool) -> None:
        self._note_writes()
        self._version_before_lookup = self.weight._version
        self._before = None if shows_rows else self.weight.data.clone()

    def after_lookup(self, limit: _Limit, ids: Tensor | None) -> None:
        self._versions_by_lookups += self.weight._version - self._version_before_lookup
        if self._before is not None:
            ids, self._before = (_bits(self._before) != _bits(self.weight.data)).any(1).nonzero(), None
        if ids is not None and ids.numel():
            ids = ids.to(self.weight.device, torch.int64, copy=True).flatten()
            self._uncounted.append((limit, ids))
            watched = ids[:_MOST_ROWS_WATCHED]
            self._last_seen = (watched, self.weight.data[watched], self.weight._version)
        elif self._last_seen:
            self._last_seen = (*self._last_seen[:2], self.weight._version)
        if len(self._uncounted) > _MOST_UNCOUNTED:
            self._count()

    def after_failed_lookup(self, limit: _Limit, ids: Tensor | None) -> None:
        """Any of its rows may have been rescaled before a bad one was met, so they are sent as they are."""
        rows = len(self.weight)
        self.after_lookup(limit, None if ids is None else ids[(ids >= -rows) & (ids < rows)] % rows)
        self._uncounted.append(torch.tensor(True))

    def _note_writes(self) -> None:
        """Looks for an optimizer's step or a loaded checkpoint since the last lookup. Not all change the version."""
        if self._last_seen:
            ids, values, version = self._last_seen
            differs = (_bits(self.weight.data[ids]) != _bits(values)).any()
            self._uncounted.append(differs | (self.weight._version != version))

    def _count(self) -> None:
        parts = {limit: [counts] for limit, counts in self._counts.items()}
        for entry in self._uncounted:
            if not isinstance(entry, Tensor):
                rows = entry[1].unique().cpu()
                parts.setdefault(entry[0], []).append(_Counts(rows, torch.ones_like(rows)))
            elif entry.item():
                # The earlier lookups met other values, so repeating them would be wrong. Their rows are sent instead.
                self._was_written = True
                parts = {
                    limit: [_Counts(part.rows, torch.zeros_like(part.rows)) for part in those]
                    for limit, those in parts.items()
                }
        self._counts, self._uncounted = {limit: _Counts.sum(those) for limit, those in parts.items()}, []

    def report(self) -> list[Any]:
        self._note_writes()
        self._count()
        return [self._was_written, [[limit, counts.encode()] for limit, counts in self._counts.items()]]

    def apply(self, native: _native.Reducer, own_rank: int, reports: Sequence[Any]) -> None:
        """Takes every rank's report."""
        counts = [{(*limit,): _Counts.decode(*encoded) for limit, encoded in entries} for _, entries in reports]
        # With several limits the order of lookups matters, and a rank has already made its own.
        has_one_limit = len({limit for each in counts for limit in each}) == 1
        # The rows that some rank has sent, and those that each one has. Their values include the sender's lookups.
        sent = torch.empty(0, dtype=torch.int64, device="cpu")
        included = [sent] * len(counts)
        for rank, (was_written, _) in enumerate(reports):
            if counts[rank] and (was_written or not has_one_limit):
                included[rank] = _Counts.sum([*counts[rank].values()]).without(sent).rows
                self._broadcast_rows(native, rank, included[rank])
                sent = torch.cat([sent, included[rank]])
        for rank, by_limit in enumerate(counts):
            for limit, each in by_limit.items():
                missing = each.without(included[rank])
                self._rescale(limit, missing.among(sent) if rank == own_rank else missing)

    def _broadcast_rows(self, native: _native.Reducer, root: int, rows: Tensor) -> None:
        rows = rows.to(self.weight.device)
        values = self.weight.data[rows].cpu().contiguous()
        native.broadcast("rows of a table with max_norm", root, [values])
        self.weight.data[rows] = values.to(self.weight.device)

    def _rescale(self, limit: _Limit, counts: _Counts) -> None:
        # Through `.data`, as a graph that is kept for another backward may have saved the table.
        table = self.weight.data
        rows, left = counts.rows.to(table.device), counts.lookups.to(table.device)
        while len(rows := rows[left > 0]):
            left, before = left[left > 0], table[rows]
            torch.embedding_renorm_(table, rows, *limit)
            # A row that has stopped changing is done.
            left = (left - 1) * (_bits(table[rows]) != _bits(before)).any(1)


# The hooks are plain functions that find their tables here, so that a layer can still be copied and pickled.
_WATCHERS: "weakref.WeakKeyDictionary[nn.Module, list[_Table]]" = weakref.WeakKeyDictionary()


def _shows_rows(layer: nn.Module) -> bool:
    """A subclass's own forward may look up other rows than those in its input."""
    return type(layer).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_lookup(layer: nn.Module, _: Any) -> None:
    for table in _WATCHERS.get(layer, ()):
        table.before_lookup(_shows_rows(layer))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_lookup(layer: _Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    ids = (args[0] if args else kwargs["input"]) if _shows_rows(layer) else None
    if ids is not None and ids.is_nested:
        ids = ids.values()
    if layer.max_norm is not None:
        for table in _WATCHERS.get(layer, ()):
            note = table.after_failed_lookup if output is None else table.after_lookup
            note((float(layer.max_norm), float(layer.norm_type)), ids)


def _watch(layer: _Layer, table: _Table) -> None:
    _WATCHERS.setdefault(layer, []).append(table)
    if _after_lookup not in layer._forward_hooks.values():
        layer.register_forward_pre_hook(_before_lookup)
        layer.register_forward_hook(_after_lookup, with_kwargs=True, always_call=True)


def _stop_watching(layer: _Layer, table: _Table) -> None:
    _WATCHERS[layer].remove(table)
    if not _WATCHERS[layer]:
        for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_before_lookup, _after_lookup)]:
                del hooks[key]
                layer._forward_hooks_with_kwargs.pop(key, None)
                layer._forward_hooks_always_called.pop(key, None)


class Lookups:
    """Watches a model's tables with `max_norm` for as long as it lives."""

    def __init__(self, module: nn.Module, ignored: Collection[str], rank: int) -> None:
        self._rank = rank
        self._tables: list[_Table] = []
        self._writes_before_forward: list[int] = []
        self._written_in_forward: set[int] = set()
        names = {weight: name for name, weight in shared_parameters(module, ignored).items()}
        for weight, layers in tables_with_max_norm(module, ignored).items():
            self._tables.append(table := _Table(names[weight], weight))
            for layer in layers:
                _watch(layer, table)
                weakref.finalize(self, _stop_watching, layer, table)

    def forward_began(self) -> None:
        self._writes_before_forward = [table.other_writes for table in self._tables]

    def forward_ended(self) -> None:
        """Notes the tables that the forward has written outside their layers, as `F.embedding(max_norm=)` does."""
        for number, before in enumerate(self._writes_before_forward):
            if self._tables[number].other_writes != before and self._tables[number].weight.requires_grad:
                self._written_in_forward.add(number)

    def repeat_on_all_ranks(self, native: _native.Reducer) -> None:
        """A collective, if the model has such tables."""
        if not self._tables:
            return
        own = [[table.report() for table in self._tables], [*self._written_in_forward]]
        answers = native.gather("lookups under max_norm", json.dumps(own))
        all_reports, written = zip(*map(json.loads, answers), strict=True)
        for table, *reports in zip(self._tables, *all_reports, strict=True):
            table.apply(native, self._rank, reports)
        self.forget()
        if numbers := set().union(*written):
            self._compare(native, numbers)

    def _compare(self, native: _native.Reducer, numbers: Collection[int]) -> None:
        """The usual comparison of the replicas leaves these tables out, since they differ between steps."""
        own = fingerprint({number: self._tables[number].weight for number in sorted(numbers)})
        first, *others = map(bytes.fromhex, native.gather("tables with max_norm", own.hex()))
        for rank, theirs in enumerate(others, 1):
            if (number := first_difference(first, theirs)) is not None:
                raise RuntimeError(
                    f"the replicas differ: {self._tables[number].name} is not the same on rank {rank} as on rank 0, "
                    f"after a forward wrote to it outside its layer, as F.embedding(max_norm=) does. Look rows up by "
                    f"calling the layer. If the ranks are meant to differ, wrap the model with check_replicas=False."
                )

    def forget(self) -> None:
        self._written_in_forward.clear()
        for table in self._tables:
            table.forget()
