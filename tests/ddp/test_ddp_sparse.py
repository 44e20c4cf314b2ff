"""Sparse gradients through the wrapper."""

import copy
import resource

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn import functional

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks, on_ranks
from reference import Branches, Custom, Tagger, Twins, tagger_loss, tokens


def bare_table(function):
    return Custom(function, weight=nn.Parameter(torch.randn(40, 6)))


@cases_on_ranks()
class TestSparse:
    def test_several_tables_some_unused(me):
        def loss(model, rank, number):
            return model(tokens(rank, number), {(rank + number) % 2, number % 3})

        for options in ({}, {"bucketing": "fine-grained", "gradient_as_bucket_view": True}):
            model = Branches(*(nn.Embedding(20 + index, 2 + index, sparse=True) for index in range(4)))
            Twins(me, model, **options).train(loss).train(loss, accumulate=2).train(loss, set_to_none=False)

    def test_gradients_add_up_over_synchronised_steps(me):
        twins = Twins(me, Branches(*(nn.Embedding(20, 2, sparse=True) for _ in range(2))))
        for _ in range(4):
            twins.backward(lambda model, rank, number: model(tokens(rank, number), [int(rank == number)]))
            twins.check()

    def test_a_table_tied_to_the_output_layer(me):
        model = Tagger()
        model.head.weight = model.table.weight
        assert [bucket.layout for bucket in Twins(me, model).train(tagger_loss).wrapped.plan().buckets] == ["dense"]

    def test_functional_lookups(me):
        for lookup in [
            lambda self, ids: functional.embedding(ids, self.weight, sparse=True),
            lambda self, ids: self.weight.gather(0, ids.view(3, 3), sparse_grad=True),
        ]:
            assert Twins(me, bare_table(lookup)).train(tagger_loss).wrapped.plan().buckets[0].layout == "sparse"

    def test_an_embedding_bag(me):
        for mode in ("sum", "mean"):
            twins = Twins(me, nn.EmbeddingBag(40, 6, mode=mode, sparse=True))
            twins.train(lambda model, rank, number: model(tokens(rank, number).view(3, 3)).sin().sum())

    def test_half_precision_tables(me):
        for dtype in (torch.float16, torch.bfloat16):
            model = Twins(me, Tagger().to(dtype), tolerance=5e-3).train(tagger_loss).model
            assert model.table.weight.grad.dtype == dtype

    def test_a_layout_that_differs_between_ranks(me):
        def loss(model, rank, number):
            return model(tokens(rank, number), number < 2 or rank != number % 3).sin().sum()

        for view in (False, True):
            model = bare_table(lambda self, ids, sparse: functional.embedding(ids, self.weight, sparse=sparse))
            Twins(me, model, gradient_as_bucket_view=view).train(loss, steps=6)

    def test_a_layout_that_changes_between_steps(me):
        for view in (False, True):
            model = bare_table(lambda self, ids, sparse: functional.embedding(ids, self.weight, sparse=sparse))
            twins = Twins(me, model, gradient_as_bucket_view=view)
            twins.train(lambda model, rank, number: model(tokens(rank, number), number % 3 != 1).sin().sum(), steps=7)

    def test_sparse_adam_matches_one_process(me):
        twins = Twins(me, nn.Embedding(40, 6, sparse=True))
        optimizers = [torch.optim.SparseAdam(side.parameters(), 0.01) for side in (twins.model, twins.reference)]
        for _ in range(5):
            twins.train(tagger_loss, steps=1)
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(twins.model.weight, twins.reference.weight)
        assert_same_on_all_ranks([twins.model.weight])

    def test_a_kept_gradient_is_never_overwritten(me):
        twins = Twins(me, Tagger()).train(tagger_loss, steps=2)
        kept = twins.model.table.weight.grad
        before = copy.deepcopy(kept)
        twins.train(tagger_loss)
        assert torch.equal(kept.to_dense(), before.to_dense())

    def test_a_row_outside_the_table_raises_on_every_rank(me):
        twins = Twins(me, Tagger())
        for row in (40, -1):
            stray = torch.sparse_coo_tensor([[row]], torch.ones(1, 6), (40, 6), check_invariants=False)
            spoiler = twins.model.table.weight.register_hook(lambda grad, stray=stray: stray if me.rank == 1 else grad)
            twins.zero_grad()
            with pytest.raises(RuntimeError, match=rf"(?s)(?=.*table\.weight)(?=.*{row})"):
                tagger_loss(twins.wrapped, me.rank, 0).backward()
            spoiler.remove()
            twins.train(tagger_loss, steps=2)


@on_ranks()
def test_memory_follows_the_touched_rows_and_not_the_table(me):
    # One row stands for all, so only a dense gradient would need the table's 25 GB.
    rows = 10**8
    table = nn.Embedding(rows, 64, sparse=True, _weight=torch.zeros(64).expand(rows, 64))
    DistributedDataParallel(nn.Linear(1, 1))(torch.ones(1)).backward()
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for hook in (None, default_hooks.allreduce_hook):
        wrapped = DistributedDataParallel(table, init_sync=False)
        if hook:
            wrapped.register_comm_hook(None, hook)
        for _ in range(3):
            wrapped.zero_grad()
            wrapped(torch.tensor([me.rank, rows - 1])).sum().backward()
            assert table.weight.grad.coalesce().indices().tolist() == [[0, 1, 2, rows - 1]]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 50_000
