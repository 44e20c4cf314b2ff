"""Buckets are launched during backward, and in one order with backward's own collectives on all ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketline
from card import DEVICE, SEVERAL, cases_on_cards, claim, needs_the_stand_in
from reference import ONE_EACH

LAYERS = 6
SYNC = "a collective"


class Communicates(torch.autograd.Function):
    @staticmethod
    def forward(context, x, chain):
        context.chain = chain
        if chain.communicates_in_forward:
            dist.all_reduce(torch.ones(1, device=DEVICE))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.chain.note_launches()
        dist.all_reduce(torch.ones(1, device=DEVICE))
        return gradient, None


class Chain(nn.Module):
    """Adds its weights in the order of a route, so that each one's gradient is its rank's factor."""

    def __init__(self, me, communicates_in_forward=False, checkpoints=False):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(4, device=DEVICE) for _ in range(LAYERS))
        self.stand_in, self.launches = claim(me), []
        self.communicates_in_forward, self.checkpoints = communicates_in_forward, checkpoints

    def note_launches(self, *_):
        self.launches.append(self.stand_in.count("nccl calls") if self.stand_in else 0)

    def forward(self, route, x=None):
        if x is None:
            x = torch.zeros(4, device=DEVICE, requires_grad=True).clone()
        # The last of this model's backward.
        x.register_hook(self.note_launches)
        for stop in route:
            if stop == SYNC:
                x = Communicates.apply(x, self)
            elif self.checkpoints:
                x = checkpoint(lambda x, stop=stop: x + self.weights[stop], x, use_reentrant=True)
            else:
                x = x + self.weights[stop]
        return x.clone()


def wrap(chain, **options):
    return bucketline.DistributedDataParallel(chain, bucket_cap_mb=ONE_EACH, **options)


def assert_means(me, chain, route_of):
    for at, weight in enumerate(chain.weights):
        users = [rank + 1 for rank in range(me.size) if at in route_of(rank)]
        assert (weight.grad is None) == (not users)
        if users:
            torch.testing.assert_close(weight.grad, torch.full_like(weight, sum(users) / me.size))


def step(me, wrapped, route_of):
    """How many buckets had been launched at each of backward's collectives, and at its end."""
    chain = wrapped.module
    chain.zero_grad()
    loss = wrapped(route_of(me.rank)).sum() * (me.rank + 1)
    chain.launches.clear()
    chain.note_launches()
    loss.backward()
    assert_means(me, chain, route_of)
    first, *later = chain.launches
    return [count - first - own for own, count in enumerate(later)]


def assert_same_on_all_ranks(launches):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, launches)
    assert all(other == launches for other in everyone), everyone


def whole(_):
    return [0, 1, SYNC, 2, 3, SYNC, 4, 5]


def with_gaps(rank):
    return [0, 1, SYNC, 2, *([3] if rank == 0 else []), SYNC, 4, 5]


def in_another_order(rank):
    return [0, 1, SYNC, 2, 3, SYNC, 4, 5] if rank else [4, 5, SYNC, 2, 3, SYNC, 0, 1]


@cases_on_cards(SEVERAL)
class TestResults:
    def test_whatever_the_ranks_routes(me):
        for options in [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}]:
            for chain in (Chain(me), Chain(me, communicates_in_forward=True), Chain(me, checkpoints=True)):
                wrapped = wrap(chain, **options)
                for route_of in (whole, whole, with_gaps, whole, with_gaps):
                    step(me, wrapped, route_of)
            wrapped = wrap(Chain(me), **options)
            for route_of in (in_another_order, whole, with_gaps, in_another_order):
                step(me, wrapped, route_of)

    def test_gradients_that_come_although_backward_was_not_seen_to_reach_them(me):
        for options in [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}]:
            wrapped = wrap(Chain(me), **options)
            for number in range(5):
                wrapped.module.checkpoints = number >= 2
                step(me, wrapped, lambda _: range(LAYERS))


@needs_the_stand_in
@cases_on_cards(3)
class TestLaunches:
    def test_unused_parameters_hold_no_bucket_back(me):
        for options in [{}, {"find_unused_parameters": True}]:
            wrapped = wrap(Chain(me), **options)
            step(me, wrapped, lambda _: range(LAYERS))
            assert step(me, wrapped, lambda _: range(LAYERS)) == [LAYERS]
            assert step(me, wrapped, lambda rank: [0, 1 + rank]) == [LAYERS]

    def test_buckets_go_between_the_collectives_of_backward(me):
        for options in [{}, {"find_unused_parameters": True}, {"static_graph": True}]:
            wrapped = wrap(Chain(me), **options)
            step(me, wrapped, whole)
            assert step(me, wrapped, whole) == [2, 4, 6]

    def test_only_a_bucket_that_differs_between_ranks_waits_for_the_end(me):
        wrapped = wrap(Chain(me))
        step(me, wrapped, whole)
        assert step(me, wrapped, with_gaps) == [2, 3, 5]
        assert step(me, wrapped, whole) == [2, 4, 6]

    def test_the_exchanges_for_that_do_not_grow_with_the_buckets(me):
        wrapped = wrap(Chain(me))
        step(me, wrapped, whole)
        before = wrapped.reducer.native.count_exchanges()
        step(me, wrapped, whole)
        assert wrapped.reducer.native.count_exchanges() - before == 2

    def test_ranks_that_reach_their_parameters_in_different_orders_launch_nothing_early(me):
        wrapped = wrap(Chain(me))
        for _ in range(3):
            assert step(me, wrapped, in_another_order) == [0, 0, 0]

    def test_collectives_that_start_later_in_a_run(me):
        wrapped = wrap(Chain(me, communicates_in_forward=True))
        for _ in range(2):
            step(me, wrapped, lambda _: range(LAYERS))
        launches = [step(me, wrapped, with_gaps) for _ in range(3)]
        assert launches[-1] == [2, 3, 5]
        assert_same_on_all_ranks(launches)

    def test_reentrant_checkpoints_overlap_unless_they_could_hide_a_difference(me):
        for route_of, options, expected in [
            (lambda _: range(LAYERS), {}, [LAYERS]),
            (with_gaps, {}, [0, 0, 0]),
            (whole, {"static_graph": True}, [2, 4, 6]),
        ]:
            wrapped = wrap(Chain(me, checkpoints=True), **options)
            assert [step(me, wrapped, route_of) for _ in range(3)][-1] == expected

    def test_of_two_models_in_one_backward_the_first_overlaps(me):
        def route_of(rank):
            return [0, 1 + rank]

        first, second = wrap(Chain(me)), wrap(Chain(me))
        for _ in range(3):
            first.zero_grad()
            second.zero_grad()
            loss = second(route_of(me.rank), first(route_of(me.rank))).sum() * (me.rank + 1)
            before = claim(me).count("nccl calls")
            loss.backward()
            assert_means(me, first.module, route_of)
            assert_means(me, second.module, route_of)
        assert first.module.launches[-1] - before == 1 + me.size
