"""Under a sum recipe, what an earlier step left in `.grad` is counted once."""

import concurrent.futures
import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from bucketline import DistributedDataParallel, Policy
from bucketline._ddp.earlier_totals import EarlierTotals
from dashboard_client import Client, policy
from ranks import TEST_GUESTS, cases_on_ranks
from reference import Branches, Custom, Tagger, Twins, batch, inner, net_loss, small_net, tagger_loss, wide_net

SUM = Policy(TEST_GUESTS / "recipe.wasm", total="sum")


def play(twins, loss, script):
    """Each word of `script` is done to both models. They must agree after every synchronised backward."""
    for word in script.split():
        if word in ("none", "zeros"):
            twins.zero_grad(set_to_none=word == "none")
        elif word == "halve":
            for parameter in [*twins.model.parameters(), *twins.reference.parameters()]:
                parameter.grad.mul_(0.5)
        else:
            with twins.wrapped.no_sync() if word == "local" else contextlib.nullcontext():
                loss(twins.wrapped, twins.me.rank, twins.batches).backward()
            for rank in range(twins.me.size):
                loss(twins.reference, rank, twins.batches).backward()
            twins.batches += 1
            if word == "sync":
                twins.check()


EVERY_ORDER = (
    "sync sync sync halve sync local local sync zeros sync zeros local sync none sync sync "
    "local zeros sync local zeros local sync local none local sync"
)


@cases_on_ranks()
class TestSums:
    def test_dense_gradients(me):
        for view in (False, True):
            play(Twins(me, wide_net(), reduction=SUM, gradient_as_bucket_view=view), net_loss, EVERY_ORDER)

    def test_sparse_gradients(me):
        play(Twins(me, Tagger(), reduction=SUM), tagger_loss, EVERY_ORDER)

    def test_parameters_that_some_or_all_ranks_leave_unused(me):
        def loss(model, rank, number):
            return model(batch(rank, number), [0, 1, 2] if number == 0 else [int(rank == number % 3)])

        twins = Twins(me, Branches(small_net(), wide_net(), small_net()), reduction=SUM)
        play(twins, loss, "sync sync local sync sync")

    def test_a_gradient_arrives_before_backward_reaches_the_output(me):
        def loss(model, rank, number):
            return net_loss(model, rank, number) + inner(model).extra.square().sum() * rank

        model = Custom(lambda self, x: self.net(x), net=small_net(), extra=nn.Parameter(torch.randn(3)))
        play(Twins(me, model, reduction=SUM), loss, "sync sync local sync")

    def test_a_gradient_that_the_user_assigns_is_the_ranks_own(me):
        wrapped = DistributedDataParallel(layer := nn.Linear(1, 1), reduction=SUM)
        wrapped(torch.ones(1)).backward()
        layer.bias.grad = torch.tensor([10.0 * me.rank])
        wrapped(torch.ones(1)).backward()
        assert (layer.weight.grad.item(), layer.bias.grad.item()) == (6, 33)

    def test_after_ranks_have_joined(me):
        wrapped = DistributedDataParallel(layer := nn.Linear(1, 1), reduction=SUM)
        with wrapped.join():
            for _ in range(1 + me.rank):
                wrapped(torch.ones(1)).backward()
        assert layer.bias.grad.item() == [3, 5, 6][me.rank]

    def test_after_a_backward_that_raised(me):
        def fail(_):
            if me.rank == 1:
                raise ValueError

        twins = Twins(me, small_net(), reduction=SUM)
        play(twins, net_loss, "sync")
        with twins.model[0].weight.register_hook(fail), pytest.raises((ValueError, dist.DistBackendError)):
            net_loss(twins.wrapped, me.rank, 0).backward()
        play(twins, net_loss, "zeros sync sync")

    def test_a_change_of_policy_between_two_backwards(me):
        twins = Twins(me, small_net())
        twins.backward(net_loss)
        twins.wrapped.set_policy(reduction=SUM)
        play(twins, net_loss, "sync sync")
        twins.wrapped.set_policy(reduction="mean")
        twins.backward(net_loss)
        twins.check()

    def test_a_swap_over_http(me):
        wrapped = DistributedDataParallel(layer := nn.Linear(1, 1), dashboard="127.0.0.1:0" if me.rank == 0 else False)
        wrapped(torch.ones(1)).backward()
        if me.rank == 0:
            client = Client(wrapped.dashboard_url)
            client.upload("recipe", TEST_GUESTS / "recipe.wasm")
            swap = concurrent.futures.ThreadPoolExecutor().submit(client.swap, reduction=policy("recipe", total="sum"))
        while wrapped.plan().reduction == "mean":
            wrapped(torch.ones(1)).backward()
        before = layer.bias.grad.item()
        wrapped(torch.ones(1)).backward()
        assert layer.bias.grad.item() == before + me.size
        if me.rank == 0:
            swap.result()

    def test_the_default_mean_does_none_of_this(me):
        with mock.patch.object(EarlierTotals, "follow") as follow:
            Twins(me, small_net()).train(net_loss)
        follow.assert_not_called()
