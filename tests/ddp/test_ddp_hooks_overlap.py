"""Communication hooks that are called during backward."""

import copy
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks
from reference import ONE_EACH, Branches, Custom, Raises, Twins, assert_gradients_match, batch, net_loss


def chain(between=lambda x: x):
    """Three layers. Backward passes `between` after the last two, and before the first."""

    def forward(self, x):
        return self.last(self.middle(between(self.first(x))).tanh())

    torch.manual_seed(0)
    first, middle, last = (nn.Linear(*shape, bias=False) for shape in [(6, 24), (24, 24), (24, 12)])
    return Custom(forward, first=first, middle=middle, last=last)


def when_backward_passes(action):
    def between(x):
        x.register_hook(lambda _: action())
        return x

    return between


def noting(events, bucket):
    events.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket)


def noted(me, model, events):
    twins = Twins(me, model, bucket_cap_mb=ONE_EACH)
    twins.wrapped.register_comm_hook(events, noting)
    return twins


def events_of_a_step(twins, events, loss=net_loss):
    events.clear()
    twins.train(loss, steps=1)
    # The reference adds its own.
    return events[: len(events) - twins.me.size]


def under_power_sgd(model, state=None):
    wrapped = DistributedDataParallel(model, bucket_cap_mb=ONE_EACH)
    wrapped.register_comm_hook(state or power.PowerSGDState(None, 2, start_powerSGD_iter=2), power.powerSGD_hook)
    return wrapped


