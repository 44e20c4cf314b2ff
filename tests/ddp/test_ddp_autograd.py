"""Every way of running backward gives the mean, both with copied gradients and with views of the buckets."""

import copy
import dataclasses
import gc
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ranks import cases_on_ranks
from reference import (
    ONE_EACH,
    Branches,
    Custom,
    Twins,
    assert_gradients_match,
    batch,
    inner,
    net_loss,
    small_net,
    wide_net,
)


def both_ways(me, model, **options):
    for view in (False, True):
        yield Twins(me, copy.deepcopy(model), bucket_cap_mb=ONE_EACH, gradient_as_bucket_view=view, **options)


def run_everywhere(twins, script, steps=3):
    """`script` takes a model, a rank and a number, and runs its own backward passes."""
    for number in range(steps):
        twins.zero_grad(set_to_none=number != 1)
        script(twins.wrapped, twins.me.rank, number)
        for rank in range(twins.me.size):
            script(twins.reference, rank, number)
        for parameter in twins.reference.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.detach() / twins.me.size
        twins.check()


def two_forwards_and_two_backwards(read=lambda output: output, shape=()):
    def script(model, rank, number):
        first, second = (read(model(batch(rank, 2 * number + half, *shape))) for half in range(2))
        first.sin().mean().backward()
        second.cos().mean().backward()

    return script


@dataclasses.dataclass(slots=True)
class Boxed:
    value: torch.Tensor


