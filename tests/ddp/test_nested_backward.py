"""Backward passes that run inside one outer backward are one step, however many each rank has."""

import pytest
import torch
import torch.distributed as dist

from ranks import cases_on_ranks
from reference import Twins, net_loss, wide_net


def from_a_leafs_hook(run):
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: run())
    (leaf * 1).backward()


def from_a_post_accumulate_hook(run):
    leaf = torch.ones((), requires_grad=True)
    leaf.register_post_accumulate_grad_hook(lambda _: run())
    leaf.backward()


def from_a_node_that_nothing_follows(run):
    middle = torch.ones((), requires_grad=True) * 2
    end = middle * 2
    end.grad_fn.register_prehook(lambda _: run())
    torch.autograd.grad(end, middle)


def two_levels_down(run):
    from_a_leafs_hook(lambda: from_a_post_accumulate_hook(run))


def pieces(model, rank, step, weight=1.0):
    @torch.enable_grad()
    def run():
        for piece in range(1 + (rank + step) % 3):
            (net_loss(model, rank, 10 * step + piece) * weight).backward()

    return run


def check_steps(me, twins, nest):
    for step in range(3):
        twins.zero_grad()
        nest(pieces(twins.wrapped, me.rank, step))
        for rank in range(me.size):
            pieces(twins.reference, rank, step, 1 / me.size)()
        twins.check()


@cases_on_ranks(timeout=20)
class TestNested:
    def test_uneven_pieces_are_one_step(me):
        for nest in (from_a_leafs_hook, from_a_post_accumulate_hook, from_a_node_that_nothing_follows, two_levels_down):
            twins = Twins(me, wide_net())
            check_steps(me, twins, nest)
            assert len(twins.wrapped.timings()) == 3

    def test_the_outer_backward_raises_between_pieces(me):
        def run():
            pieces(twins.wrapped, me.rank, 0)()
            if me.rank == 1:
                raise ValueError

        twins = Twins(me, wide_net())
        with pytest.raises(ValueError if me.rank == 1 else dist.DistBackendError):
            from_a_leafs_hook(run)
        check_steps(me, twins, from_a_leafs_hook)
