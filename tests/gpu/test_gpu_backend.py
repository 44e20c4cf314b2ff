"""The backend's collectives on a device's tensors."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn

from card import DEVICE, SEVERAL, cases_on_cards
from given import assert_near, exact_mean, rows
from ranks import seeded
from reference import assert_gradients_match, batch, small_net

Op = dist.ReduceOp


def numbers(rank, length=37, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in every type."""
    return torch.randint(1, 4, (length,), generator=seeded(rank, length)).to(DEVICE, dtype)


def stacked(me, length=37):
    return torch.stack([numbers(rank, length, torch.int64) for rank in range(me.size)])


@cases_on_cards()
class TestCollectives:
    def test_all_reduce_of_every_type(me):
        expected = {Op.SUM: stacked(me).sum(0), Op.PRODUCT: stacked(me).prod(0), Op.MAX: stacked(me).amax(0)}
        floats, integers = (
            [torch.float16, torch.bfloat16, torch.float32, torch.float64],
            [torch.uint8, torch.int16, torch.int64],
        )
        for dtype in floats + integers:
            for op, result in expected.items():
                tensor = numbers(me.rank, dtype=dtype)
                dist.all_reduce(tensor, op)
                torch.testing.assert_close(tensor, result.to(dtype))

    def test_reductions_that_nccl_lacks(me):
        flags, bits = numbers(me.rank) == 1, torch.tensor([1 << me.rank], device=DEVICE)
        parts = torch.full((3,), 1 + 2j, device=DEVICE) * (me.rank + 1)
        works = [
            dist.all_reduce(each, op, async_op=True) for each, op in [(flags, Op.SUM), (bits, Op.BXOR), (parts, Op.AVG)]
        ]
        assert all(work.wait() for work in works)
        assert flags.equal((stacked(me) == 1).any(0)) and bits.item() == 2**me.size - 1
        torch.testing.assert_close(parts, torch.full_like(parts, (1 + 2j) * (me.size + 1) / 2))

    def test_reduce_and_broadcast_of_a_strided_tensor(me):
        root, tensor = me.size - 1, numbers(me.rank, 40).view(5, 8).t()
        dist.reduce(tensor, root)
        own, total = numbers(me.rank, 40), stacked(me, 40).sum(0).float()
        assert tensor.t().flatten().equal(total if me.rank == root else own)
        dist.broadcast(tensor, root)
        assert tensor.t().flatten().equal(total)

    def test_all_gather_in_every_layout(me):
        whole = torch.empty(me.size * 37, device=DEVICE)
        dist.all_gather_into_tensor(whole, numbers(me.rank))
        assert whole.equal(stacked(me).flatten().float())
        own = whole.zero_().view(me.size, 37)[me.rank].copy_(numbers(me.rank))
        dist.all_gather_into_tensor(whole, own)
        assert whole.equal(stacked(me).flatten().float())
        # One rank's outputs lie end to end and the others' do not, yet all must make the same calls to NCCL.
        parts = [part.clone() if me.rank else part for part in whole.zero_().view(me.size, 37)]
        dist.all_gather(parts, numbers(me.rank))
        assert torch.stack(parts).equal(stacked(me).float())
        uneven = [torch.empty(3 * rank, device=DEVICE) for rank in range(me.size)]
        dist.all_gather(uneven, numbers(me.rank, 3 * me.rank))
        assert all(part.equal(numbers(rank, 3 * rank)) for rank, part in enumerate(uneven))

    def test_reduce_scatter_in_every_layout(me):
        total = stacked(me, 6 * me.size).sum(0).float()
        for place in [
            torch.empty(6, device=DEVICE),
            slice(6 * me.rank, 6 * me.rank + 6),
            slice(1, 7) if me.size > 1 else slice(6),
        ]:
            whole = numbers(me.rank, 6 * me.size)
            output = whole[place] if isinstance(place, slice) else place
            dist.reduce_scatter_tensor(output, whole)
            assert output.equal(total[6 * me.rank :][:6])
        output = torch.empty(2 * me.rank, device=DEVICE)
        dist.reduce_scatter(output, [numbers(me.rank, 2 * rank) for rank in range(me.size)])
        assert output.equal(stacked(me, 2 * me.rank).sum(0).float())

    def test_all_to_all_gather_and_scatter(me):
        outputs = [torch.empty(rank + 2 * me.rank, device=DEVICE) for rank in range(me.size)]
        dist.all_to_all(outputs, [numbers(me.rank, me.rank + 2 * rank) for rank in range(me.size)])
        assert all(part.equal(numbers(rank, rank + 2 * me.rank)) for rank, part in enumerate(outputs))
        in_place = numbers(me.rank, me.size)
        dist.all_to_all_single(in_place, in_place)
        assert in_place.equal(stacked(me, me.size)[:, me.rank].float())
        gathered = [torch.empty(37, device=DEVICE) for _ in range(me.size)] if me.rank == 0 else None
        dist.gather(numbers(me.rank), gathered, 0)
        dist.scatter(back := torch.empty(37, device=DEVICE), gathered, 0)
        assert back.equal(numbers(me.rank))

    def test_sparse_all_reduce(me):
        for dtype in (torch.float32, torch.int64):
            tensor = rows(me.rank, 0, (50, 3), 20, dtype).to(DEVICE)
            dist.all_reduce(tensor, async_op=True).wait()
            (mean,) = exact_mean([[rows(rank, 0, (50, 3), 20, dtype)] for rank in range(me.size)])
            assert tensor.is_coalesced() and tensor.device.type == DEVICE
            assert_near([tensor.cpu()], [mean * me.size], 1e-5)

    def test_background_work_keeps_its_tensors_alive_and_gives_a_future(me):
        for _ in range(20):
            dist.all_reduce(numbers(me.rank, 100_000), async_op=True)
        work = dist.all_reduce(numbers(me.rank), async_op=True)
        doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
        assert doubled.equal(2 * stacked(me).sum(0).float())
        assert work.wait(datetime.timedelta(seconds=60)) and work.is_completed()

    def test_pytorchs_own_wrapper_runs_on_it(me):
        model, reference = small_net().to(DEVICE), small_net().double()
        reference.load_state_dict(model.state_dict())
        wrapped = nn.parallel.DistributedDataParallel(model)
        for step in range(3):
            model.zero_grad()
            reference.zero_grad()
            wrapped(batch(me.rank, step).to(DEVICE)).sum().backward()
            sum(reference(batch(rank, step).double()).sum() / me.size for rank in range(me.size)).backward()
            assert_gradients_match(model, reference)


