"""A collective sees the results of those before it, whether or not they have been waited for."""

import random

import torch
import torch.distributed as dist

from bucketline._backend.regions import regions_of
from chains import CHAINS
from ranks import on_ranks


@on_ranks()
def test_a_tensor_goes_through_several_collectives(me):
    for chain in CHAINS:
        chain(me, "cpu")


@on_ranks()
def test_calls_on_memory_of_their_own_wait_for_nothing(me):
    started = dist.FileStore(str(me.folder / "signals"), -1)
    if me.rank:
        started.wait(["all"])
    grid, shared = torch.ones(4, 6), torch.full((2, 3), float(me.rank)).t()
    tensors = [torch.ones(3), grid[:, 0], grid[:, 1:3], grid[::2, 3:], grid[1::2, 3:], torch.ones(2).to_sparse()]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    # Nor do calls that only read the same tensor.
    gathered = [torch.empty(9, 2) for _ in range(2)]
    works += [dist.all_gather_into_tensor(each, shared, async_op=True) for each in gathered]
    if me.rank == 0:
        started.set("all", "")
    assert all(work.wait() for work in works)
    assert all(tensor.to_dense().eq(3).all() for tensor in tensors)
    assert all(each[::3, 0].tolist() == [0, 1, 2] for each in gathered)


@on_ranks()
def test_an_earlier_failure_stays_with_its_own_work(me):
    tensor = torch.ones(2, 3).t()
    failed = dist.all_reduce(tensor, dist.ReduceOp.MAX if me.rank else dist.ReduceOp.MIN, async_op=True)
    dist.all_reduce(tensor)
    assert tensor.eq(3).all() and "the ranks disagree" in str(failed.exception())


@on_ranks()
def test_a_complex_sparse_tensor_is_reduced_in_any_mode(me):
    def own():
        return torch.eye(4, dtype=torch.complex64)[me.rank].mul(1 + 2j).to_sparse()

    # PyTorch itself refuses the fourth way.
    for made_in, reduced_in in [(False, False), (True, False), (True, True)]:
        with torch.inference_mode(made_in):
            tensor, other, empty = own(), own(), own() if me.rank else torch.zeros(4, dtype=torch.complex64).to_sparse()
        with torch.inference_mode(reduced_in):
            dist.all_reduce(tensor=tensor, async_op=True)
            dist.all_reduce(tensor)
            dist.all_reduce(empty)
            dist.all_reduce_coalesced(pair := [own(), own() * 2])
        assert tensor.to_dense().tolist() == [3 + 6j] * 3 + [0] and tensor.is_inference() == made_in
        assert empty.to_dense().tolist() == [0, 1 + 2j, 1 + 2j, 0]
        assert [each.to_dense()[0] for each in pair] == [1 + 2j, 2 + 4j]
        assert other.to_dense().equal(own().to_dense())


def test_views_that_share_an_element_always_meet():
    memory, draw = torch.arange(400), random.Random(0)

    def view():
        dimensions = range(draw.randint(0, 3))
        shape, strides = [draw.randint(1, 4) for _ in dimensions], [draw.choice([0, 1, 2, 6, 12]) for _ in dimensions]
        return memory.as_strided(shape, strides, draw.randint(0, 12))

    for one, other in ((view(), view()) for _ in range(3000)):
        if set(one.flatten().tolist()) & set(other.flatten().tolist()):
            assert regions_of(one)[0].overlaps(regions_of(other)[0])
