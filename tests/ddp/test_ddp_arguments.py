"""The arguments and methods that the wrapper inherits."""

import inspect
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import distributed as stock

from bucketline import DistributedDataParallel
from ranks import cases_on_ranks, on_ranks
from reference import ONE_EACH, Branches, Twins, batch, net_loss, small_net, wide_net

STOCK_ARGUMENTS = list(inspect.signature(stock.DistributedDataParallel).parameters)


def needs(name):
    present = name in STOCK_ARGUMENTS or hasattr(stock.DistributedDataParallel, name)
    return pytest.mark.skipif(not present, reason=f"this PyTorch has no {name}")


def marked_by_rank(me):
    model = nn.Linear(6, 1)
    nn.init.constant_(model.bias, me.rank)
    model.register_buffer("mark", torch.tensor(me.rank))
    return model


def marks_seen(me, **options):
    """The buffer after wrapping, and after a forward that this rank began with its own."""
    wrapped = DistributedDataParallel(marked_by_rank(me), **options)
    at_first = wrapped.module.mark.item()
    wrapped.module.mark.fill_(me.rank)
    net_loss(wrapped, me.rank, 0).backward()
    return at_first, wrapped.module.mark.item()


def varying_loss(model, rank, number):
    return model(batch(rank, number), [0, 1][: 1 + (rank + number) % 2])


@cases_on_ranks()
class TestArguments:
    def test_buffers_follow_broadcast_buffers(me):
        assert marks_seen(me) == (0, 0)
        assert marks_seen(me, broadcast_buffers=False) == (me.rank, me.rank)

    def test_init_sync_off_keeps_each_ranks_state(me):
        model = DistributedDataParallel(marked_by_rank(me), init_sync=False).module
        assert (model.bias.item(), model.mark.item()) == (me.rank, me.rank)

    def test_arguments_by_position(me):
        values = dict(device_ids=None, output_device=None, dim=1, broadcast_buffers=False, init_sync=False)
        values |= dict(process_group=dist.new_group(), bucket_cap_mb=ONE_EACH, find_unused_parameters=True)
        wrapped = DistributedDataParallel(marked_by_rank(me), *values.values())
        net_loss(wrapped, me.rank, 0).backward()
        assert (wrapped.dim, wrapped.process_group, wrapped.find_unused_parameters) == (
            1,
            values["process_group"],
            True,
        )
        assert (wrapped.module.bias.item(), wrapped.module.mark.item()) == (me.rank, me.rank)
        assert len(wrapped.plan().buckets) == 2

    def test_hints_never_change_the_result(me):
        hints = ["find_unused_parameters", "static_graph", "skip_all_reduce_unused_params", "check_reduction"]
        for hint in sorted({*hints, "batched_grad_copy"}.intersection(STOCK_ARGUMENTS)):
            Twins(me, Branches(small_net(), small_net(), small_net()), **{hint: True}).train(varying_loss, steps=3)

    def test_gradients_as_bucket_views_keep_their_memory(me):
        twins = Twins(me, small_net(), gradient_as_bucket_view=True).train(net_loss, steps=1)
        kept = [parameter.grad for parameter in twins.model.parameters()]
        twins.train(net_loss, steps=1)
        assert [each.data_ptr() for each in kept] == [each.grad.data_ptr() for each in twins.model.parameters()]

    def test_delayed_parameters_are_reduced_last(me):
        model = small_net()
        delayed = dict(delay_all_reduce_named_params=[("2.bias", model[2].bias)])
        with pytest.raises(ValueError, match="at the same time"):
            DistributedDataParallel(model, **delayed)
        twins = Twins(me, model, bucket_cap_mb=ONE_EACH, param_to_hook_all_reduce=model[0].weight, **delayed)
        assert twins.train(net_loss).wrapped.plan().buckets[-1].parameters == ["2.bias"]

    def test_wrong_arguments(me):
        with pytest.raises(ValueError, match="device_ids"):
            DistributedDataParallel(small_net(), device_ids=[0])
        with pytest.raises(TypeError, match="bucket_size"):
            DistributedDataParallel(small_net(), bucket_size=3)
        with pytest.raises(RuntimeError, match="requires a gradient"):
            DistributedDataParallel(small_net().requires_grad_(False))
        with pytest.raises(RuntimeError, match="on the CPU and on CUDA"):
            DistributedDataParallel(small_net().to("meta"))

    def test_the_four_refusals(me):
        with pytest.raises(NotImplementedError, match="device_mesh"):
            DistributedDataParallel(small_net(), device_mesh=types.SimpleNamespace())
        with pytest.raises(NotImplementedError, match="mixed_precision"):
            DistributedDataParallel(small_net(), mixed_precision=stock._MixedPrecision(torch.float16))
        with (
            torch._dynamo.config.patch(optimize_ddp="python_reducer"),
            pytest.raises(NotImplementedError, match="python_reducer"),
        ):
            DistributedDataParallel(small_net())
        wrapped = DistributedDataParallel(small_net())
        with pytest.raises(NotImplementedError, match="optimizer-in-backward"):
            wrapped._register_fused_optim(torch.optim.SGD, 0.1)
        _apply_optimizer_in_backward(torch.optim.SGD, wrapped.parameters(), {"lr": 0.1})
        for attempt in (lambda: wrapped(batch(0, 0)), lambda: DistributedDataParallel(wrapped.module)):
            with pytest.raises(NotImplementedError, match="optimizer-in-backward"):
                attempt()

    def test_inherited_methods(me):
        wrapped = DistributedDataParallel(marked_by_rank(me))
        assert isinstance(wrapped, stock.DistributedDataParallel)
        assert (wrapped.join_device.type, wrapped.join_process_group) == ("cpu", dist.group.WORLD)
        assert wrapped.join_hook().ddp is wrapped
        assert wrapped.broadcast_buffers and wrapped.will_sync_module_buffers()
        assert wrapped.eval() is wrapped and not wrapped.module.training
        assert wrapped.scatter((1,), {"a": 2}, [0]) == (((1,),), ({"a": 2},))
        assert wrapped.to_kwargs((1,), {"a": 2}, 0) == (((1,),), ({"a": 2},))
        assert wrapped.gather([None, None], "cpu") is None
        wrapped._set_ddp_runtime_logging_sample_rate(5)
        wrapped._set_static_graph()
        wrapped._check_reducer_finalized()
        assert wrapped._get_ddp_logging_data()["world_size"] == 3

    def test_a_buffer_hook_is_awaited_by_backward(me):
        def add_up(_, buffers):
            return [dist.all_reduce(buffer, async_op=True).get_future() for buffer in buffers.values()]

        wrapped = DistributedDataParallel(marked_by_rank(me), init_sync=False)
        wrapped._register_buffer_comm_hook(None, add_up)
        net_loss(wrapped, me.rank, 0).backward()
        assert wrapped.module.mark.item() == 3


