"""After an exception in backward, later steps are right; models that cannot be reduced are refused."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks
from reference import ONE_EACH, Custom, Tagger, Twins, batch, net_loss, small_net, tagger_loss, wide_net


class Planted(Exception):
    pass


class Trap(torch.autograd.Function):
    @staticmethod
    def forward(context, x, is_set):
        context.is_set = is_set
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if context.is_set:
            raise Planted
        return gradient, None


def trapped(self, x, place):
    def middle(x):
        return self.net[2:4](Trap.apply(x, place == "in a checkpoint"))

    x = self.net[:2](Trap.apply(x.requires_grad_(), place == "last"))
    x = checkpoint(middle, Trap.apply(x, place == "after a checkpoint"), use_reentrant=True)
    return Trap.apply(self.net[4](x), place == "first").sin().mean()


def trapped_loss(model, rank, number, place=None):
    return model(batch(rank, number), place)


def expect_failure(is_culprit):
    return pytest.raises(Planted) if is_culprit else pytest.raises(RuntimeError, match="backward raised on rank")


@cases_on_ranks()
class TestExceptionsInBackward:
    def test_at_any_point_on_any_ranks(me):
        for view in (False, True):
            model = Custom(trapped, net=wide_net())
            model.register_buffer("unchanging", torch.ones(2))
            twins = Twins(me, model, bucket_cap_mb=ONE_EACH, gradient_as_bucket_view=view)
            for culprits in ([1], [0, 1, 2], [0, 2]):
                for place in ("last", "first", "in a checkpoint", "after a checkpoint"):
                    with expect_failure(me.rank in culprits):
                        trapped_loss(twins.wrapped, me.rank, 0, place if me.rank in culprits else None).backward()
                    twins.train(trapped_loss, steps=2, set_to_none=place == "last")

    def test_the_others_hear_of_it_before_the_next_forward(me):
        twins = Twins(me, Tagger()).train(tagger_loss, steps=2)
        loss = tagger_loss(twins.wrapped, me.rank, 0)
        trap = twins.model.table.weight.register_hook(lambda grad: 1 / 0 if me.rank == 2 else grad)
        with pytest.raises(ZeroDivisionError if me.rank == 2 else RuntimeError):
            loss.backward(retain_graph=True)
        trap.remove()
        twins.zero_grad()
        loss.backward()
        (sum(tagger_loss(twins.reference, rank, 0) for rank in range(3)) / 3).backward()
        twins.check()

    def test_in_the_loss_or_under_no_sync(me):
        twins = Twins(me, Custom(trapped, net=wide_net()))
        with pytest.raises(Planted):
            Trap.apply(trapped_loss(twins.wrapped, me.rank, 0), True).backward()
        twins.train(trapped_loss, steps=2)
        with twins.wrapped.no_sync(), pytest.raises(Planted) if me.rank else contextlib.nullcontext():
            trapped_loss(twins.wrapped, me.rank, 0, "last" if me.rank else None).backward()
        twins.train(trapped_loss, steps=2)

    def test_between_a_checkpoint_around_the_wrapper_and_its_input(me):
        twins = Twins(me, small_net())
        x = Trap.apply(batch(me.rank, 0).requires_grad_(), False)
        loss = checkpoint(twins.wrapped, x, use_reentrant=True)
        loss.grad_fn.register_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.sum().backward()
        twins.train(net_loss, steps=2)

    def test_before_backward_has_reached_a_second_model(me):
        for order in (1, -1):
            twins = [Twins(me, model) for model in [nn.Linear(6, 6), small_net()][::order]][::order]
            for _ in range(2):
                hidden = Trap.apply(twins[0].wrapped(batch(me.rank, 0)), me.rank == 1)
                with expect_failure(me.rank == 1):
                    twins[1].wrapped(hidden).sum().backward()
                for each in twins:
                    each.train(net_loss, steps=1)


@cases_on_ranks()
class TestRefusedModels:
    def test_models_that_differ_between_ranks(me):
        odd = me.rank == 2
        with_buffer = nn.Linear(2, 2)
        with_buffer.register_buffer("table", torch.zeros(3 + odd))
        layout = torch.channels_last if odd else torch.contiguous_format
        for model, words in [
            (nn.Linear(2, 3 + odd), r"weight.*\[3, 2\].*rank 2.*\[4, 2\]"),
            (nn.Linear(2, 2, bias=not odd), "bias.*rank 2"),
            (nn.Linear(2, 2, dtype=torch.float64 if odd else None), "float32.*float64"),
            (with_buffer, "table"),
            (nn.Conv2d(2, 2, 2).to(memory_format=layout), "strides"),
        ]:
            with pytest.raises(RuntimeError, match=f"differ.*{words}"):
                DistributedDataParallel(model)
        torch.manual_seed(0)
        Twins(me, small_net()).train(net_loss, steps=1)

    def test_a_parameter_added_or_replaced_after_wrapping(me):
        for change in [
            lambda model: model.append(nn.Linear(3, 3)),
            lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
            lambda model: nn.utils.parametrizations.weight_norm(model[0]),
        ]:
            twins = Twins(me, small_net()).train(net_loss, steps=1)
            change(twins.model)
            with pytest.raises(RuntimeError, match="wrap the model again"):
                twins.wrapped(batch(0, 0))

    def test_a_model_converted_after_wrapping(me):
        twins = Twins(me, small_net())
        for _ in range(2):
            with pytest.raises(RuntimeError, match="convert the model first"):
                twins.wrapped.double()(batch(0, 0).double()).sum().backward()
            twins.wrapped.float()
            twins.train(net_loss, steps=2)

    def test_a_hook_that_takes_the_gradient_away(me):
        twins = Twins(me, small_net())
        hook = twins.model[0].weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
        with pytest.raises(NotImplementedError, match="optimizer-in-backward"):
            twins.backward(net_loss)
        hook.remove()
        twins.train(net_loss, steps=2)

    def test_two_models_share_a_parameter_that_is_reduced_in_place(me):
        shared = small_net()
        first, second = (DistributedDataParallel(shared, gradient_as_bucket_view=view) for view in (True, False))
        with pytest.raises(RuntimeError, match="share a parameter"):
            (net_loss(first, me.rank, 0) + net_loss(second, me.rank, 1)).backward()
        net_loss(first, me.rank, 0).backward()
        assert_same_on_all_ranks(parameter.grad for parameter in shared.parameters())
