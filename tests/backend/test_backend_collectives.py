"""Every collective of the backend, in each of its forms and on each kind of tensor."""

import functools
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from ranks import on_ranks, seeded

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]


def values(key, shape=(4, 6), dtype=torch.float32):
    """Small whole numbers, so that every reduction is exact in every type."""
    real, imaginary = torch.randint(
        0 if dtype in (torch.bool, torch.uint8) else -2, 3, (2, *shape), generator=seeded(key)
    )
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype).clone()


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.t().contiguous().t()


KINDS = {
    "plain": values,
    "several rounds": lambda key: values(key, (70_001,)),
    "empty": lambda key: values(key, (0, 3)),
    "0-dim": lambda key: values(key, ()),
    "transposed": lambda key: values(key).t(),
    "with gaps": lambda key: values(key)[1:, ::2],
    "at an odd address": lambda key: values(key, (9,), torch.int8)[1:],
    "channels last": lambda key: values(key, (2, 3, 2, 2)).contiguous(memory_format=torch.channels_last),
    "complex": lambda key: values(key, dtype=torch.complex64),
    "negated view": lambda key: values(key, (1,), torch.complex64).conj().imag,
    "bool": lambda key: values(key, dtype=torch.bool),
    "requires grad": lambda key: values(key).requires_grad_(),
    "requires grad, transposed": lambda key: values(key).t().requires_grad_(),
    "inference": lambda key: in_inference_mode(values(key)),
}


def total(tensors):
    return functools.reduce(torch.add, tensors).detach()


def all_reduce(me, make, run):
    run(dist.all_reduce, own := make(me.rank))
    same(own, total(map(make, range(me.size))))


def all_reduce_coalesced(me, make, run):
    run(dist.all_reduce_coalesced, own := [make(me.rank), make(10 + me.rank)])
    same(own, [total(make(first + rank) for rank in range(me.size)) for first in (0, 10)])


def reduce(me, make, run):
    run(dist.reduce, own := make(me.rank), me.size - 1)
    same(own, total(map(make, range(me.size))) if me.rank == me.size - 1 else make(me.rank))


def broadcast(me, make, run):
    run(dist.broadcast, own := make(me.rank), me.size - 1)
    same(own, make(me.size - 1))


def all_gather(me, make, run):
    run(dist.all_gather, parts := [make(99) for _ in range(me.size)], make(me.rank))
    same(parts, [make(rank) for rank in range(me.size)])


def all_gather_coalesced(me, make, run):
    run(dist.all_gather_coalesced, parts := [[make(99), make(99)] for _ in range(me.size)], [make(me.rank), make(7)])
    same(parts, [[make(rank), make(7)] for rank in range(me.size)])


def all_gather_into_tensor(me, make, run):
    expected = torch.stack([make(rank) for rank in range(me.size)]).detach()
    run(dist.all_gather_into_tensor, whole := expected.new_zeros(*expected.shape, 2)[..., 0], make(me.rank))
    same(whole, expected)


def reduce_scatter(me, make, run):
    run(dist.reduce_scatter, own := make(99), [make(10 * me.rank + to) for to in range(me.size)])
    same(own, total(make(10 * rank + me.rank) for rank in range(me.size)))


def reduce_scatter_tensor(me, make, run):
    run(dist.reduce_scatter_tensor, own := make(99), torch.stack([make(10 * me.rank + to) for to in range(me.size)]))
    same(own, total(make(10 * rank + me.rank) for rank in range(me.size)))


def gather(me, make, run):
    parts = [make(99) for _ in range(me.size)] if me.rank == me.size - 1 else None
    run(dist.gather, make(me.rank), parts, me.size - 1)
    same(parts, parts and [make(rank) for rank in range(me.size)])


def scatter(me, make, run):
    parts = [make(rank) for rank in range(me.size)] if me.rank == me.size - 1 else None
    run(dist.scatter, own := make(99), parts, me.size - 1)
    same(own, make(me.rank))