@needs("forward_sync_buffers")
@on_ranks()
def test_buffers_follow_forward_sync_buffers(me):
    assert marks_seen(me, forward_sync_buffers=False) == (0, me.rank)
    assert marks_seen(me, forward_sync_buffers=True, broadcast_buffers=False) == (0, 0)


@needs("lazy_bucket_allocation")
@on_ranks()
def test_lazy_buckets_are_released_between_steps(me):
    def shared_kib():
        return int(Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0])

    for view in (False, True):
        twins = Twins(me, nn.Linear(6, 200_000), lazy_bucket_allocation=True, gradient_as_bucket_view=view)
        twins.train(net_loss, steps=2).train(net_loss, steps=2, set_to_none=False)
        twins.train(net_loss, steps=1)
        in_use = shared_kib()
        twins.zero_grad()
        assert in_use - shared_kib() >= twins.model.weight.nbytes // 1024


@needs("finalize_backward")
@on_ranks()
def test_manual_finalization(me):
    for view in (False, True):
        twins = Twins(me, wide_net(), bucket_cap_mb=ONE_EACH, gradient_as_bucket_view=view)
        twins.wrapped.require_manual_backward_finalization = True
        assert twins.wrapped.should_finalize_after_backward
        for _ in range(3):
            twins.zero_grad()
            with pytest.raises(RuntimeError, match="must follow"):
                twins.wrapped.finalize_backward()
            twins.backward(net_loss)
            with pytest.raises(RuntimeError, match="finalize_backward"):
                twins.wrapped(batch(0, 0))
            twins.wrapped.finalize_backward()
            twins.check()
        twins.wrapped.require_manual_backward_finalization = False
        twins.train(net_loss, steps=1)