@cases_on_ranks()
class TestUsage:
    def test_unused_parameters_vary_by_rank_and_step(me):
        def loss(model, rank, number):
            return model(batch(rank, number), {rank % 2 if number < 3 else (rank + number) % 3, number % 2})

        for twins in both_ways(me, Branches(wide_net(), small_net(), wide_net(), small_net())):
            twins.train(loss, steps=6).train(loss, accumulate=2).train(loss, set_to_none=False)
            assert twins.model.layers[3][0].weight.grad is None

    def test_a_loss_uses_a_parameter_directly(me):
        def loss(model, rank, number):
            penalty = inner(model).extra.square().sum() * (rank + 1) + inner(model).net[0].weight.sum() * rank
            output = model(batch(rank, number))
            return penalty if rank == number % 3 else output.mean() + penalty

        model = Custom(lambda self, x: self.net(x), net=small_net(), extra=nn.Parameter(torch.randn(3)))
        for twins in both_ways(me, model):
            twins.train(loss)

    def test_a_ranks_loss_reaches_no_parameter(me):
        def loss(model, rank, number):
            return model(batch(rank, number).requires_grad_(), rank == number % 3).sin().mean()

        for twins in both_ways(me, Custom(lambda self, x, skip: x * 2 if skip else self.net(x), net=wide_net())):
            twins.train(loss)
            # As in PyTorch, it is the forward that decides whether a backward is synchronised.
            twins.zero_grad()
            value = loss(twins.wrapped, me.rank, 0)
            with twins.wrapped.no_sync():
                value.backward()
            (sum(loss(twins.reference, rank, 0) for rank in range(3)) / 3).backward()
            twins.check()

    def test_layers_are_frozen_and_unfrozen(me):
        model = wide_net()
        model[2].requires_grad_(False)
        for twins in both_ways(me, model):
            for trainable in ([0, 4], [0, 2, 4], [2], [0, 2, 4]):
                for side in (twins.model, twins.reference):
                    for index, layer in enumerate(side):
                        layer.requires_grad_(index in trainable)
                twins.train(net_loss, steps=2)

    def test_ranks_differentiate_a_frozen_model_unequally_often(me):
        for twins in both_ways(me, wide_net()):
            for _ in range(3):
                twins.wrapped.requires_grad_(False)
                for attack in range(me.rank):
                    twins.wrapped(batch(me.rank, attack).requires_grad_()).sum().backward()
                if me.rank == 0:
                    twins.wrapped.skip_batch()
                twins.wrapped.requires_grad_(True)
                twins.train(net_loss, steps=1, accumulate=2)
            assert len(twins.wrapped.timings()) == 3

    def test_a_frozen_pass_under_join(me):
        wrapped = Twins(me, small_net()).wrapped
        with wrapped.join():
            for number in range(1 + me.rank):
                wrapped.requires_grad_(False)(batch(me.rank, number).requires_grad_()).sum().backward()
                net_loss(wrapped.requires_grad_(True), me.rank, number).backward()
        assert len(wrapped.timings()) == 2 * me.size

    def test_a_later_forward_under_no_sync_leaves_an_earlier_one_synchronised(me):
        for twins in both_ways(me, wide_net()):
            first = net_loss(twins.wrapped, me.rank, 0)
            with twins.wrapped.no_sync():
                (first * net_loss(twins.wrapped, me.rank, 1)).backward()
            for rank in range(me.size):
                (net_loss(twins.reference, rank, 0) * net_loss(twins.reference, rank, 1) / me.size).backward()
            twins.check()

    def test_a_dropped_wrapper_reduces_only_what_comes_through_its_own_outputs(me):
        twins = Twins(me, small_net()).train(net_loss, steps=1)
        kept = net_loss(twins.wrapped, me.rank, 0)
        del twins.wrapped
        gc.collect()
        twins.zero_grad()
        for model in (twins.model, twins.reference):
            net_loss(model, me.rank, 1).backward()
        assert_gradients_match(twins.model, twins.reference)
        twins.zero_grad()
        kept.backward()
        (sum(net_loss(twins.reference, rank, 0) for rank in range(me.size)) / me.size).backward()
        twins.check()

    def test_two_forwards_and_one_or_two_backwards(me):
        for twins in both_ways(me, wide_net()):
            twins.train(lambda model, rank, n: net_loss(model, rank, n) * net_loss(model, rank, n + 50))
            run_everywhere(twins, two_forwards_and_two_backwards())

    def test_an_output_that_is_a_view_is_changed_in_place(me):
        for twins in both_ways(me, Custom(lambda self, x: self.net(x).view(-1), net=small_net())):
            run_everywhere(twins, two_forwards_and_two_backwards(lambda output: output.mul_(2)))

    def test_outputs_in_custom_objects(me):
        def looped(output):
            holder = types.SimpleNamespace(parts={"x": [output]})
            holder.itself = holder
            return holder

        twins = Twins(me, Custom(None, net=small_net()))
        for wrap, read in [
            (Boxed, lambda box: box.value),
            (looped, lambda holder: holder.parts["x"][0]),
            (lambda output: torch.distributions.Normal(output, 1.0), lambda normal: normal.loc),
        ]:
            twins.model.function = twins.reference.function = lambda self, x, wrap=wrap: wrap(self.net(x))
            run_everywhere(twins, two_forwards_and_two_backwards(read))
        twins.model.function = twins.reference.function = lambda self, x: self.net(x).mean
        twins.train(lambda model, rank, number: model(batch(rank, number))())

    def test_a_retained_graph(me):
        def script(model, rank, number):
            output = model(batch(rank, number))
            output[:, 0].sum().backward(retain_graph=True)
            (output[:, 1].sum() + inner(model)[4].bias.sum() * rank).backward()

        for twins in both_ways(me, wide_net()):
            run_everywhere(twins, script)

    def test_a_gradient_penalty(me):
        def loss(model, rank, number):
            x = batch(rank, number).requires_grad_()
            output = model(x).sin().sum()
            (slope,) = torch.autograd.grad(output, x, create_graph=True)
            return slope.square().mean() + (output if number % 2 else 0)

        for twins in both_ways(me, wide_net()):
            twins.train(loss)

    def test_backward_with_create_graph(me):
        for twins in both_ways(me, wide_net()):
            run_everywhere(twins, lambda model, rank, n: net_loss(model, rank, n).backward(create_graph=True))

    def test_one_rank_alone_may_call_autograd_grad(me):
        twins = Twins(me, small_net()).train(net_loss, steps=1)
        loss = net_loss(twins.wrapped, me.rank, 0)
        loss.backward(retain_graph=True)
        if me.rank == 1:
            torch.autograd.grad(loss, list(twins.model.parameters()))
            net_loss(twins.model, 0, 0).backward()
        assert len(twins.train(net_loss, steps=1).wrapped.timings()) == 3

    def test_backward_for_some_inputs(me):
        def script(model, rank, number):
            loss = net_loss(model, rank, number)
            loss.backward(inputs=list(inner(model)[2].parameters()), retain_graph=True)
            loss.backward(inputs=[inner(model)[0].bias])

        for twins in both_ways(me, wide_net()):
            run_everywhere(twins, script)

    def test_a_forward_without_backward_does_not_sync_the_next(me):
        twins = Twins(me, small_net())
        twins.wrapped(batch(0, 0))
        assert len(twins.train(net_loss, steps=1, accumulate=3).wrapped.timings()) == 1

    def test_a_users_hooks_act_before_the_reduction(me):
        def clamp(parameter):
            parameter.grad.clamp_(-0.01, 0.01)

        for twins in both_ways(me, wide_net()):
            twins.train(net_loss, steps=1)
            for side in (twins.model, twins.reference):
                side[2].weight.register_hook(lambda grad: grad * 2)
            twins.model[4].bias.register_post_accumulate_grad_hook(clamp)
            twins.reference[4].bias.register_hook(lambda grad: grad.clamp(-0.01 / 3, 0.01 / 3))
            twins.train(net_loss)

    def test_another_thread_evaluates_during_backward(me):
        def evaluate(_):
            with ThreadPoolExecutor() as pool:
                pool.submit(torch.no_grad()(twins.wrapped.forward), batch(0, 0)).result()

        twins = Twins(me, small_net())
        twins.model[0].weight.register_hook(evaluate)
        twins.train(net_loss)

    def test_a_trainer_calls_the_reducer_itself(me):
        def training_step(self, wrapped, rank, number):
            for part in range(2):
                loss = net_loss(self.net, rank, 2 * number + part)
                if wrapped is not self:
                    wrapped.reducer._rebuild_buckets()
                    wrapped.reducer.prepare_for_backward([loss] if part else [])
                loss.backward()
            wrapped.require_backward_grad_sync = False

        def script(model, rank, number):
            model(model, rank, number)
            model.require_backward_grad_sync = True

        for twins in both_ways(me, Custom(training_step, net=wide_net())):
            run_everywhere(twins, script)


