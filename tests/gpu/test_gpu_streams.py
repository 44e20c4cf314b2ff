"""What only the stand-in can show: who waits for whom, and what is left behind."""

import contextlib
import ctypes
import gc
import math
import os
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import bucketline
from card import cases_on_cards, claim, needs_the_stand_in
from given import FEW_SHAPES, Given, assert_near, dense, exact_mean, reduced, rows, wrap
from hosts import make_site, needs_namespaces, run_on_hosts
from ranks import meet, on_ranks, wait_until

pytestmark = needs_the_stand_in


class Streams:
    """Streams for the trainer that, unlike the stand-in's default one, let the host run ahead."""

    def __init__(self, me, count):
        self.stand_in, self.handles = claim(me), []
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), 0)
        self.call("cuCtxPushCurrent_v2", context)
        for _ in range(count):
            self.call("cuStreamCreateWithPriority", ctypes.byref(handle := ctypes.c_void_p()), 1, 0)
            self.handles.append(handle.value)

    def call(self, name, *arguments):
        assert getattr(self.stand_in.library, name)(*arguments) == 0

    def use(self, number):
        self.stand_in.stream = self.handles[number]

    def synchronize(self):
        self.call("cuStreamSynchronize", ctypes.c_void_p(self.stand_in.stream))

    def clear_first_element(self, tensor):
        """On the current stream, where the stand-in reports it if it is out of order with other work."""
        address, stream = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(self.stand_in.stream)
        self.call("cuMemsetD8Async", address, 0, ctypes.c_size_t(tensor.element_size()), stream)

    @contextlib.contextmanager
    def held(self):
        """No work is done on the device meanwhile, so a host that waited for it would hang."""
        # PyTorch would not give memory that one stream has used to another, as the CPU's allocator does.
        self.synchronize()
        self.use(0)
        self.stand_in.library.stand_in_hold(1)
        try:
            yield
        finally:
            self.stand_in.library.stand_in_hold(0)
        self.synchronize()
        self.stand_in.stream = 0


