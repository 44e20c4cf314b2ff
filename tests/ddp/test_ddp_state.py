"""Buffers that differ between ranks, and parameters and buffers that are sparse or wrap other tensors."""

import pytest
import torch
from torch import nn

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks, on_ranks, seeded
from reference import Custom, batch, net_loss
from subclasses import InContainers, Opaque, Quantised, nested


def with_buffers(**buffers):
    model = nn.Linear(6, 3)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def step(wrapped):
    net_loss(wrapped, 0, 0).backward()


@cases_on_ranks()
class TestBuffersThatDiffer:
    def test_when_wrapping(me):
        usual = torch.ones(4)
        for odd, words in [
            (torch.ones(5), r"float32\[5\]"),
            (torch.ones(2, 2), r"float32\[2, 2\]"),
            (torch.ones(4, dtype=torch.int32), r"int32\[4\]"),
            (torch.ones(4).to_sparse(), "sparse_coo"),
            (None, "None"),
        ]:
            for init_sync in (True, False):
                with pytest.raises(RuntimeError, match=rf"cache is float32\[4\] on rank 0 and {words}.* on rank 2"):
                    step(
                        DistributedDataParallel(with_buffers(cache=odd if me.rank == 2 else usual), init_sync=init_sync)
                    )

    def test_buffers_that_could_be_taken_for_each_other(me):
        one = torch.ones(2)
        with pytest.raises(RuntimeError, match=r"left is float32\[2\] on rank 0 and None on rank 1"):
            DistributedDataParallel(with_buffers(left=None if me.rank else one, right=one if me.rank else None))
        names = ["right", "left"] if me.rank == 2 else ["left", "right"]
        with pytest.raises(RuntimeError, match="rank 2 has right in the place where rank 0 has left"):
            DistributedDataParallel(with_buffers(**{name: torch.ones(2) for name in names}))

    def test_after_a_change_on_one_rank(me):
        for before, after, words in [
            (torch.ones(4), torch.ones(5), r"float32\[5\]"),
            (torch.ones(4), torch.ones(2, 2), r"float32\[2, 2\]"),
            (torch.ones(4), torch.ones(4, dtype=torch.int32), r"int32\[4\]"),
            (torch.ones(4), None, "None"),
            (None, torch.ones(4), r"float32\[4\]"),
        ]:
            wrapped = DistributedDataParallel(with_buffers(other=torch.ones(1), cache=before))
            step(wrapped)
            if me.rank == 1:
                wrapped.module.cache = after
            with pytest.raises(RuntimeError, match=f"rank 1 .* cache became {words}"):
                step(wrapped)

    def test_after_a_change_to_many_on_all_ranks(me):
        names = [f"the_cache_of_layer_{number}" for number in range(40)]
        wrapped = DistributedDataParallel(with_buffers(**{name: torch.ones(1) for name in names}))
        for name in names:
            setattr(wrapped.module, name, torch.full([2], me.rank))
        step(wrapped)
        assert not any(buffer.any() for buffer in wrapped.buffers())
        for name in names:
            setattr(wrapped.module, name, torch.ones(4 if (name, me.rank) == (names[-1], 2) else 3))
        with pytest.raises(RuntimeError, match=rf"{names[-1]} is float32\[3\] on rank 0 and float32\[4\] on rank 2"):
            step(wrapped)

    def test_names_may_differ_and_a_buffer_may_be_an_inference_tensor(me):
        with torch.inference_mode():
            buffer = torch.tensor(me.rank)
        wrapped = DistributedDataParallel(with_buffers(**{f"of_rank_{me.rank}": buffer}), init_sync=False)
        step(wrapped)
        assert buffer.item() == 0


SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: torch.cat([dense.to_sparse()] * 2).t(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "complex": lambda dense: (dense * 1j).to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


def matrix(entries):
    dense = torch.zeros(36)
    dense[torch.randperm(36, generator=seeded(entries))[:entries]] = 1.0 + entries
    return dense.view(6, 6)


@cases_on_ranks()
class TestSparseBuffers:
    def test_every_layout_with_other_numbers_of_entries(me):
        def make(entries):
            return {name: convert(matrix(entries)) for name, convert in SPARSE.items()}

        def assert_has(buffers, entries):
            for name, expected in make(entries).items():
                assert getattr(model, name) is buffers[name]
                assert buffers[name]._nnz() == expected._nnz(), name
                assert buffers[name].to_dense().equal(expected.to_dense()), name
            assert buffers["coo"].is_coalesced() and (entries < 2 or not buffers["uncoalesced"].is_coalesced())

        buffers = make([5, 0, 20][me.rank])
        wrapped = DistributedDataParallel(model := with_buffers(**buffers))
        assert_has(buffers, 5)
        for entries in ([30, 2, 0], [0, 9, 1], [7, 7, 8]):
            for name, buffer in (buffers := make(entries[me.rank])).items():
                setattr(model, name, buffer)
            step(wrapped)
            assert_has(buffers, entries[0])

    def test_two_forwards_through_a_sparse_product_and_join(me):
        for name in ("coo", "csr"):
            model = Custom(lambda self, x: self.graph @ self.net(x), net=nn.Linear(6, 3))
            model.register_buffer("graph", SPARSE[name](matrix(9 + me.rank)))
            wrapped = DistributedDataParallel(model)
            sum(wrapped(batch(me.rank, number, 6, 6)).sum() for number in range(2)).backward()
            with wrapped.join():
                for number in range(1 + me.rank):
                    wrapped(batch(me.rank, number, 6, 6)).sum().backward()
            assert model.graph.to_dense().equal(matrix(9))

    def test_a_frozen_sparse_parameter(me):
        model = nn.Linear(6, 3)
        model.graph = nn.Parameter(matrix(4 + me.rank).to_sparse(), requires_grad=False)
        step(DistributedDataParallel(model))
        assert model.graph.to_dense().equal(matrix(4))


def adapted(frozen, buffer, plain):
    model = Custom(lambda self, x: x @ (plain(self.base) + plain(self.extra)).t() + self.net(x), net=nn.Linear(6, 3))
    model.base = nn.Parameter(frozen, requires_grad=False)
    model.register_buffer("extra", buffer)
    return model


@cases_on_ranks()
class TestWrapperSubclasses:
    def test_frozen_parameters_and_buffers_get_rank_0s_values(me):
        for make in (Quantised.random, Opaque.random, InContainers.random, nested):
            model = adapted(make(me.rank), make(10 + me.rank), Opaque.plain)
            wrapped = DistributedDataParallel(model)
            assert model.base.plain().equal(make(0).plain()) and model.extra.plain().equal(make(10).plain())
            model.extra = make(20 + me.rank)
            net_loss(wrapped, me.rank, 0).backward()
            assert model.extra.plain().equal(make(20).plain())
            assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())
            with wrapped.join():
                for number in range(1 + me.rank):
                    net_loss(wrapped, me.rank, number).backward()
            assert model.base.plain().equal(make(0).plain())

    def test_inner_tensors_that_differ_are_named(me):
        model = adapted(Quantised.random(0), Quantised.random(1), Opaque.plain)
        model.base.scale = torch.ones(3 if me.rank == 1 else 1, 1)
        with pytest.raises(RuntimeError, match=r"base is Quantised .*scale: float32\[3, 1\].* on rank 1"):
            DistributedDataParallel(model)

    def test_unfreezing_one_raises(me):
        wrapped = DistributedDataParallel(adapted(Quantised.random(0), Quantised.random(1), Opaque.plain))
        step(wrapped)
        wrapped.module.base.requires_grad_()
        with pytest.raises(RuntimeError, match=r"base .* wrap the model again"):
            step(wrapped)


@on_ranks()
def test_torchaos_nf4_and_int8(me):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

    def make(seed):
        torch.manual_seed(seed)
        int8 = nn.Linear(6, 64).requires_grad_(False)
        quantize_(int8, Int8WeightOnlyConfig())
        model = Custom(
            lambda self, x: self.net(
                self.int8(x) @ (self.base.get_original_weight() + self.extra.get_original_weight())
            ),
            int8=int8,
            base=nn.Parameter(to_nf4(torch.randn(64, 8), 16, 4), requires_grad=False),
            net=nn.Linear(8, 3),
        )
        model.register_buffer("extra", to_nf4(torch.randn(64, 8), 16, 4))
        return model

    wrapped, reference = DistributedDataParallel(make(me.rank)), make(0)
    assert wrapped(batch(0, 0)).equal(reference(batch(0, 0)))
    net_loss(wrapped, me.rank, 0).backward()
    (sum(net_loss(reference, rank, 0) for rank in range(me.size)) / me.size).backward()
    torch.testing.assert_close(wrapped.module.net.weight.grad, reference.net.weight.grad)
