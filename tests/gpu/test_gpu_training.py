"""Real models on a device, against one process that sees all ranks' batches in f64."""

import contextlib
import copy
import math
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import bucketline
import given
from bucketline._support import cuda
from card import DEVICE, SEVERAL, assert_same_on_all_cards, cases_on_cards, keep_on_cpu, needs_a_card, on_card, on_cards
from ranks import TEST_GUESTS
from reference import ONE_EACH, Custom, Raises, Tagger, assert_gradients_match, batch, small_net, tokens


def like(model, tensor):
    weight = [*model.parameters()][-1]
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


def net_loss(model, rank, number):
    return model(like(model, batch(rank, number))).sin().mean()


def tagger_loss(model, rank, number):
    return model(like(model, tokens(rank, number))).sin().mean()


class Pair:
    """A wrapped model on the device, and an f64 copy on the CPU."""

    def __init__(self, me, model, place=lambda model: model.to(DEVICE), **options):
        self.me, self.reference, self.batches = me, copy.deepcopy(model).double(), 0
        self.model = place(model)
        self.wrapped = bucketline.DistributedDataParallel(self.model, **options)

    def backward(self, loss):
        loss(self.wrapped, self.me.rank, self.batches).backward()
        for rank in range(self.me.size):
            (loss(self.reference, rank, self.batches) / self.me.size).backward()
        self.batches += 1

    def zero_grad(self):
        self.model.zero_grad()
        self.reference.zero_grad()

    def train(self, loss, steps=3, accumulate=1):
        for _ in range(steps):
            self.zero_grad()
            for left in reversed(range(accumulate)):
                with self.wrapped.no_sync() if left else contextlib.nullcontext():
                    self.backward(loss)
            assert_gradients_match(self.model, self.reference)
            assert_same_on_all_cards(parameter.grad for parameter in self.model.parameters())
        return self


def across_devices(model, tokens):
    return model.head(model.table(tokens.cpu()).to(model.head.weight.device))


def twice(model, x, repeats):
    for _ in range(repeats):
        x = checkpoint(model.shared, x.requires_grad_(), use_reentrant=True).tanh()
    return x


