"""Tables whose forward rescales the rows that it looks up."""

import contextlib
import copy
import gc
import itertools
import pickle

import pytest
import torch
from torch import nn

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks, seeded
from reference import Custom, Tagger, tagger_loss

ROWS = 300
# At this limit, rounding leaves many rescaled rows just above it.
LIMIT = 3.3


def ids(rank, number):
    """Row 0 is on rank 1 alone."""
    chosen = torch.randint(1, ROWS, (20, 4), generator=seeded(rank, number))
    chosen[0, 0] *= rank != 1
    return chosen


def table(kind=nn.Embedding, limit=LIMIT, **options):
    layer = kind(ROWS, 33, max_norm=limit, **options)
    layer.weight.data.normal_(generator=seeded(0))
    return layer


def loss(model, rank, number):
    return model(ids(rank, number)).float().sin().sum()


class Pair:
    """A wrapped model, and a copy that makes all ranks' lookups and takes the wrapped one's optimizer steps."""

    def __init__(self, me, model):
        self.me, self.model, self.reference = me, model, copy.deepcopy(model)
        self.wrapped, self.numbers = DistributedDataParallel(model), itertools.count()

    def look_up(self, ranks=None):
        number, ranks = next(self.numbers), range(self.me.size) if ranks is None else ranks
        for rank in ranks:
            loss(self.reference, rank, number)
        return loss(self.wrapped, self.me.rank, number) if self.me.rank in ranks else None

    def check(self):
        torch.testing.assert_close(self.model.state_dict(), self.reference.state_dict(), rtol=0, atol=0)

    def step(self):
        for ours, theirs in zip(self.model.parameters(), self.reference.parameters(), strict=True):
            theirs.grad = ours.grad
        for model in (self.model, self.reference):
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()

    def train(self, steps=3, accumulate=1):
        for _ in range(steps):
            for left in reversed(range(accumulate)):
                with self.wrapped.no_sync() if left else contextlib.nullcontext():
                    self.look_up().backward()
            self.check()
            self.step()


class Shifted(nn.Embedding):
    def forward(self, tokens):
        return super().forward((tokens + 7) % ROWS)


def test_rescaling_twice_changes_bits_at_this_limit():
    layer, rows = table(), torch.arange(ROWS)
    assert not layer(rows).equal(layer(rows))


@cases_on_ranks()
class TestMaxNorm:
    def test_tables_have_the_bits_of_one_process(me):
        for kind, sparse, accumulate in itertools.product((nn.Embedding, nn.EmbeddingBag), (False, True), (1, 3)):
            Pair(me, table(kind, sparse=sparse, padding_idx=0)).train(accumulate=accumulate)

    def test_other_norms_types_and_ways_to_call(me):
        Pair(me, table(norm_type=float("inf"), limit=0.7)).train()
        Pair(me, table(dtype=torch.bfloat16)).train()
        Pair(me, table(Shifted)).train(accumulate=2)
        bag = table(nn.EmbeddingBag)
        Pair(me, Custom(lambda self, x: self.bag(input=x.flatten().int(), offsets=x.new_zeros(1)), bag=bag)).train()
        frozen = table().requires_grad_(False)
        Pair(me, nn.Sequential(frozen, nn.Linear(33, 2))).train()

    def test_an_evaluation_on_one_rank(me):
        pair = Pair(me, table(sparse=True))
        for rank, mode, lookups in [(0, torch.no_grad, 1), (2, torch.inference_mode, 100)]:
            for _ in range(lookups):
                with mode():
                    pair.look_up([rank])
            pair.train(steps=1)

    def test_lookups_before_the_table_is_written(me):
        pair = Pair(me, table())
        start = copy.deepcopy(pair.model.state_dict())
        for ranks in ([1], [0, 2]):
            with torch.no_grad():
                pair.look_up(ranks)
            for model in (pair.model, pair.reference):
                model.load_state_dict(start)
            pair.train(steps=1)
        pair.look_up().backward()
        with torch.no_grad():
            pair.look_up([1])
        pair.step()
        pair.train(steps=1)

    def test_a_lookup_that_raises_after_it_has_rescaled_rows(me):
        pair = Pair(me, table())
        for model in [pair.reference, pair.wrapped][: 1 + (me.rank == 1)]:
            with pytest.raises(IndexError):
                model(torch.tensor([*range(50), ROWS]))
        pair.train(steps=1)

    def test_one_table_under_two_limits_stays_equal(me):
        first, second = table(), table(limit=9.0, norm_type=1.0)
        second.weight = first.weight
        model = Custom(lambda self, x: self.first(x[:9]).sum() + self.second(x[7:]).sum(), first=first, second=second)
        wrapped = DistributedDataParallel(model)
        loss(wrapped, me.rank, 0).backward()
        assert_same_on_all_ranks([first.weight])
        for rank in range(me.size):
            assert first.weight[ids(rank, 0)[7:]].norm(1, -1).max() < 9.001

    def test_a_forward_that_rescales_a_table_outside_its_layer_raises(me):
        def past_the_layer(self, x):
            return nn.functional.embedding(x, self.table.weight, max_norm=LIMIT)

        def alike_on_all_ranks(self, x):
            with torch.no_grad():
                self.table.weight[0] = 0
            return self.table(x)

        for forward, options in [(alike_on_all_ranks, {}), (past_the_layer, {"check_replicas": False})]:
            wrapped = DistributedDataParallel(Custom(forward, table=table()), **options)
            loss(wrapped, me.rank, 0).backward()
            assert_same_on_all_ranks([wrapped.module.table.weight.grad])
        wrapped = DistributedDataParallel(Custom(past_the_layer, table=table()))
        with pytest.raises(RuntimeError, match=r"table\.weight is not the same on rank 1 as on rank 0"):
            loss(wrapped, me.rank, 0).backward()

    def test_join(me):
        pair, counts = Pair(me, table(sparse=True)), [1, 4, 2]
        with pair.wrapped.join():
            for number in range(counts[me.rank]):
                pair.look_up([rank for rank, count in enumerate(counts) if number < count]).backward()
                pair.check()
                pair.step()
        loss(pair.wrapped, me.rank, 9).backward()
        assert_same_on_all_ranks([pair.model.weight])

    def test_copies_compiled_models_and_dropped_wrappers(me):
        pair = Pair(me, table())
        pair.train(steps=1)
        for clone in (copy.deepcopy(pair.wrapped), pickle.loads(pickle.dumps(pair.wrapped))):
            loss(torch.compile(clone, backend="eager"), me.rank, 9).backward()
            assert_same_on_all_ranks(clone.parameters())
        pair.train(steps=1)
        del pair.wrapped
        gc.collect()
        assert not pair.model._forward_hooks and not pair.model._forward_pre_hooks

    def test_ignored_tables_and_other_models_cost_nothing(me):
        def exchanges(model):
            wrapped = DistributedDataParallel(model, bucketing="size-cap")
            for number in range(3):
                before = wrapped.reducer.native.count_exchanges()
                tagger_loss(wrapped, me.rank, number).backward()
            return wrapped.reducer.native.count_exchanges() - before, len(model.table._forward_hooks)

        usual, _ = plain = exchanges(Tagger())
        assert plain == (usual, 0) and exchanges(Tagger(max_norm=1.0)) == (usual + 1, 1)
        ignored = Tagger(max_norm=1.0)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignored, ["table.weight"])
        assert exchanges(ignored)[1] == 0