@cases_on_cards(3)
class TestStreams:
    def test_a_dense_step_never_makes_the_host_wait_and_orders_several_streams(me):
        for dtype in (torch.float32, torch.bfloat16):
            wrapped = wrap(dtype=dtype, bucket_cap_mb=0.001)
            reduced(wrapped, dense(me.rank, 0, dtype=dtype))
            streams, (first, *others) = Streams(me, 3), wrapped.parameters()
            for number, weight in enumerate(others):
                weight.register_hook(lambda _, number=number, streams=streams: streams.use(number % 3))
            # As autograd does, when backward ends.
            first.register_hook(lambda _, streams=streams: streams.use(0))
            with streams.held():
                results = reduced(wrapped, dense(me.rank, 1, dtype=dtype))
            assert_near(results, exact_mean([dense(rank, 1, dtype=dtype) for rank in range(me.size)]), 2e-2)

    def test_a_wait_orders_the_stream_that_is_current_then(me):
        dist.all_reduce(torch.ones(1))
        streams, tensor = Streams(me, 2), torch.ones(100)
        with streams.held():
            dist.all_reduce(tensor)
            work = dist.all_reduce(tensor, async_op=True)
            work.wait()
            assert not work.is_completed()
            streams.use(1)
            work.wait()
            streams.clear_first_element(tensor)
        assert tensor.tolist() == [0, *[me.size**2] * 99]

    def test_a_wait_orders_its_stream_after_a_copy_back_on_another(me):
        dist.all_reduce(torch.ones(1))
        streams, beside_the_copy = Streams(me, 2), torch.ones(1)
        with streams.held():
            work = dist.all_reduce(torch.ones(3, 2).t(), async_op=True)
            # Here PyTorch's copy and its allocator know no streams, so these stand for them.
            _kept = list(work._on_done.__self__._copies)
            streams.clear_first_element(beside_the_copy)
            work.wait()
            streams.use(1)
            work.wait()
            streams.clear_first_element(beside_the_copy)

    def test_a_tensor_is_kept_until_its_own_stream_has_waited(me):
        dist.all_reduce(torch.ones(1))
        streams, memory = Streams(me, 2), torch.ones(100).numpy()
        with streams.held():
            owner = weakref.ref(view := memory[:])
            work = dist.all_reduce(torch.from_numpy(view), async_op=True)
            (call,) = work._running
            del view, work
            streams.use(1)
            call.wait(None)
            assert owner() is not None
            streams.use(0)
            call.wait(None)
            assert owner() is None and not call.is_done()
        assert (memory == me.size).all()

    def test_a_blocking_collective_lies_between_the_work_before_and_after_it(me):
        dist.all_reduce(torch.ones(1))
        streams, tensor = Streams(me, 1), torch.ones(3)
        with streams.held():
            streams.clear_first_element(tensor)
            dist.all_reduce(tensor)
            streams.clear_first_element(tensor[1:])
        assert tensor.tolist() == [0, 0, me.size]

    def test_a_bucket_is_packed_between_the_work_before_and_after_it_on_each_stream(me):
        def after_the_launch(_):
            streams.use(0)
            streams.clear_first_element(first.grad[1:])

        wrapped = wrap([(3,)] * 3, bucket_cap_mb=24 / 2**20)
        reduced(wrapped, [torch.ones(3)] * 3)
        streams, (third, second, first) = Streams(me, 2), wrapped.parameters()
        first.register_post_accumulate_grad_hook(lambda _: streams.clear_first_element(first.grad))
        second.register_hook(lambda _: streams.use(1))
        third.register_hook(after_the_launch)
        with streams.held():
            results = reduced(wrapped, [torch.ones(3)] * 3)
        assert [result.tolist() for result in results] == [[1, 1, 1], [1, 1, 1], [0, 1, 1]]

    def test_a_barrier_waits_for_the_collectives_before_it(me):
        dist.all_reduce(torch.ones(1))
        streams, tensor = Streams(me, 1), torch.ones(3)
        with streams.held():
            dist.all_reduce(tensor, async_op=True)
            threading.Timer(0.5, streams.stand_in.library.stand_in_hold, [0]).start()
            dist.barrier()
            assert tensor.tolist() == [me.size] * 3

    def test_a_forward_does_not_wait_for_the_other_ranks_to_broadcast_buffers(me):
        model = Given(FEW_SHAPES, torch.float32)
        model.register_buffer("count", torch.ones(3))
        wrapped, store = bucketline.DistributedDataParallel(model), dist.group.WORLD.get_group_store()
        reduced(wrapped, dense(me.rank, 0))
        model.count += me.rank
        with Streams(me, 1).held():
            if me.rank:
                store.wait([f"forward {me.rank - 1}"])
            loss = wrapped(dense(me.rank, 1))
            store.set(f"forward {me.rank}", "is queued")
        loss.backward()
        assert model.count.tolist() == [1, 1, 1]

    def test_work_after_a_backward_that_raised_comes_after_the_sums_in_place(me):
        def fail(_):
            raise ArithmeticError("in backward")

        wrapped = wrap([(3,)] * 3, bucket_cap_mb=1e-6, gradient_as_bucket_view=True)
        for _ in range(2):
            reduced(wrapped, [torch.ones(3)] * 3)
        streams, (last, _, first) = Streams(me, 1), wrapped.parameters()
        if me.rank == 1:
            last.register_hook(fail)
        wrapped.zero_grad(set_to_none=False)
        with streams.held():
            with pytest.raises(ArithmeticError if me.rank == 1 else RuntimeError, match=r"in backward|on rank 1"):
                wrapped([torch.ones(3)] * 3).backward()
            streams.clear_first_element(first.grad)
        assert first.grad.tolist() == [0, 1, 1]


@on_ranks(3)
def test_steps_and_wrappers_leave_nothing_behind(me):
    def live():
        return [stand_in.count(f"live {what}") for what in ("bytes", "events", "streams", "communicators")]

    def train(steps, most_events):
        wrapped = wrap(bucket_cap_mb=1e-6)
        for step in range(steps):
            reduced(wrapped, dense(me.rank, step))
        # The watchdog frees the events of finished collectives in its own time.
        wait_until(lambda: live()[1] <= most_events)
        return live()[1]

    def at_rest():
        gc.collect()
        wait_until(lambda: live()[1:] == [0, 0, 1])
        time.sleep(0.2)
        return live()

    stand_in = claim(me)
    # Long enough for a step whose gradient norms are sampled, which pins words of another length.
    few, before = train(12, math.inf), at_rest()
    train(40, 2 * few)
    # The second wrapper took the communicator that the first had left.
    assert at_rest() == before
    bucketline._native.close_spare_communicators()
    assert stand_in.count("live communicators") == 0