@cases_on_cards()
class TestTraining:
    def test_dense_layers(me):
        for options in [
            {},
            {"bucket_cap_mb": ONE_EACH},
            {"find_unused_parameters": True},
            {"gradient_as_bucket_view": True},
        ]:
            Pair(me, small_net(), **options).train(net_loss).train(net_loss, accumulate=2)

    def test_channels_last(me):
        def loss(model, rank, number):
            return model(like(model, batch(rank, number, 2, 3, 6, 6))).sin().mean()

        pair = Pair(me, nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)).train(loss)
        assert pair.model.weight.grad.stride() == pair.model.weight.stride()

    def test_a_sparse_table_goes_after_the_dense_buckets(me):
        model = Custom(lambda model, x: model.head(model.table(x)), table=Tagger().table, head=Tagger().head)
        pair = Pair(me, model, bucketing=bucketline.Policy("by-name", groups=[["table.*"], ["head.*"]]))
        pair.train(tagger_loss).train(tagger_loss, accumulate=2)
        assert pair.wrapped.plan().buckets[-1].parameters == ["table.weight"]

    def test_tables_on_the_cpu_under_layers_on_the_device(me):
        def place(model):
            keep_on_cpu(model.table)
            model.head.to(DEVICE)
            return model

        for sparse in (True, False):
            model = Custom(across_devices, table=nn.Embedding(40, 6, sparse=sparse), head=nn.Linear(6, 3))
            pair = Pair(me, model, place).train(tagger_loss)
            assert len(pair.wrapped.plan().buckets) == 2

    def test_a_gradient_that_arrives_again_after_its_launch(me):
        pair = Pair(me, Custom(twice, shared=nn.Linear(6, 6)), bucket_cap_mb=ONE_EACH)
        for repeats in (1, 1, 3, 2):
            pair.train(lambda model, rank, number, n=repeats: model(like(model, batch(rank, number)), n).sum(), steps=1)

    def test_two_wrappers_that_share_a_layer(me):
        shared = nn.Linear(6, 6)
        models = nn.ModuleList(nn.Sequential(shared, nn.Linear(6, 3)) for _ in range(2))
        reference = copy.deepcopy(models).double()
        wrapped = [bucketline.DistributedDataParallel(model.to(DEVICE)) for model in models]
        for step in range(3):
            models.zero_grad()
            reference.zero_grad()
            sum(net_loss(each, me.rank, step) for each in wrapped).backward()
            sum(net_loss(each, rank, step) / me.size for each in reference for rank in range(me.size)).backward()
            assert_gradients_match(models, reference)

    def test_a_communication_hook(me):
        pair = Pair(me, Tagger())
        pair.wrapped.register_comm_hook(None, allreduce_hook)
        pair.train(tagger_loss)
        pair = Pair(me, small_net(), bucket_cap_mb=ONE_EACH)
        pair.wrapped.register_comm_hook(None, allreduce_hook)
        pair.train(net_loss)

    def test_state_and_buffers_come_from_rank_0(me):
        def make(rank):
            torch.manual_seed(rank)
            # The large one is longer than the buffer that a broadcast goes through.
            model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7))
            model.register_buffer("large", torch.arange(4_200_001, dtype=torch.float64) + rank)
            model.register_buffer("strided", torch.rand(5, 8).t()[::2])
            return model

        model = make(me.rank).to(DEVICE)
        wrapped = bucketline.DistributedDataParallel(model)
        torch.testing.assert_close(model.state_dict(), make(0).state_dict(), rtol=0, atol=0, check_device=False)
        model.strided += me.rank
        model.large = model.large[:3].clone()
        net_loss(wrapped, me.rank, 0).backward()
        assert model.strided.cpu().equal(make(0).strided)

    def test_policies_are_swapped_between_steps(me):
        pair = Pair(me, Tagger())
        for cap in (ONE_EACH, 25, 1e-4):
            pair.wrapped.set_policy(bucketing=bucketline.Policy("size-cap", cap_mb=cap))
            pair.train(tagger_loss, steps=2)

    def test_deterministic_algorithms_select_size_cap(me):
        torch.use_deterministic_algorithms(True)
        try:
            pairs = [Pair(me, small_net()), Pair(me, small_net(), keep_on_cpu), Pair(me, small_net(), bucketing="auto")]
        finally:
            torch.use_deterministic_algorithms(False)
        assert [pair.wrapped.plan().bucketing for pair in pairs] == ["size-cap", "size-cap", "auto"]

    def test_a_policy_is_called_again_although_timings_come_late(me):
        policy = bucketline.Policy(TEST_GUESTS / "misfit.wasm", behaviour="alternate", again_after=3)
        pair = Pair(me, small_net(), bucketing=policy)
        for buckets in (4, 1, 4):
            assert any(len(pair.train(net_loss, steps=1).wrapped.plan().buckets) == buckets for _ in range(2000))

    def test_timings_come_from_the_device_and_are_in_order(me):
        pair = Pair(me, Tagger(), bucket_cap_mb=ONE_EACH).train(tagger_loss, steps=5)
        steps = pair.wrapped.timings()
        assert [step["step"] for step in steps] == [0, 1, 2, 3]
        for rank in steps[-1]["ranks"] if me.rank == 0 else [steps[-1]["ranks"][me.rank]]:
            assert rank["interval_us"] > 0 and len(rank["buckets"]) == 3 and not rank["overflowed"]
            assert rank["buckets"][-1]["rows"] == len(torch.cat([tokens(each, 3) for each in range(me.size)]).unique())
            for bucket in rank["buckets"]:
                times = [bucket[f"{phase}_us"] for phase in ("first", "ready", "start", "met", "end")]
                assert times == sorted(times) and times[0] < times[-1]
                assert (bucket["bytes_sent"] > 0) == (me.size > 1)

    def test_norms_come_from_the_device_in_every_eighth_step(me):
        shapes = [(7,), (0,), (300, 400)]
        wrapped = given.wrap(shapes, bucketing="size-cap")
        for step in range(10):
            given.reduced(wrapped, given.dense(me.rank, step, shapes))
        norms = [step["ranks"][me.rank]["buckets"][0]["norm"] for step in wrapped.timings()]
        expected = torch.cat([each.flatten() for each in given.dense(me.rank, 7, shapes)]).norm().item()
        assert norms == [*[None] * 7, pytest.approx(expected, rel=1e-4), None]

    def test_an_overflow_on_one_rank_skips_the_step_on_all(me):
        model = Tagger().to(DEVICE)
        wrapped, optimizer = bucketline.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = bucketline.GradScaler(DEVICE, init_scale=1024.0)
        for step in range(4):
            before = model.head.weight.clone()
            optimizer.zero_grad()
            factor = math.inf if (step, me.rank) == (1, me.size - 1) else 1
            scaler.scale(tagger_loss(wrapped, me.rank, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            assert before.equal(model.head.weight) == (step == 1)
        assert_same_on_all_cards(model.parameters())
        steps = wrapped.timings()
        assert [step["loss_scale"] for step in steps] == [1024, 1024, 512]
        assert [step["ranks"][-1]["overflowed"] for step in steps] == [False, True, False]


@cases_on_cards(SEVERAL)
class TestUnevenRanks:
    def test_a_devices_wait_in_the_broadcast_of_buffers_is_timed(me):
        model = given.Given([(4,)], torch.float32)
        model.register_buffer("count", torch.ones(3))
        wrapped = bucketline.DistributedDataParallel(model.to(DEVICE))
        for step in range(4):
            time.sleep(1.5 * (me.rank == 0 and step == 2))
            given.reduced(wrapped, [torch.ones(4)])
        late, *others = (rank["wait_before_us"] for rank in wrapped.timings()[2]["ranks"])
        assert late < min(others) > 200_000

    def test_ranks_go_on_after_one_backward_raises(me):
        def run(model, x, raises):
            hidden = model.table(x)
            return model.head(Raises.apply(hidden) if raises else hidden)

        def loss(model, rank, number, raises=False):
            return model(like(model, tokens(rank, number)), raises).sin().mean()

        table = nn.Sequential(nn.Embedding(40, 6, sparse=True), nn.Linear(6, 6))
        pair = Pair(me, Custom(run, table=table, head=nn.Linear(6, 3)), bucket_cap_mb=ONE_EACH).train(loss)
        with pytest.raises(ArithmeticError if me.rank == 1 else RuntimeError, match=r"in backward|raised on rank 1"):
            loss(pair.wrapped, me.rank, 0, raises=me.rank == 1).backward()
        pair.train(loss)

    def test_a_rank_that_has_run_out_of_input_does_not_count(me):
        for dtype in (torch.float32, torch.bfloat16):
            model = nn.Linear(1, 1, bias=False).to(DEVICE, dtype)
            wrapped = bucketline.DistributedDataParallel(model)
            with Join([wrapped], divide_by_initial_world_size=False):
                for step in range(2 + me.rank):
                    model.zero_grad()
                    wrapped(like(model, torch.tensor([3.0 * (me.rank + 1)]))).backward()
                    active = [3.0 * (rank + 1) for rank in range(me.size) if step < 2 + rank]
                    assert model.weight.grad.item() == pytest.approx(sum(active) / len(active), rel=1e-2)


@needs_a_card
@on_cards(SEVERAL, backend="nccl")
def test_beside_pytorchs_nccl_group_with_sync_batch_norm_and_unused_parameters(me):
    def run(model, x, rank):
        x = model.norm(model.first(x))
        return model.branches[rank % 2](x)

    def make():
        torch.manual_seed(0)
        branches = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))
        return Custom(run, first=nn.Linear(6, 6), norm=nn.SyncBatchNorm(6), branches=branches).to(DEVICE)

    with on_card(me):
        (count,) = cuda.nccl_counters()
        before = count()
        dist.all_reduce(torch.ones(1, device=DEVICE))
        assert count() == before + 1
        ours = bucketline.DistributedDataParallel(make(), bucket_cap_mb=ONE_EACH)
        stock = nn.parallel.DistributedDataParallel(make(), find_unused_parameters=True)
        for step in range(5):
            for wrapped in (ours, stock):
                wrapped.zero_grad()
                wrapped(batch(me.rank, step).to(DEVICE), me.rank).sin().mean().backward()
            assert_gradients_match(ours.module, stock.module)
        dist.barrier()


@needs_a_card
@on_cards(SEVERAL)
def test_training_on_a_side_stream_with_inputs_moved_by_the_wrapper(me):
    def loss(model, rank, number):
        is_wrapped = isinstance(model, bucketline.DistributedDataParallel)
        return model(batch(rank, number) if is_wrapped else batch(rank, number).double()).sin().mean()

    with on_card(me), torch.cuda.stream(torch.cuda.Stream()):
        pair = Pair(me, small_net(), device_ids=[torch.cuda.current_device()], bucket_cap_mb=ONE_EACH)
        # A device that lags behind its host, and behind the other ranks', shows a missing wait between streams.
        for parameter in pair.model.parameters():
            parameter.register_hook(lambda _: torch.cuda._sleep(10_000_000 * (1 + me.rank)))
        pair.train(loss)
