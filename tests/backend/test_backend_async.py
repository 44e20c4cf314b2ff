"""Background collectives, their futures, and messages."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ranks import on_ranks


def signals(me):
    """A way to hold a rank back that does not involve the group."""
    return dist.FileStore(str(me.folder / "signals"), -1)


@on_ranks()
def test_nothing_blocks_until_the_peers_arrive(me):
    store = signals(me)
    if me.rank:
        store.wait(["started"])
    work = dist.all_reduce(own := torch.ones(2), async_op=True)
    future = work.get_future().then(lambda done: done.value()[0] * 2)
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="still running"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed() and not future.done()
        store.set("started", "")
    assert future.wait().tolist() == [6, 6]
    assert work.wait() and work.is_completed() and work.exception() is None and work.result()[0] is own


@on_ranks()
def test_background_and_blocking_calls_keep_their_order(me):
    tensors = [torch.full((1 + 997 * at,), float(at)) for at in range(60)]
    works = [dist.all_reduce(tensor, async_op=at % 4 != 3) for at, tensor in enumerate(tensors)]
    for work in filter(None, reversed(works)):
        work.wait()
    assert all(tensor.eq(3 * at).all() for at, tensor in enumerate(tensors))


@on_ranks()
@pytest.mark.parametrize(
    "later", [dist.barrier, lambda: dist.barrier(async_op=True).wait(), lambda: dist.all_reduce(torch.ones(1))]
)
def test_a_later_call_puts_earlier_results_in_place(me, later):
    tensors = [torch.ones(2, 3), torch.ones(2, 3).t(), torch.ones(2).to_sparse()]
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    later()
    assert all(tensor.to_dense().eq(3).all() for tensor in tensors)


@on_ranks()
def test_a_callback_may_wait_for_other_collectives(me):
    def again(done):
        tensor = dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]
        dist.all_reduce(tensor)
        return tensor

    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait().item() == 27


@on_ranks()
def test_a_futures_callbacks_have_run_when_its_work_has_been_waited_for(me):
    def average(done):
        time.sleep(0.2)
        done.value()[0].div_(me.size)

    time.sleep(0.3 * bool(me.rank))
    work = dist.all_reduce(values := torch.ones(4), async_op=True)
    work.get_future().then(average)
    work.wait()
    assert values.eq(1).all()


@on_ranks()
def test_an_error_reaches_the_work_and_its_future(me):
    work = dist.all_reduce(torch.ones(1 + me.rank), async_op=True)
    future = work.get_future()
    for wait in (future.wait, future.then(lambda done: done.value()).wait, work.wait, work.result):
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            wait()
    assert work.is_completed() and not work.is_success() and isinstance(work.exception(), dist.DistBackendError)


@on_ranks(2)
def test_finished_work_keeps_no_tensor_alive(me):
    gc.disable()
    for make in (torch.clone, torch.t, torch.Tensor.to_sparse):
        tensor = make(torch.ones(2, 3))
        dist.all_reduce(tensor, async_op=True).wait()
        dist.all_reduce(torch.ones(1))
        watch = weakref.ref(tensor)
        del tensor
        assert watch() is None


@on_ranks(2, 3, 5)
def test_messages_go_round_a_ring(me):
    after, before = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    for shape in [(), (0,), (3, 2), (700, 500)]:
        received = torch.zeros(shape).t()
        sent = torch.full(received.shape, float(me.rank))
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
        ):
            work.wait()
        assert received.eq(before).all()


@on_ranks(2)
def test_tags_pick_messages_while_collectives_go_on(me):
    tensors = [torch.full((100_000,), float(tag) if me.rank else -1.0) for tag in range(3)]
    sends = [dist.isend(tensor, 0, tag=tag) for tag, tensor in enumerate(tensors) if me.rank]
    dist.barrier()
    for tag in () if me.rank else (2, 0, 1):
        assert dist.recv(tensors[tag], 1, tag=tag) == 1
    assert all(work.wait() for work in sends)
    assert all(tensor.eq(tag).all() for tag, tensor in enumerate(tensors))


@on_ranks()
def test_a_receive_from_any_rank_names_the_sender(me):
    group = dist.new_group([1, 2])
    if me.rank:
        dist.send(torch.tensor(me.rank), 0)
    else:
        own = torch.tensor(0)
        assert {(dist.recv(own), own.item()) for _ in range(2)} == {(1, 1), (2, 2)}
    if me.rank == 2:
        dist.send_object_list(["hello"], 1, group)
        dist.send(torch.tensor(7), 1, group)
    elif me.rank == 1:
        assert dist.recv_object_list(objects := [None], 2, group) == 2 and objects == ["hello"]
        assert dist.recv(torch.tensor(0), group=group) == 2


@on_ranks(2)
def test_a_message_of_another_type_is_refused(me):
    if me.rank:
        dist.send(torch.ones(2, dtype=torch.int32), 0)
    else:
        with pytest.raises(
            dist.DistBackendError, match="expects 2 elements of float32, but rank 1 sent 2 elements of int32"
        ):
            dist.recv(torch.ones(2), 1)