@on_ranks(3, dies=[1])
def test_results_that_were_queued_when_a_rank_died_become_nan(me):
    stand_in, model = claim(me), Given(FEW_SHAPES, torch.float32)
    model.register_buffer("count", torch.ones(3))
    wrapped = bucketline.DistributedDataParallel(model)
    reduced(wrapped, dense(me.rank, 0))
    with Streams(me, 1).held():
        results = reduced(wrapped, dense(me.rank, 1))
        meet(me, "queued")
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while stand_in.count("live communicators"):
            time.sleep(0.05)
    assert all(result.isnan().all() for result in results)
    assert model.count.isnan().all() or me.rank == 0
    wrapped.require_forward_param_sync = False
    with pytest.raises(RuntimeError, match=r"step 1, broadcast of buffers.*rank 1 died"):
        reduced(wrapped, dense(me.rank, 2))


@on_ranks(3)
def test_ranks_that_had_queued_their_broadcast_hear_which_buffer_differs(me):
    claim(me)
    model = Given(FEW_SHAPES, torch.float32)
    model.register_buffer("count", torch.ones(3))
    wrapped = bucketline.DistributedDataParallel(model)
    reduced(wrapped, dense(me.rank, 0))
    if me.rank == 1:
        model.count = None
    with Streams(me, 1).held(), pytest.raises(RuntimeError, match="count became None"):
        reduced(wrapped, dense(me.rank, 1))


@on_ranks(3)
def test_no_rank_takes_stale_data_from_one_that_has_aborted(me):
    def abort_before_the_device_gets_there(group, calls_before):
        while stand_in.count("nccl calls") == calls_before:
            time.sleep(0.01)
        # An abort among the calls of one collective would be the easier case: the others would only wait in vain.
        time.sleep(1)
        group.abort()
        stand_in.library.stand_in_hold(0)

    # So many rows that the whole table is summed.
    stand_in, ones, table = claim(me), torch.ones(100), rows(me.rank, 0, (40, 3), 400)
    dist.all_reduce(torch.ones(1))
    streams = Streams(me, 1)
    for tensor, stream in [(ones, streams.handles[0]), (table, 0)]:
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group)
        stand_in.stream = stream
        if me.rank == 1:
            stand_in.library.stand_in_hold(1)
            arguments = (group, stand_in.count("nccl calls"))
            threading.Thread(target=abort_before_the_device_gets_there, args=arguments).start()
        with pytest.raises(
            RuntimeError, match="shut down" if me.rank == 1 else "rank 1 exited or left|aborted on rank 1"
        ):
            dist.all_reduce(tensor, group=group)
            dist.barrier(group)
        streams.synchronize()
        stand_in.stream = 0
        dist.barrier()
    assert ones.isnan().all() and stand_in.library.stand_in_fault() is None


@needs_namespaces
@pytest.mark.parametrize("is_cut", [False, True], ids=["answered", "cut"])
def test_no_rank_on_another_host_takes_stale_data(is_cut):
    def on_rank(me):
        # The stand-in's ranks meet outside the hosts, so their link outlasts the cut.
        site.leave()
        stand_in, ones = claim(me), torch.ones(100)
        dist.all_reduce(torch.ones(1))
        streams = Streams(me, 1)
        streams.use(0)
        stand_in.library.stand_in_hold(me.rank == 1)
        dist.all_reduce(ones)
        meet(me, "queued")
        if me.rank == 1:
            if is_cut:
                site.cut(1)
            dist.group.WORLD.abort()
            stand_in.library.stand_in_hold(0)
        streams.synchronize()
        return bool(ones.isnan().all())

    # A rank that waited for the longer timeout, although it has its answers, would exceed the test's own.
    environment = {"BUCKETLINE_LINK_TIMEOUT": "3" if is_cut else "600"}
    with make_site(2) as site:
        assert run_on_hosts(on_rank, [0, 1, 0], site, environment=environment) == [True] * 3