def all_to_all(me, make, run):
    run(
        dist.all_to_all, parts := [make(99) for _ in range(me.size)], [make(10 * me.rank + to) for to in range(me.size)]
    )
    same(parts, [make(10 * rank + me.rank) for rank in range(me.size)])


def all_to_all_single(me, make, run):
    sent = torch.stack([make(10 * me.rank + to) for to in range(me.size)])
    run(dist.all_to_all_single, whole := torch.zeros_like(sent), sent)
    same(whole, torch.stack([make(10 * rank + me.rank) for rank in range(me.size)]))


MOVING = [
    broadcast,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    gather,
    scatter,
    all_to_all,
    all_to_all_single,
]
REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]


def at_once(collective, *arguments):
    collective(*arguments)


def in_background(collective, *arguments):
    collective(*arguments, async_op=True).wait()


def check(me, collective, name, make, run=at_once):
    # Some of these forms are deprecated in the later releases of PyTorch.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            collective(me, make, run)
        except Exception as error:
            raise AssertionError(f"{collective.__name__} of {name}") from error


@on_ranks(1, 2, 3, 5, timeout=20)
@pytest.mark.parametrize("run", [at_once, in_background])
def test_every_collective_takes_every_kind_of_tensor(me, run):
    for collective in REDUCING + MOVING:
        for name, make in KINDS.items():
            check(me, collective, name, make, run)


@on_ranks()
def test_a_blocking_all_reduce_meets_one_in_the_background(me):
    run = in_background if me.rank == 1 else at_once
    typed = {dtype: functools.partial(values, dtype=dtype) for dtype in [*FLOATS, *INTEGERS]}
    for name, make in (KINDS | typed).items():
        check(me, all_reduce, name, make, run)


@on_ranks()
def test_every_type_is_moved_and_summed(me):
    for dtype in [*FLOATS, *INTEGERS, *COMPLEX, torch.float8_e4m3fn, torch.uint32]:
        for collective in MOVING if dtype in (torch.float8_e4m3fn, torch.uint32) else MOVING + REDUCING:
            check(me, collective, dtype, functools.partial(values, dtype=dtype))


@on_ranks(1, 2, 3, 5)
def test_every_operation(me):
    cases = [
        (ReduceOp.SUM, torch.add, FLOATS + INTEGERS + COMPLEX),
        (ReduceOp.AVG, torch.add, FLOATS + INTEGERS),
        (ReduceOp.PRODUCT, torch.mul, [*FLOATS, *INTEGERS, torch.bool]),
        (ReduceOp.MIN, torch.minimum, [*FLOATS, *INTEGERS, torch.bool]),
        (ReduceOp.MAX, torch.maximum, [*FLOATS, *INTEGERS, torch.bool]),
        (ReduceOp.BAND, torch.bitwise_and, [*INTEGERS, torch.bool]),
        (ReduceOp.BOR, torch.bitwise_or, [*INTEGERS, torch.bool]),
        (ReduceOp.BXOR, torch.bitwise_xor, [*INTEGERS, torch.bool]),
    ]
    for op, combine, dtypes in cases:
        for dtype in dtypes:
            make = functools.partial(values, shape=(me.size, 70), dtype=dtype)
            expected = functools.reduce(combine, map(make, range(me.size)))
            if op == ReduceOp.AVG:
                expected = (expected.double() / me.size).to(dtype)
            check_reductions(me, make(me.rank), op, expected)


def check_reductions(me, own, op, expected):
    dist.all_reduce(everywhere := own.clone(), op)
    dist.reduce(at_root := own.clone(), 0, op)
    dist.reduce_scatter(share := torch.empty_like(own[0]), list(parts := own.clone()), op)
    same([everywhere, at_root, share, parts], [expected, own if me.rank else expected, expected[me.rank], own])


