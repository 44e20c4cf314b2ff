"""`dist.all_reduce` of sparse tensors."""

import pytest
import torch
import torch.distributed as dist

from ranks import assert_same_on_all_ranks, on_ranks, seeded


def part(rank, sparse_shape=(9,), row_shape=(2,), dtype=torch.float32, count=12):
    """Uncoalesced, with whole values so that sums are exact."""
    generator = seeded(rank)
    indices = torch.empty(len(sparse_shape), count, dtype=torch.long)
    for run, length in zip(indices, sparse_shape, strict=True):
        run.random_(length, generator=generator)
    values = torch.randint(-3, 4, (count, *row_shape), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, (*sparse_shape, *row_shape), check_invariants=True)


def assert_is_sum(result, parts, factor=1):
    indices, values = torch.cat([each._indices() for each in parts], 1), torch.cat([each._values() for each in parts])
    wide = values.to(torch.complex128) * factor
    expected = torch.sparse_coo_tensor(indices, wide, parts[0].shape, check_invariants=True).coalesce()
    assert result.is_coalesced() and (result.dtype, result.shape) == (parts[0].dtype, parts[0].shape)
    assert torch.equal(result.indices(), expected.indices())
    torch.testing.assert_close(result.values().to(torch.complex128), expected.values(), rtol=1e-6, atol=1e-12)


@on_ranks(1, 2, 3, 5)
def test_any_dimensions_and_empty_ranks(me):
    for sparse_shape in [(), (1,), (9,), (2**40,), (4, 3), (2, 5, 3)]:
        for row_shape in [(), (0,), (5,), (2, 3)]:
            for counts in ([12] * 5, [0, 7, 0, 1, 30], [0] * 5):
                parts = [part(rank, sparse_shape, row_shape, count=counts[rank]) for rank in range(me.size)]
                dist.all_reduce(own := parts[me.rank].clone())
                assert_is_sum(own, parts)


@on_ranks()
def test_every_type(me):
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.int32, torch.int64):
        parts = [part(rank, dtype=dtype) for rank in range(3)]
        for reduce in (dist.all_reduce, lambda own: dist.group.WORLD.allreduce(own).wait()):
            reduce(own := parts[me.rank].clone())
            assert_is_sum(own, parts)


@on_ranks()
def test_a_complex_tensor_gets_the_result_of_its_real_view(me):
    for row_shape, count in [((), 12), ((2,), 12), ((2,), 0)]:
        parts = [part(rank, (9,), row_shape, torch.complex128, count) * (2 + 1j) for rank in range(3)]
        dist.all_reduce(own := parts[me.rank].clone(), async_op=True).wait()
        assert_is_sum(own, parts)


@on_ranks()
def test_average_and_premul_sum(me):
    for op, factor in [(dist.ReduceOp.AVG, 1 / 3), (dist._make_nccl_premul_sum(0.5), 0.5)]:
        dist.all_reduce(own := part(me.rank), op)
        assert_is_sum(own, [part(rank) for rank in range(3)], factor)


@on_ranks(1, 3)
def test_the_result_is_in_the_tensor_the_work_and_the_future(me):
    work = dist.all_reduce(own := part(me.rank), async_op=True)
    for result in (work.get_future().wait()[0], work.result()[0], own):
        assert_is_sum(result, [part(rank) for rank in range(me.size)])


@on_ranks()
def test_tensors_with_gradients_strides_or_from_inference_mode(me):
    parts, plain = [part(rank) for rank in range(3)], part(me.rank)
    strided = torch.sparse_coo_tensor(
        plain._indices(), plain._values().t().contiguous().t(), plain.shape, check_invariants=True
    )
    with torch.inference_mode():
        inferred = part(me.rank)
        dist.all_reduce(reduced_there := part(me.rank))
        dist.all_reduce(plain)
    for own in (strided, inferred, part(me.rank).requires_grad_()):
        dist.all_reduce(own)
        assert_is_sum(own.detach(), parts)
    assert_is_sum(reduced_there, parts)
    assert_is_sum(plain, parts)
    assert not plain.is_inference() and plain.mul_(2).requires_grad_()._version > 0


@on_ranks()
def test_sparse_and_dense_tensors_may_be_coalesced(me):
    dist.group.WORLD.allreduce_coalesced([own := part(me.rank), dense := torch.ones(2)]).wait()
    assert_is_sum(own, [part(rank) for rank in range(3)])
    assert dense.tolist() == [3, 3]


@on_ranks(2, 3)
def test_many_rows_and_full_tables(me):
    # Among three ranks these go by owner, densely, and through several windows, which the ranks fill unevenly.
    for length, width, counts in [(50_000, 32, [5000] * 3), (300, 1, [5000] * 3), (9000, 32, [6000, 0, 1500])]:
        parts = [part(rank, (length,), (width,), count=counts[rank]) for rank in range(me.size)]
        dist.all_reduce(own := parts[me.rank].clone())
        assert_is_sum(own, parts)
        assert_same_on_all_ranks([own])


@on_ranks()
def test_an_index_outside_the_table_raises_on_all_ranks(me):
    for index in (9, -1):
        own = torch.sparse_coo_tensor([[index if me.rank == 2 else 0]], [1.0], (9,), check_invariants=False)
        with pytest.raises(RuntimeError, match=f"on rank 2, the tensor: index {index} is out of range"):
            dist.all_reduce(own)


@on_ranks(2)
def test_what_is_not_defined_says_so(me):
    with pytest.raises(RuntimeError, match="max is not defined for float32 when sparse"):
        dist.all_reduce(part(me.rank), dist.ReduceOp.MAX)
    for call in (lambda: dist.broadcast(part(me.rank), 0), lambda: dist.all_reduce(torch.eye(2).to_sparse_csr())):
        with pytest.raises(RuntimeError, match="only all_reduce takes sparse COO"):
            call()


@on_ranks(2)
def test_a_result_may_be_changed_in_place(me):
    other = part(7, count=40)
    for change in (torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.copy_, lambda own, _: own.zero_().add_(other)):
        for count in (2, 0):
            dist.all_reduce(own := part(me.rank, count=count))
            expected = change(own.to_dense(), other.to_dense())
            assert torch.equal(change(own, other).to_dense(), expected)