@cases_on_cards(SEVERAL)
class TestBetweenRanks:
    def test_messages_in_a_ring(me):
        received, before = torch.empty(37, device=DEVICE), (me.rank - 1) % me.size
        works = [dist.isend(numbers(me.rank), (me.rank + 1) % me.size), dist.irecv(received, before)]
        assert all(work.wait() for work in works) and received.equal(numbers(before))

    def test_a_future_for_a_message_does_not_wait_for_it(me):
        received, before = torch.empty(37, device=DEVICE), (me.rank - 1) % me.size
        future = dist.irecv(received, before).get_future()
        dist.send(numbers(me.rank), (me.rank + 1) % me.size)
        assert future.wait()[0].equal(numbers(before))

    def test_calls_that_differ_raise_before_they_reach_the_device(me):
        dist.all_reduce(numbers(me.rank))
        with pytest.raises(RuntimeError, match=r"rank 1 asked for all_reduce #\d+ \(float32\[5\]"):
            dist.all_reduce(numbers(me.rank, 5 if me.rank == 1 else 6))
        with pytest.raises(RuntimeError, match="rank 1 sends 8 bytes to rank 0, which expects 4"):
            inputs = [numbers(0, 2 if me.rank == 1 else 1) for _ in range(me.size)]
            dist.all_to_all([numbers(0, 1) for _ in range(me.size)], inputs)
        dist.all_reduce(tensor := numbers(me.rank))
        assert tensor.equal(stacked(me).sum(0).float())
