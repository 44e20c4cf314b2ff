"""A backend's all-reduce as a peer. The values are small whole numbers, whose sum is the same in any order."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .catalogue import Dense, Sparse
from .data import lookups, seeded
from .timing import Peer

_ROW_WIDTH = 64

Groups = Mapping[str, dist.ProcessGroup]


def dense_peers(work: Dense, groups: Groups, device: torch.device) -> list[Peer]:
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = torch.randint(-8, 9, (work.bytes // 4,), generator=seeded(0), dtype=torch.int8).to(device)
    # It holds zeros while it is timed, as any other sum would grow to infinity.
    tensor = torch.zeros(len(pattern), device=device)

    def peer(name: str) -> Peer:
        def act() -> None:
            dist.all_reduce(tensor, group=groups[name])

        def is_right() -> bool:
            tensor.copy_(pattern).mul_(rank + 1)
            act()
            error = tensor.sub_(pattern.float(), alpha=size * (size + 1) // 2).any()
            tensor.zero_()
            return not error

        return Peer(name, act, is_right)

    return [peer(name) for name in groups]


def sparse_peers(work: Sparse, groups: Groups, device: torch.device) -> list[Peer]:
    def drawn(rank: int) -> tuple[Tensor, Tensor]:
        generator = seeded(rank)
        rows = lookups(work.lookups, work.rows, work.skewed, generator)
        return rows, torch.randint(1, 4, rows.shape, generator=generator).float()

    def values_of(weights: Tensor) -> Tensor:
        # Powers of two, so that the products are exact.
        return torch.outer(weights, 2.0 ** (torch.arange(_ROW_WIDTH) % 7)).to(device)

    totals = torch.zeros(work.rows)
    for rank in range(dist.get_world_size()):
        totals.index_add_(0, *drawn(rank))
    touched = totals.nonzero().flatten()
    rows, weights = drawn(dist.get_rank())
    indices, values = rows[None].to(device), values_of(weights)

    def peer(name: str) -> Peer:
        def act() -> Tensor:
            # The result replaces a sparse tensor's parts. If it overwrote them, the check after the warm-up would fail.
            tensor = torch.sparse_coo_tensor(indices, values, (work.rows, _ROW_WIDTH), check_invariants=False)
            dist.all_reduce(tensor, group=groups[name])
            return tensor

        def is_right() -> bool:
            result = act().coalesce()
            return result.indices()[0].cpu().equal(touched) and result.values().equal(values_of(totals[touched]))

        return Peer(name, act, is_right)

    # PyTorch's builds of NCCL take no sparse tensors.
    return [peer(name) for name in groups if name != "nccl"]
