"""Gradients that lie in the last bucket during backward: they stay local until it has ended well on every rank."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel
from ranks import cases_on_ranks
from reference import Custom, Twins, assert_gradients_match, batch, net_loss, tokens

ONE_BUCKET = {"bucket_cap_mb": 1000}


def large_net():
    """Large enough for its biases to move into the bucket too."""
    return nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))


def local_twin(model, rank, number, loss=net_loss):
    """A copy of the unwrapped `model`, with the gradients of one rank."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    loss(twin, rank, number).backward()
    return twin


@cases_on_ranks()
class TestHeldBucket:
    def test_autograds_tensor_is_freed_during_backward_and_the_gradient_stays_local(me):
        twins = Twins(me, large_net(), **ONE_BUCKET).train(net_loss, steps=2)
        expected, made, seen = local_twin(twins.reference, me.rank, twins.batches), [], []
        twins.model[2].weight.register_post_accumulate_grad_hook(lambda each: made.append(weakref.ref(each.grad)))
        twins.model[0].weight.register_hook(lambda _: seen.extend([made[0](), twins.model[2].weight.grad.clone()]))
        twins.train(net_loss, steps=1)
        assert seen[0] is None
        assert torch.equal(seen[1], expected[2].weight.grad)

    def test_another_ranks_failure_after_its_last_gradient_leaves_all_local(me):
        twins = Twins(me, large_net(), **ONE_BUCKET).train(net_loss, steps=2)
        twins.zero_grad()
        inputs = batch(me.rank, 0).requires_grad_()
        early = inputs.clone()
        if me.rank == 1:
            early.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError if me.rank == 1 else RuntimeError):
            twins.wrapped(early.clone()).sin().mean().backward()
        dist.barrier()
        assert_gradients_match(twins.model, local_twin(twins.reference, me.rank, 0), tolerance=0)
        twins.train(net_loss, steps=2)

    def test_a_bad_sparse_gradient_leaves_the_dense_ones_local(me):
        def forward(model, rank, number):
            return net_loss(model.net, rank, number) + model.table(tokens(rank, number)).sum()

        def loss(model, rank, number):
            return model(rank, number)

        model = Custom(forward, net=large_net(), table=nn.Embedding(20, 6, sparse=True))
        twins = Twins(me, model, **ONE_BUCKET).train(loss, steps=2)
        assert twins.wrapped.plan().buckets[-1].layout == "dense"
        twins.zero_grad()
        bad = torch.sparse_coo_tensor([[99]], torch.ones(1, 6), (20, 6), check_invariants=False)
        hook = model.table.weight.register_hook(lambda grad: bad if me.rank == 2 else grad)
        with pytest.raises(RuntimeError, match="index 99"):
            loss(twins.wrapped, me.rank, 0).backward()
        assert_gradients_match(model.net, local_twin(twins.reference, me.rank, 0, loss).net, tolerance=0)
        hook.remove()
        twins.train(loss, steps=2)

    def test_a_gradient_that_arrives_again_on_one_rank_gives_the_bits_of_the_first_step(me):
        def forward(model, times):
            x = model.net[0](batch(me.rank, 0))
            for _ in range(times):
                x = checkpoint(model.net[1:3], x, use_reentrant=True)
            return model.net[3:](x).sin().mean()

        model = Custom(forward, net=large_net())
        fresh, settled = (DistributedDataParallel(copy.deepcopy(model), **ONE_BUCKET) for _ in range(2))
        for _ in range(2):
            settled(1).backward()
            settled.zero_grad()
        for wrapped in (fresh, settled):
            wrapped(1 + me.rank).backward()
        assert_gradients_match(settled, fresh, tolerance=0)

    def test_a_gradient_keeps_its_history_under_create_graph(me):
        twins = Twins(me, large_net(), **ONE_BUCKET).train(net_loss, steps=2)
        twins.zero_grad()
        with pytest.warns(UserWarning, match="create_graph"):
            net_loss(twins.wrapped, me.rank, 0).backward(create_graph=True)
        assert twins.model[2].weight.grad.requires_grad

    def test_two_wrappers_of_one_parameter_each_reduce_the_local_gradient(me):
        model = large_net()
        reference = copy.deepcopy(model)
        first, second = (DistributedDataParallel(model, **ONE_BUCKET) for _ in range(2))
        for number in range(3):
            model.zero_grad()
            reference.zero_grad()
            (net_loss(first, me.rank, number) + net_loss(second, me.rank, -number)).backward()
            for rank in range(me.size):
                ((net_loss(reference, rank, number) + net_loss(reference, rank, -number)) / me.size).backward()
            assert_gradients_match(model, reference)

    def test_a_layer_that_one_rank_leaves_out_gets_nothing_of_an_earlier_step(me):
        def loss(model, rank, number):
            return model(batch(rank, number), number % me.size != rank and number != 4).sin().mean()

        def forward(model, x, is_whole):
            return model.net(x) if is_whole else model.net[0](x)

        Twins(me, Custom(forward, net=large_net()), **ONE_BUCKET).train(loss, steps=6)
