"""The wrapper's main job: the mean gradient, dense and sparse."""

import copy
import gc
import io
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks
from reference import ONE_EACH, Tagger, Twins, batch, net_loss, small_net, tagger_loss, tokens, wide_net


@cases_on_ranks(1, 2, 3, 5)
class TestOnAnyNumberOfRanks:
    def test_dense_gradients_are_the_mean(me):
        Twins(me, wide_net(), bucket_cap_mb=0.0001).train(net_loss).train(net_loss, set_to_none=False)

    def test_sparse_gradients_are_the_mean(me):
        Twins(me, Tagger()).train(tagger_loss).train(tagger_loss, accumulate=3)

    def test_state_and_buffers_come_from_rank_0(me):
        def make(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.BatchNorm1d(6))
            model.register_buffer("mask", (torch.rand(3, 4) > 0.5).t())
            return model

        wrapped, first = DistributedDataParallel(make(me.rank)), make(0)
        torch.testing.assert_close(wrapped.module.state_dict(), first.state_dict(), rtol=0, atol=0)
        for number in range(2):
            net_loss(wrapped, me.rank, number).backward()
            net_loss(first, 0, number)
        wrapped.eval()(batch(0, 0))
        torch.testing.assert_close(wrapped.module.state_dict(), first.state_dict(), rtol=0, atol=0)

    def test_a_rank_may_see_only_padding(me):
        Twins(me, Tagger(padding_idx=0)).train(lambda model, rank, n: model(tokens(rank, n) * min(rank, 1)).mean())

    def test_no_bucket_layout_changes_a_bit(me):
        model, results = wide_net(), []
        for cap in (25, ONE_EACH):
            wrapped = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=cap)
            for _ in range(2):
                wrapped.zero_grad()
                net_loss(wrapped, me.rank, 0).backward()
                results.append(torch.cat([parameter.grad.flatten() for parameter in wrapped.parameters()]))
        assert all(torch.equal(result, results[0]) for result in results)