@on_ranks(1, 3)
def test_premul_sum_takes_each_ranks_own_factor(me):
    expected = total(values(rank, (me.size, 5)) * (rank + 0.5) for rank in range(me.size))
    for factor in (me.rank + 0.5, torch.tensor([me.rank + 0.5])):
        check_reductions(me, values(me.rank, (me.size, 5)), dist._make_nccl_premul_sum(factor), expected)


@on_ranks()
def test_halves_are_rounded_once(me):
    own = torch.tensor([[2048.0, 60000.0], [1.0, 60000.0], [1.0, -60000.0]], dtype=torch.float16)[me.rank]
    dist.all_reduce(own)
    assert own.tolist() == [2050, 60000]


@on_ranks()
def test_flushing_denormals_changes_no_result(me):
    for async_op in (False, True):
        for count in (3, 100_000):
            tiny = torch.ones(count, dtype=torch.int32).view(torch.float32)
            torch.set_flush_denormal(me.rank != 1)
            if work := dist.all_reduce(tiny, async_op=async_op):
                work.wait()
            assert tiny.view(torch.int32).eq(3).all()


@on_ranks()
def test_conjugate_and_expanded_views(me):
    group, make = dist.group.WORLD, KINDS["complex"]
    group.allreduce(own := make(me.rank).conj()).wait()
    same(own, total(make(rank).conj() for rank in range(3)))
    group.broadcast(own := make(me.rank).conj() if me.rank < 2 else make(me.rank), 0).wait()
    same(own, make(0).conj())
    dist.all_reduce((row := torch.tensor([1.0, me.rank])).expand(4, 2))
    assert row.tolist() == [3, 3]


@on_ranks(1, 3)
def test_inputs_may_be_views_of_outputs(me):
    def make(rank):
        return values(rank, (me.size, 70_001))

    whole = make(me.rank)
    dist.all_gather_into_tensor(whole, whole[me.rank])
    same(whole, torch.stack([make(rank)[rank] for rank in range(me.size)]))
    whole = make(me.rank)
    dist.reduce_scatter_tensor(whole[0], whole)
    same(whole[0], total(make(rank)[me.rank] for rank in range(me.size)))
    whole = make(me.rank)
    dist.all_to_all_single(whole, whole)
    same(whole, torch.stack([make(rank)[me.rank] for rank in range(me.size)]))


@on_ranks(2, 3, 5)
def test_lengths_may_differ_between_ranks(me):
    ranks = range(me.size)
    dist.all_gather(parts := [torch.empty(rank, 2) for rank in ranks], values(me.rank, (me.rank, 2)))
    same(parts, [values(rank, (rank, 2)) for rank in ranks])
    dist.reduce_scatter(own := torch.empty(me.rank), [torch.ones(rank) for rank in ranks])
    assert own.tolist() == [me.size] * me.rank
    sent = torch.cat([values(me.rank, (to, 2)) for to in ranks])
    dist.all_to_all_single(whole := torch.empty(me.rank * me.size, 2), sent, [me.rank] * me.size, list(ranks))
    same(whole, torch.cat([values(rank, (me.rank, 2)) for rank in ranks]))


@on_ranks()
def test_coalesced_tensors_that_share_memory_are_reduced_once(me):
    whole, apart = torch.ones(8), torch.ones(2)
    dist.group.WORLD.allreduce_coalesced([whole[:4], apart, whole[2:6], whole[:4], whole[1:7:2]]).wait()
    assert (whole.tolist(), apart.tolist()) == ([3] * 6 + [1] * 2, [3, 3])


@on_ranks()
def test_splits_may_be_any_sequence_of_integers(me):
    output = torch.empty(3 * (me.rank + 1))
    dist.all_to_all_single(output, torch.ones(6), torch.full([3], me.rank + 1), torch.tensor([1, 2, 3]).numpy())
    assert output.eq(1).all()


