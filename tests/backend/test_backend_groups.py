"""Making and destroying groups, and the parts of PyTorch that are built on them."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as StockDDP

from ranks import assert_same_on_all_ranks, on_ranks
from reference import Tagger, assert_gradients_match, net_loss, small_net, tagger_loss


def sum_of_ranks(group=None):
    dist.all_reduce(own := torch.tensor(dist.get_rank()), group=group)
    return own.item()


@on_ranks(5)
def test_subgroups_overlap(me):
    for ranks in ([0, 1, 2, 3, 4], [1, 3, 4], [2], [3, 4]):
        group = dist.new_group(ranks)
        if me.rank in ranks:
            assert dist.get_backend(group) == "bucketline" and sum_of_ranks(group) == sum(ranks)
            dist.broadcast(own := torch.tensor(me.rank), ranks[-1], group)
            assert own == ranks[-1]
            dist.barrier(group)
            dist.destroy_process_group(group)
    assert sum_of_ranks() == sum_of_ranks(dist.new_group(backend="gloo")) == 10


@on_ranks(backend="gloo")
def test_a_group_may_be_made_in_a_gloo_job(me):
    assert sum_of_ranks(dist.new_group(backend="bucketline")) == 3


@on_ranks(1, 3, backend=None)
def test_destroy_and_init_again_on_one_store_leaks_nothing(me):
    store, held = dist.FileStore(str(me.folder / "store"), -1), []
    for _ in range(4):
        dist.init_process_group("bucketline", store=store, rank=me.rank, world_size=me.size)
        assert sum_of_ranks() == sum_of_ranks(dist.new_group()) == sum(range(me.size))
        dist.destroy_process_group()
        held.append(len(os.listdir("/proc/self/fd")))
    assert len(set(held)) == 1, held


@on_ranks(2)
def test_a_destroyed_group_says_so(me):
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="shut down"):
        group.allreduce(torch.ones(1))


@on_ranks(2)
def test_a_call_may_have_a_timeout_of_its_own(me):
    group = dist.new_group()
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 did not arrive within 0\.1 s"):
            group.allreduce(torch.ones(1), timeout=timedelta(seconds=0.1)).wait()
    dist.barrier()


@on_ranks()
def test_functional_collectives(me):
    world, own = dist.group.WORLD, torch.arange(3.0) + me.rank
    assert functional.all_reduce(own, "avg", world).tolist() == [1, 2, 3]
    assert functional.broadcast(own, 2, world).tolist() == [2, 3, 4]
    assert functional.all_gather_tensor(own[:1], 0, world).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(own, "max", 0, world).tolist() == [me.rank + 2]
    assert functional.all_to_all_single(own, None, None, world).tolist() == own.tolist()
    assert [each.tolist() for each in functional.all_reduce_coalesced([own, -own], "min", world)] == [
        [0, 1, 2],
        [-2, -3, -4],
    ]


@on_ranks()
def test_a_functional_result_may_go_into_another_collective(me):
    result = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(result)
    assert result.tolist() == [9, 9]
    result = functional.all_reduce(torch.ones(6), "sum", dist.group.WORLD)
    dist.all_to_all_single(output := torch.empty(6), result)
    dist.all_reduce(result[4:])
    assert (output.tolist(), result.tolist()) == ([3] * 6, [3, 3, 3, 3, 9, 9])


@on_ranks(4)
def test_device_mesh_and_dtensor(me):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    assert sum_of_ranks(mesh.get_group("model")) == [1, 1, 5, 5][me.rank]
    whole = torch.arange(20.0).view(5, 4)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert torch.equal(spread.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), whole)
    assert torch.equal((spread @ spread.t()).full_tensor(), whole @ whole.t())


class PartlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = small_net(), nn.Linear(2, 2)

    def forward(self, features):
        return self.used(features)


@on_ranks(1, 3)
@pytest.mark.parametrize(
    ("make", "loss", "options", "hook"),
    [
        pytest.param(small_net, net_loss, {"bucket_cap_mb": 0.0001}, None, id="dense"),
        pytest.param(Tagger, tagger_loss, {}, None, id="sparse"),
        pytest.param(PartlyUsed, net_loss, {"find_unused_parameters": True}, None, id="unused"),
        pytest.param(small_net, net_loss, {"bucket_cap_mb": 0.0001}, fp16_compress_hook, id="fp16"),
    ],
)
def test_stock_ddp(me, make, loss, options, hook):
    reference = make()
    wrapped = StockDDP(model := copy.deepcopy(reference), **options)
    if hook:
        wrapped.register_comm_hook(None, hook)
    for step in range(3):
        model.zero_grad()
        reference.zero_grad()
        loss(wrapped, me.rank, step).backward()
        for rank in range(me.size):
            (loss(reference, rank, step) / me.size).backward()
        assert_gradients_match(model, reference, 1e-3 if hook else 1e-5)


@on_ranks()
def test_stock_ddp_with_uneven_inputs(me):
    torch.manual_seed(me.rank)
    wrapped = StockDDP(nn.Sequential(small_net(), nn.BatchNorm1d(3)))
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    with wrapped.join():
        for step in range(1 + 2 * me.rank):
            optimizer.zero_grad()
            net_loss(wrapped, me.rank, step).backward()
            optimizer.step()
    assert_same_on_all_ranks(wrapped.parameters())


@on_ranks()
def test_a_monitored_barrier_names_every_late_rank(me):
    (group := dist.new_group()).monitored_barrier()
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 and rank 2 did not arrive"):
            group.monitored_barrier(timedelta(seconds=0.1))
    dist.barrier()