@cases_on_ranks()
class TestSteps:
    def test_no_sync_keeps_gradients_local(me):
        twins = Twins(me, small_net()).train(net_loss, steps=2)
        twins.zero_grad()
        with twins.wrapped.no_sync():
            net_loss(twins.wrapped, me.rank, 0).backward()
        net_loss(twins.reference, me.rank, 0).backward()
        assert torch.equal(twins.model[0].weight.grad, twins.reference[0].weight.grad)
        assert len(twins.wrapped.timings()) == 2

    def test_a_bucket_is_reduced_while_backward_still_runs(me):
        twins = Twins(me, small_net(), bucket_cap_mb=ONE_EACH, gradient_as_bucket_view=True).train(net_loss, steps=2)
        twins.zero_grad()
        for rank in range(me.size):
            (net_loss(twins.reference, rank, 0) / me.size).backward()

        def await_the_last_layers_mean(_):
            deadline = time.monotonic() + 15
            while not torch.allclose(twins.model[2].bias.grad, twins.reference[2].bias.grad):
                assert time.monotonic() < deadline, "its bucket was not launched"
                time.sleep(0.001)

        twins.model[0].weight.register_hook(await_the_last_layers_mean)
        net_loss(twins.wrapped, me.rank, 0).backward()
        twins.check()
        own = twins.wrapped.timings(last=1)[0]["ranks"][me.rank]
        assert own["buckets"][0]["start_us"] < own["buckets"][-1]["ready_us"] <= own["backward_us"]

    def test_the_plan_follows_the_order_of_arrival(me):
        model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 6, bias=False), nn.Linear(2, 2, bias=False))
        model.forward = lambda x: model[0](model[1](x))
        wrapped = DistributedDataParallel(model, bucket_cap_mb=ONE_EACH)
        assert (wrapped.plan().version, wrapped.timings(), wrapped.dashboard_url) == (0, [], None)
        wrapped(batch(me.rank, 0, 4)).sum().backward()
        plan = wrapped.plan()
        assert (plan.version, plan.bucketing, plan.reduction) == (1, "size-cap", "mean")
        listed = [(bucket.parameters, bucket.bytes, bucket.tail) for bucket in plan.buckets]
        assert listed == [(["0.weight"], 96, False), (["1.weight"], 96, False), (["2.weight"], 16, True)]

    def test_timings_list_every_rank_and_only_rank_0_has_the_others_buckets(me):
        wrapped = Twins(me, small_net(), bucket_cap_mb=ONE_EACH).train(net_loss, steps=5).wrapped
        assert [step["step"] for step in wrapped.timings(last=3)] == [2, 3, 4]
        assert (len(wrapped.timings(last=10**30)), wrapped.timings(last=0)) == (5, [])
        for step in wrapped.timings():
            assert [rank["rank"] for rank in step["ranks"]] == [0, 1, 2]
            for rank in step["ranks"]:
                assert len(rank["buckets"]) == (4 if me.rank in (0, rank["rank"]) else 0) and rank["backward_us"] > 0
                assert all(each["ready_us"] <= each["start_us"] <= each["end_us"] for each in rank["buckets"])
        with pytest.raises(ValueError, match="negative"):
            wrapped.timings(last=-1)

    def test_a_kept_gradient_is_never_overwritten(me):
        twins = Twins(me, wide_net())
        ways = [
            lambda grad: grad,
            torch.Tensor.detach,
            lambda grad: grad.data,
            lambda grad: grad[3:5].t(),
            torch.Tensor.numpy,
            torch.Tensor.untyped_storage,
            torch.from_dlpack,
            nn.Parameter,
        ]

        def read(kept):
            return torch.empty(0).set_(kept) if isinstance(kept, torch.UntypedStorage) else torch.as_tensor(kept)

        for keep in ways:
            kept = keep(twins.train(net_loss, steps=1).model[2].weight.grad)
            before = read(kept).clone()
            twins.train(net_loss, steps=3)
            assert torch.equal(read(kept), before)

    def test_saving_a_gradient_saves_no_more_than_it(me):
        model = nn.Sequential(*wide_net()[:4], nn.Linear(96, 2000))
        grad, file = Twins(me, model).train(net_loss, steps=2).model[2].weight.grad, io.BytesIO()
        torch.save(grad, file)
        assert file.tell() < grad.nbytes + 4096

    def test_gradients_stay_in_the_users_flat_buffer(me):
        twins = Twins(me, wide_net())
        sizes = [parameter.numel() for parameter in twins.model.parameters()]
        flat = torch.zeros(sum(sizes))
        for parameter, part in zip(twins.model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view(parameter.shape)
        twins.train(net_loss, set_to_none=False)
        torch.testing.assert_close(flat, torch.cat([each.grad.flatten() for each in twins.reference.parameters()]))

    def test_a_wrapper_is_freed_without_the_cycle_collector(me):
        gc.disable()
        try:
            twins = Twins(me, wide_net()).train(net_loss, steps=2)
            remains = [weakref.ref(twins.wrapped), weakref.ref(twins.wrapped.reducer)]
            del twins.wrapped
            assert [each() for each in remains] == [None, None]
        finally:
            gc.enable()
        twins.check()
        assert not twins.model[0].weight._post_accumulate_grad_hooks

    def test_the_users_collectives_may_run_during_backward(me):
        twins = Twins(me, wide_net(), bucket_cap_mb=ONE_EACH)
        total = torch.ones(1)
        twins.model[2 * (me.rank % 2)].weight.register_hook(lambda _: dist.all_reduce(total))
        twins.train(net_loss, steps=3)
        assert total.item() == 27


@cases_on_ranks(backend="gloo")
class TestOnAGlooGroup:
    def test_dense_and_sparse_gradients_are_the_mean(me):
        Twins(me, Tagger()).train(tagger_loss).train(tagger_loss, accumulate=2)

    def test_join_on_a_subgroup(me):
        group = dist.new_group([1, 2])
        if me.rank > 0:
            wrapped = DistributedDataParallel(nn.Sequential(small_net(), nn.BatchNorm1d(3)), process_group=group)
            with wrapped.join():
                for number in range(me.rank):
                    net_loss(wrapped, me.rank, number).backward()
            assert_same_on_all_ranks(wrapped.state_dict().values(), group)
            assert len(wrapped.timings()) == 2