@on_ranks(1, 3)
def test_objects(me):
    everyone = [{"text": "é" * 200_000 * rank} for rank in range(me.size)]
    dist.all_gather_object(gathered := [None] * me.size, everyone[me.rank])
    assert gathered == everyone
    dist.gather_object(everyone[me.rank], gathered := None if me.rank else [None] * me.size)
    assert gathered == (None if me.rank else everyone)
    dist.broadcast_object_list(own := [everyone[me.rank], me.rank], me.size - 1)
    assert own == [everyone[-1], me.size - 1]
    dist.scatter_object_list(own := [None], None if me.rank else everyone)
    assert own == [everyone[me.rank]]


@on_ranks()
def test_the_groups_own_overloads(me):
    group, minute = dist.group.WORLD, timedelta(minutes=1)

    def ranks():
        return list(torch.arange(3) + me.rank)

    def outcome(work):
        return [tensor.item() for tensor in work.result()]

    options = dist.AllreduceOptions()
    options.reduceOp = ReduceOp.MAX
    assert outcome(group.allreduce(ranks()[0])) == [3]
    assert outcome(group.allreduce(ranks()[:1], options)) == [2]
    assert outcome(group.allreduce(ranks()[:1], opts=options)) == [2]
    assert outcome(group.allreduce(ranks()[:1], ReduceOp.MAX, minute)) == [2]
    assert outcome(group.allreduce(ranks()[0], op=ReduceOp.MIN, timeout=minute)) == [0]
    assert outcome(group.reduce(ranks()[0], 1, ReduceOp.MAX)) == [[0, 2, 2][me.rank]]
    assert outcome(group.broadcast(ranks()[0], 2)) == outcome(group.broadcast(ranks()[0], root=2)) == [2]
    assert outcome(group.allgather(ranks(), ranks()[0])) == [0, 1, 2]
    assert outcome(group.gather(ranks() if me.rank == 1 else [], ranks()[0], 1)) == ([0, 1, 2] if me.rank == 1 else [])
    assert outcome(group.scatter(ranks()[0], ranks() if me.rank == 1 else [], 1)) == [me.rank + 1]
    assert outcome(group.reduce_scatter(ranks()[0], ranks(), ReduceOp.MAX)) == [me.rank + 2]
    assert group.alltoall_base(torch.empty(3), torch.arange(3.0), [], [], minute).result()[0].tolist() == [me.rank] * 3
    assert group.barrier().wait() and group.barrier(timeout=minute).wait()


@on_ranks(2)
def test_bad_arguments_are_explained_and_harm_nothing(me):
    group, one = dist.group.WORLD, torch.ones(2)
    for call, words in [
        (lambda: dist.all_reduce(one, ReduceOp.BAND), "band is not defined for float32"),
        (lambda: dist.all_reduce(one.long(), dist._make_nccl_premul_sum(0.5)), "premul_sum is not defined for int64"),
        (lambda: dist.all_reduce(one.to(torch.float8_e5m2)), "cannot compute with torch.float8_e5m2"),
        (lambda: group.allreduce(one.to("meta")), "this tensor is on meta"),
        (lambda: group.allreduce([one, one]), "one tensor a process"),
        (lambda: group.allreduce(one, operation=ReduceOp.MAX), "unexpected keyword"),
        (lambda: group.broadcast(one, -1), "no rank -1 in a group of 2"),
        (lambda: group.allgather([one], one).wait(), "one output for each rank"),
        (lambda: group.allgather([one, one.long()], one), "one type"),
        (lambda: dist.all_gather_into_tensor(torch.ones(3), one), "not 2 times the size"),
        (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), "does not split evenly"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=words):
            call()
    all_reduce(me, values, at_once)


@on_ranks()
@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this release of PyTorch has no gather_single")
def test_gather_single(me):
    dist.gather_single(values(me.rank), whole := torch.empty(12, 6) if me.rank == 1 else None, 1)
    if me.rank == 1:
        same(whole, torch.cat([values(rank) for rank in range(3)]))
