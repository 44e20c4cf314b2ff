"""Collectives that use each other's results before anything has waited for them. Each takes a rank and a device."""

import time

import torch
import torch.distributed as dist


def late(me):
    """So that on the other ranks the first call is still running when they make the second."""
    time.sleep(0.05 * (me.rank == 1))


def views_of_one_tensor(me, device):
    forms = [lambda grid: grid, torch.t, lambda grid: grid[:, ::2]]
    for first in forms:
        for second in forms:
            for is_background in (False, True):
                grid, expected = torch.ones(2, 3, device=device), torch.ones(2, 3, device=device)
                late(me)
                works = [
                    dist.all_reduce(first(grid), async_op=True),
                    dist.all_reduce(second(grid), async_op=is_background),
                ]
                for work in filter(None, reversed(works)):
                    work.wait()
                first(expected).mul_(me.size)
                second(expected).mul_(me.size)
                assert grid.equal(expected)


def a_sparse_tensor_twice(me, device):
    for dtype in (torch.float32, torch.int64):
        tensor = torch.eye(me.size + 1, dtype=dtype, device=device)[me.rank].to_sparse()
        late(me)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        assert all(work.wait() for work in reversed(works))
        assert tensor.to_dense().tolist() == [me.size] * me.size + [0]


def a_result_as_an_input(me, device):
    def gather(tensor):
        dist.all_gather_into_tensor(gathered := tensor.new_empty(me.size * 3, 2), tensor)
        return gathered

    def broadcast(tensor):
        dist.broadcast(tensor, 0)
        return tensor

    def exchange(tensor):
        dist.all_to_all(parts := [tensor.new_empty(3, 2) for _ in range(me.size)], [tensor] * me.size)
        return torch.cat(parts)

    def scatter_a_multiple(tensor):
        dist.reduce_scatter(part := tensor.new_empty(3, 2), [tensor] * me.size, dist._make_nccl_premul_sum(2.0))
        return part / (2 * me.size)

    for use in (gather, broadcast, exchange, scatter_a_multiple):
        tensor = torch.ones(2, 3, device=device).t()
        late(me)
        dist.all_reduce(tensor, async_op=True)
        assert use(tensor).eq(me.size).all(), use.__name__


def a_blocking_call_on_another_tensor(me, device):
    for other in (torch.ones(1, device=device), torch.ones(1, device=device).to_sparse()):
        tensor = torch.ones(2, 3, device=device).t()
        dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(other)
        assert tensor.eq(me.size).all()


CHAINS = [views_of_one_tensor, a_sparse_tensor_twice, a_result_as_an_input, a_blocking_call_on_another_tensor]
