"""Buffers, frozen parameters and tables with `max_norm` on a device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from card import DEVICE, SEVERAL, assert_same_on_all_cards, cases_on_cards, claim, on_cards
from ranks import seeded
from reference import batch
from subclasses import Quantised


def step(wrapped, rank):
    wrapped(batch(rank, 0).to(DEVICE)).sin().sum().backward()


def quantised(seed):
    on_cpu = Quantised.random(seed)
    return Quantised(on_cpu.codes.to(DEVICE), on_cpu.scale.to(DEVICE), on_cpu.offset)


@cases_on_cards(SEVERAL)
class TestState:
    def test_evaluating_on_rank_0_alone_and_then_on_all(me):
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)).to(DEVICE)
        wrapped = bucketline.DistributedDataParallel(model)
        for evaluates in (me.rank == 0, me.rank == 0, True):
            step(wrapped.train(), me.rank)
            if evaluates:
                with torch.inference_mode():
                    wrapped.eval()(batch(0, 0).to(DEVICE))
            dist.barrier()
        assert_same_on_all_cards([*model.buffers(), *(parameter.grad for parameter in model.parameters())])

    def test_sparse_and_quantised_tensors(me):
        def graph(entries):
            return (torch.arange(16.0).view(4, 4) * (torch.arange(16).view(4, 4) <= entries)).to(DEVICE)

        model = nn.Linear(6, 3).to(DEVICE)
        model.base = nn.Parameter(quantised(me.rank), requires_grad=False)
        model.register_buffer("coo", graph(3 + me.rank).to_sparse())
        model.register_buffer("csr", graph(3 + me.rank).to_sparse_csr())
        wrapped = bucketline.DistributedDataParallel(model)
        assert model.base.plain().equal(quantised(0).plain())
        model.coo = graph(9 - me.rank).to_sparse()
        step(wrapped, me.rank)
        assert model.coo.to_dense().equal(graph(9)) and model.csr.to_dense().equal(graph(3))

    def test_a_table_with_max_norm(me):
        def rows(rank):
            return torch.randint(50, (20,), generator=seeded(rank)).to(DEVICE)

        for sparse in (False, True):
            table = nn.Embedding(50, 33, max_norm=3.3, sparse=sparse).to(DEVICE)
            wrapped = bucketline.DistributedDataParallel(table)
            reference = copy.deepcopy(table)
            wrapped(rows(me.rank)).sum().backward()
            for rank in range(me.size):
                reference(rows(rank))
            assert table.weight.equal(reference.weight)


@on_cards(SEVERAL)
def test_a_buffer_that_changes_its_type_but_not_its_length_is_named_on_all_ranks(me):
    claim(me)
    model = nn.Linear(6, 3)
    model.register_buffer("cache", torch.ones(3))
    wrapped = bucketline.DistributedDataParallel(model.to(DEVICE))
    step(wrapped, me.rank)
    if me.rank == 0:
        model.cache = model.cache.int()
    with pytest.raises(RuntimeError, match=r"rank 0 .* cache became int32\[3\]"):
        step(wrapped, me.rank)