@cases_on_ranks()
class TestOverlap:
    def test_from_the_second_step_on_full_buckets_go_to_the_hook_at_once(me):
        events = []
        twins = noted(me, chain(when_backward_passes(lambda: events.append("backward"))), events)
        assert events_of_a_step(twins, events) == ["backward", 0, 1, 2]
        assert events_of_a_step(twins, events) == [0, 1, "backward", 2]
        if me.rank == 0:
            (own, *_) = twins.wrapped.timings(1)[0]["ranks"]
            assert [bucket["start_us"] < own["backward_us"] for bucket in own["buckets"]] == [True, True, False]

    def test_a_backward_with_a_collective_of_its_own_keeps_the_hook_until_its_end(me):
        events, group = [], dist.new_group()

        def communicate():
            events.append("backward")
            dist.barrier(group)

        twins = noted(me, chain(when_backward_passes(communicate)), events).train(net_loss, steps=2)
        assert events_of_a_step(twins, events) == ["backward", 0, 1, 2]

    def test_a_forward_that_begins_to_make_collectives_does_so_too(me):
        events = []
        twins = noted(me, chain(when_backward_passes(lambda: events.append("backward"))), events).train(net_loss)
        twins.model.first.register_forward_pre_hook(lambda *_: dist.barrier())
        assert events_of_a_step(twins, events) == ["backward", 0, 1, 2]

    def test_a_bucket_lives_until_its_result_is_taken(me):
        def hook(buffers, bucket):
            assert all(earlier() is not None for earlier in buffers[len(buffers) - bucket.index() :])
            buffers.append(weakref.ref(bucket.buffer()))
            mean = bucket.buffer() / me.size
            return dist.all_reduce(mean, async_op=True).get_future()

        twins = Twins(me, chain(), bucket_cap_mb=ONE_EACH)
        twins.wrapped.register_comm_hook(buffers := [], hook)
        twins.train(net_loss, steps=3)
        assert [each() for each in buffers] == [None] * 9

    def test_a_hook_may_pad_its_bucket_until_its_future_is_done(me):
        def hook(_, bucket):
            buffer, length = bucket.buffer().div_(me.size), bucket.buffer().numel()
            summed = dist.all_reduce(buffer.resize_(length + 7), async_op=True).get_future()
            return summed.then(lambda _: time.sleep(0.01) or buffer.resize_(length))

        twins = Twins(me, chain(), bucket_cap_mb=ONE_EACH)
        twins.wrapped.register_comm_hook(None, hook)
        twins.train(net_loss)

    def test_a_step_that_fails_on_all_ranks_leaves_power_sgd_as_it_was(me):
        model, state = chain(), power.PowerSGDState(None, 2, start_powerSGD_iter=2)
        wrapped, optimizer = under_power_sgd(model, state), torch.optim.SGD(model.parameters(), lr=0)
        with pytest.raises(RuntimeError, match="differ"):
            for number in range(9):
                optimizer.param_groups[0]["lr"] = me.rank if number > 3 else 0
                errors = dict(state.error_dict)
                optimizer.zero_grad()
                net_loss(wrapped, me.rank, number).backward()
                optimizer.step()
        assert [state.error_dict[index] is errors[index] for index in range(3)] == [True] * 3

    def test_two_wrappers_whose_backward_passes_come_in_different_orders(me):
        both = [noted(me, chain(), []) for _ in range(2)]
        for number in range(3):
            for twins in both:
                twins.zero_grad()
                sum(net_loss(twins.reference, rank, number) / me.size for rank in range(me.size)).backward()
            sum(net_loss(twins.wrapped, me.rank, number) for twins in both[:: -1 if me.rank else 1]).backward()
            for twins in both:
                twins.check()

    def test_ranks_that_use_different_parameters_or_none(me):
        def loss(model, rank, number):
            return model(batch(rank, number), range(4) if number == 0 else {rank, (rank + number) % 3})

        for hook in (default_hooks.allreduce_hook, lambda _, bucket: default_hooks.allreduce_hook(None, bucket)):
            twins = Twins(me, Branches(*(nn.Linear(6, 3) for _ in range(4))), bucket_cap_mb=ONE_EACH)
            twins.wrapped.register_comm_hook(None, hook)
            twins.train(loss).zero_grad()
            weights = [0, 1, 3]
            sum(loss(twins.reference, rank, 5) * weights[rank] / 4 for rank in (1, 2)).backward()
            twins.wrapped.set_weight(weights[me.rank])
            loss(twins.wrapped, me.rank, 5).backward() if me.rank else twins.wrapped.skip_batch()
            twins.check()

    def test_a_gradient_that_comes_again_on_one_rank_has_its_bucket_reduced_again(me):
        def forward(self, x, times):
            x = self.first(x)
            for _ in range(times):
                x = checkpoint(self.last, x, use_reentrant=True)
            return x.sin().mean()

        def loss(model, rank, number):
            return model(batch(rank, number), 2 if number >= 2 and rank == 1 else 1)

        events, model = [], Custom(forward, first=nn.Linear(6, 6, bias=False), last=nn.Linear(6, 6, bias=False))
        noted(me, model, events).train(loss, steps=4)
        assert events == [0, 1, 0, 1, 0, 0, 1, 0, 1]

    def test_a_backward_that_raises_on_one_rank_leaves_the_group_in_step(me):
        twins = noted(me, chain(), []).train(net_loss, steps=2)
        twins.zero_grad()
        fault = twins.model.last.register_forward_pre_hook(lambda _, x: Raises.apply(x[0]) if me.rank else None)
        with pytest.raises(ArithmeticError if me.rank else RuntimeError):
            net_loss(twins.wrapped, me.rank, 0).backward()
        fault.remove()
        dist.all_reduce(total := torch.ones(24 * 24))
        assert total.eq(me.size).all()
        twins.train(net_loss, steps=2)

    def test_power_sgd_gives_the_same_bits_as_after_backward_even_if_a_step_is_made_again(me):
        early = chain()
        late = copy.deepcopy(early)
        late.first.register_full_backward_hook(lambda *_: dist.barrier())
        wrappers = [under_power_sgd(early), under_power_sgd(late)]
        for number in range(6):
            for wrapped in wrappers:
                wrapped.zero_grad()
                x = batch(me.rank, number).requires_grad_()
                if (number, me.rank) != (4, 1):
                    wrapped(x).sin().mean().backward()
                    continue
                with pytest.raises(ArithmeticError):
                    wrapped(Raises.apply(x)).sin().mean().backward()
                wrapped.skip_batch()
            assert_gradients_match(early, late, tolerance=0)
            assert_same_on_all_ranks(weight.grad for weight in early.parameters())

    def test_a_hook_that_raises_during_backward_fails_every_later_step(me):
        def hook(calls, bucket):
            calls.append(bucket.index())
            return default_hooks.allreduce_hook(None, bucket) if len(calls) < 5 else 1 / 0

        calls, wrapped = [], DistributedDataParallel(chain(), bucket_cap_mb=ONE_EACH)
        wrapped.register_comm_hook(calls, hook)
        net_loss(wrapped, me.rank, 0).backward()
        for error in (ZeroDivisionError, RuntimeError):
            with pytest.raises(error, match="zero"):
                net_loss(wrapped, me.rank, 0).backward()
        assert calls == [0, 1, 2, 0, 1]
