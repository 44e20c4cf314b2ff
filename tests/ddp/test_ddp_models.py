"""Unusual models, several models at once, and copies of a wrapper."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks, on_ranks
from reference import ONE_EACH, Custom, Twins, assert_gradients_match, batch, net_loss, small_net, wide_net


def weighted(self, rank, number):
    parts = (each.conj() * batch(rank, number, 1, *each.shape).double() for each in self.weights)
    return sum(part.real.sum() + 2 * part.imag.sum() if part.is_complex() else part.sum() for part in parts)


def weighted_loss(model, rank, number):
    return model(rank, number)


def of_weights(*tensors):
    return Custom(weighted, weights=nn.ParameterList(tensors))


def convolutions():
    return nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 2, 2))


def convolution_loss(model, rank, number):
    return model(batch(rank, number, 2, 32, 5, 5)).sin().mean()


@cases_on_ranks()
class TestParameters:
    def test_every_type_and_odd_shapes(me):
        for types, tolerance in [
            ((torch.float32, torch.complex64), 1e-5),
            ((torch.float64, torch.complex128), 1e-12),
            ((torch.float16, torch.bfloat16), 2e-2),
        ]:
            for view in (False, True):
                shapes = [(), (0,), (3, 0), (1, 7), (130, 130)]
                model = of_weights(*(torch.randn(shape, dtype=dtype) for shape in shapes for dtype in types))
                twins = Twins(me, model, tolerance, gradient_as_bucket_view=view)
                twins.train(weighted_loss, steps=2).train(weighted_loss, steps=2, set_to_none=False)

    def test_a_gradient_type_of_its_own(me):
        twins = Twins(me, of_weights(torch.randn(130, 130).bfloat16()), tolerance=2e-2)
        twins.model.weights[0].grad_dtype = torch.float32
        twins.wrapped = DistributedDataParallel(twins.model)
        assert twins.train(weighted_loss).model.weights[0].grad.dtype == torch.float32

    def test_a_bucket_of_nothing(me):
        Twins(me, of_weights(torch.zeros(0), torch.zeros(2).double()), bucket_cap_mb=ONE_EACH).train(weighted_loss)

    def test_gradients_have_their_parameters_strides(me):
        for view in (False, True):
            model = convolutions().to(memory_format=torch.channels_last)
            Twins(me, model, gradient_as_bucket_view=view).train(convolution_loss)
            assert all(each.grad.stride() == each.stride() for each in model.parameters())
            model = of_weights(torch.randn(100, 100).t(), torch.randn(3, 4, 5).permute(2, 0, 1), torch.randn(8)[::2])
            Twins(me, model, gradient_as_bucket_view=view).train(weighted_loss)
            assert [each.grad.stride() for each in model.parameters()] == [(1, 100), (1, 20, 5), (1,)]

    def test_gradients_follow_strides_that_change_after_wrapping(me):
        for view in (False, True):
            twins = Twins(me, convolutions(), gradient_as_bucket_view=view).train(convolution_loss, steps=2)
            twins.wrapped.to(memory_format=torch.channels_last)
            twins.train(convolution_loss, steps=2)
            # A fused optimizer pairs the elements of the two by their place in memory.
            assert all(each.grad.stride() == each.stride() for each in twins.model.parameters())

    def test_parametrizations_from_before_and_after_wrapping(me):
        model = small_net()
        parametrizations.weight_norm(model[0])
        twins = Twins(me, model).train(net_loss, steps=2)
        for side in (model, twins.reference):
            nn.utils.parametrize.register_parametrization(side[2], "weight", nn.Tanh())
        twins.train(net_loss, steps=2)

    def test_a_state_loaded_by_swapping_tensors(me):
        twins = Twins(me, wide_net()).train(net_loss, steps=2)
        twins.zero_grad()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            twins.model.load_state_dict(twins.reference.state_dict())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        twins.train(net_loss, steps=2)

    def test_ignored_parameters_and_buffers_stay_local(me):
        torch.manual_seed(me.rank)
        model = Custom(lambda self, x: self.net(x) * self.gain, net=small_net(), gain=nn.Parameter(torch.randn(3)))
        model.register_buffer("own", torch.randn(me.rank + 1))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["gain", "net.0.bias", "own"])
        before = model.gain.clone()
        wrapped = DistributedDataParallel(model)
        alone = copy.deepcopy(model)
        for each in (wrapped, alone) * 2:
            each.zero_grad()
            net_loss(each, me.rank, 0).backward()
        assert torch.equal(model.gain, before)
        assert torch.equal(model.gain.grad, alone.gain.grad)
        assert torch.equal(model.net[0].bias.grad, alone.net[0].bias.grad)
        assert_same_on_all_ranks([model.net[0].weight, model.net[0].weight.grad])


@cases_on_ranks()
class TestSeveralModels:
    def test_a_generator_and_a_critic(me):
        maker, critic = Twins(me, nn.Linear(6, 6)), Twins(me, wide_net(), gradient_as_bucket_view=True)
        for number in range(4):
            for trains_critic in (True, False):

                def loss(make, judge, rank, number=number, trains_critic=trains_critic):
                    judge.requires_grad_(trains_critic or number % 2 == 0)
                    fake = make(batch(rank, number))
                    return (
                        judge(fake.detach()).mean() - net_loss(judge, rank, 9) if trains_critic else judge(fake).sum()
                    )

                maker.zero_grad()
                critic.zero_grad()
                loss(maker.wrapped, critic.wrapped, me.rank).backward()
                (sum(loss(maker.reference, critic.reference, rank) for rank in range(3)) / 3).backward()
                maker.check()
                critic.check()

    def test_ranks_call_them_in_different_orders(me):
        twins = [Twins(me, nn.Linear(6, 6)) for _ in range(2)]
        for number in range(3):

            def loss(models, rank, number=number):
                return net_loss(nn.Sequential(*models[:: -1 if rank == number else 1]), rank, number)

            loss([each.wrapped for each in twins], me.rank).backward()
            (sum(loss([each.reference for each in twins], rank) for rank in range(3)) / 3).backward()
            for each in twins:
                each.check()

    def test_two_wrappers_share_a_layer(me):
        shared = wide_net()
        heads = [nn.Sequential(shared, nn.Linear(3, 2)) for _ in range(2)]
        references, wrapped = copy.deepcopy(heads), [DistributedDataParallel(head) for head in heads]
        for number, chosen in enumerate([[0, 1], [0], [1], [0, 1]]):
            nn.ModuleList(heads + references).zero_grad()
            sum(net_loss(wrapped[index], me.rank, number) for index in chosen).backward()
            for rank in range(3):
                (sum(net_loss(references[index], rank, number) for index in chosen) / 3).backward()
            assert_gradients_match(nn.ModuleList(heads), nn.ModuleList(references))

    def test_a_model_is_wrapped_again(me):
        earlier = Twins(me, wide_net()).train(net_loss, steps=2).wrapped
        earlier(batch(0, 0))
        twins = Twins(me, earlier.module)
        if me.rank == 0:
            del earlier
        twins.train(net_loss)

    def test_subgroups(me):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1])]
        members, group = ([1], groups[1]) if me.rank == 1 else ([0, 2], groups[0])
        torch.manual_seed(me.rank)
        wrapped = DistributedDataParallel(small_net(), process_group=group)
        torch.manual_seed(members[0])
        reference = small_net()
        for number in range(3):
            net_loss(wrapped, me.rank, number).backward()
            (sum(net_loss(reference, rank, number) for rank in members) / len(members)).backward()
            assert_gradients_match(wrapped, reference)
        with pytest.raises(RuntimeError, match="default process group"):
            pickle.dumps(wrapped)

    def test_moving_to_another_group(me):
        twins = Twins(me, small_net(), process_group=dist.new_group()).train(net_loss, steps=2)
        twins.wrapped._update_process_group(dist.group.WORLD)
        twins.train(net_loss, steps=2)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@on_ranks()
def test_a_scripted_model(me):
    model = small_net()
    twins = Twins(me, torch.jit.script(model))
    twins.reference = copy.deepcopy(model)
    twins.train(net_loss)


def through_a_file(wrapped):
    file = io.BytesIO()
    torch.save(wrapped, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@cases_on_ranks()
class TestCopies:
    def test_state_dict_has_pytorchs_keys(me):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        assert list(DistributedDataParallel(model).state_dict()) == [f"module.{key}" for key in model.state_dict()]

    def test_a_copy_trains_with_the_same_settings(me):
        twins = Twins(me, small_net(), bucket_cap_mb=ONE_EACH).train(net_loss, steps=1)
        for duplicate in (copy.deepcopy, through_a_file):
            twins.wrapped = duplicate(twins.wrapped)
            twins.model = twins.wrapped.module
            assert len(twins.train(net_loss, steps=2).wrapped.plan().buckets) == 4

    def test_a_copys_first_loss_skips_its_output(me):
        def loss(model, rank, number):
            output = net_loss(model, rank, number)
            return output if rank == 0 else next(model.parameters()).sum() * rank

        twins = Twins(me, small_net())
        twins.wrapped = copy.deepcopy(twins.wrapped)
        twins.model = twins.wrapped.module
        twins.train(loss, steps=2)

    def test_one_rank_alone_copies_and_evaluates(me):
        twins = Twins(me, small_net()).train(net_loss, steps=1)
        if me.rank == 1:
            for duplicate in (copy.deepcopy(twins.wrapped), through_a_file(twins.wrapped)):
                x = batch(0, 0).requires_grad_()
                slopes = [torch.autograd.grad(model(x).sum(), x) for model in (duplicate, twins.reference)]
                torch.testing.assert_close(*slopes)
            with torch.inference_mode():
                torch.testing.assert_close(copy.deepcopy(twins.wrapped)(batch(0, 0)), twins.reference(batch(0, 0)))
        twins.train(net_loss, steps=2)