def repeated(self, x, times, reentrant):
    x = self.first(x)
    for _ in range(times):
        x = checkpoint(self.shared, x, use_reentrant=reentrant)
    return x.sin().mean()


@cases_on_ranks()
class TestCheckpoints:
    def test_a_shared_layer(me):
        for twins in both_ways(me, Custom(repeated, first=nn.Linear(6, 96), shared=nn.Linear(96, 96))):
            for reentrant in (True, False):
                twins.train(lambda model, rank, n, kind=reentrant: model(batch(rank, n), 3 - (rank + n) % 2 * n, kind))

    def test_a_gradient_arrives_again_on_one_rank(me):
        def loss(model, rank, number):
            return model(batch(rank, number), 2 if (rank, number) == (1, 3) else 1, True)

        copied, viewed = both_ways(me, Custom(repeated, first=nn.Linear(6, 96), shared=nn.Linear(96, 96)))
        copied.train(loss, steps=6)
        with pytest.raises(RuntimeError, match=r"shared\..* rank 1.*gradient_as_bucket_view"):
            viewed.train(loss, steps=6)
        viewed.train(loss)

    def test_nested_checkpoints_behind_a_hidden_output(me):
        def forward(self, x, outer, nested):
            def block(x):
                return checkpoint(self.net[2:], self.net[:2](x), use_reentrant=nested)

            return checkpoint(block, x, use_reentrant=outer).sin().mean

        for twins in both_ways(me, Custom(forward, net=wide_net())):
            for kinds in [(True, True), (True, False), (False, True), (False, False)]:
                twins.train(lambda model, r, n, kinds=kinds: model(batch(r, n).requires_grad_(), *kinds)(), steps=2)

    def test_around_the_whole_wrapper(me):
        model = Branches(wide_net(), small_net())
        model.register_buffer("unchanging", torch.ones(2))

        def loss(model, rank, number, reentrant):
            inputs = [batch(rank, 2 * number + half).requires_grad_() for half in range(2)]
            chosen = [0, 1] if number == 0 else [rank % 2]
            return sum(checkpoint(model, x, chosen, use_reentrant=reentrant) for x in inputs)

        twins = Twins(me, model, bucket_cap_mb=ONE_EACH)
        for reentrant in (False, True):
            twins.train(lambda *arguments, kind=reentrant: loss(*arguments, kind), steps=3)
            twins.train(lambda *arguments, kind=reentrant: loss(*arguments, kind), steps=1, accumulate=2)
        assert len(twins.wrapped.timings()) == 8

    def test_backward_inside_a_leafs_hook(me):
        def script(model, rank, number):
            loss, leaf = net_loss(model, rank, number), torch.ones((), requires_grad=True)
            leaf.register_hook(lambda _: loss.backward())
            leaf.backward()

        run_everywhere(Twins(me, small_net()), script)


def assert_compiles(run):
    torch._dynamo.utils.counters.clear()
    run()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@cases_on_ranks()
class TestCompiled:
    def test_outside_the_wrapper(me):
        twins = Twins(me, Custom(lambda self, x: self.net(x), net=wide_net()), bucket_cap_mb=0.01)
        twins.wrapped = torch.compile(twins.wrapped, backend="aot_eager")
        assert_compiles(lambda: twins.train(net_loss).train(net_loss, steps=1, accumulate=2))

    def test_inside_the_wrapper(me):
        model = Custom(torch.compile(lambda self, x: self.net(x), backend="aot_eager"), net=small_net())
        twins = Twins(me, model, gradient_as_bucket_view=True)
        twins.reference = twins.reference.net
        assert_compiles(lambda: twins.train(net_loss))

    def test_around_forward_and_backward(me):
        def step(model, x):
            model(x).sin().mean().backward()

        twins = Twins(me, Custom(lambda self, x: self.net(x), net=wide_net()), bucket_cap_mb=ONE_EACH)
        compiled = torch.compile(step, backend="aot_eager")

        def script(model, rank, number):
            (compiled if model is twins.wrapped else step)(model, batch(rank, number))

        with mock.patch("sys.unraisablehook") as complain:
            assert_compiles(lambda: run_everywhere(twins, script))
            gc.collect()
        complain.assert_not_called()

    def test_pytorchs_wrapper_with_buffers_on_our_backend(me):
        twins = Twins(me, Custom(lambda self, x: self.net(x), net=nn.Sequential(small_net(), nn.BatchNorm1d(3))))
        twins.wrapped = torch.compile(nn.parallel.DistributedDataParallel(twins.model), backend="aot_eager")
        assert_compiles(lambda: twins.train(net_loss, steps=2))

    def test_collectives_that_break_the_graph(me):
        @torch.compile(backend="aot_eager")
        def mix(own):
            first, total = own * 2, own * 3
            dist.broadcast(first, 1)
            dist.all_reduce(total, async_op=True).wait()
            return first + total

        assert mix(torch.tensor([me.rank + 1.0])) == 4 + 18
