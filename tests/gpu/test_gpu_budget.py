"""A step's work, counted on the stand-in. PyTorch's own for a bucket is one collective and nothing else."""

import os

import torch
import torch.distributed as dist

import bucketline
from card import cases_on_cards, claim, needs_the_stand_in
from given import Given, reduced

pytestmark = needs_the_stand_in


def work_of_a_step(me, buckets, dtype, with_buffer=False, step=3, **options):
    def counts():
        return {
            "exchanges": wrapped.reducer.native.count_exchanges(),
            "threads": len(os.listdir("/proc/self/task")),
            **{what: claim(me).count(what) for what in ("nccl calls", "host waits", "launches")},
        }

    model, gradients = Given([(64,)] * buckets, dtype), [torch.ones(64, dtype=dtype)] * buckets
    model.register_buffer("count", torch.ones(3) if with_buffer else None)
    wrapped = bucketline.DistributedDataParallel(model, bucket_cap_mb=1e-6, **options)
    for _ in range(step):
        reduced(wrapped, gradients)
    assert len(wrapped.plan().buckets) == buckets
    before = counts()
    assert all(result.eq(1).all() for result in reduced(wrapped, gradients))
    return {what: count - before[what] for what, count in counts().items()}


@cases_on_cards(3)
class TestBudget:
    def test_a_dense_bucket_is_one_collective_and_a_step_has_one_more(me):
        for dtype, options in [
            (torch.float32, {}),
            (torch.bfloat16, {}),
            (torch.float32, {"reduction": "half"}),
            (torch.float32, {"find_unused_parameters": True}),
            (torch.bfloat16, {"gradient_as_bucket_view": True}),
        ]:
            for buckets in (2, 12):
                work = work_of_a_step(me, buckets, dtype, **options)
                assert (work["nccl calls"], work["exchanges"], work["host waits"]) == (buckets + 1, 1, 0)
                assert work["threads"] <= 0

    def test_a_bucket_is_packed_and_unpacked_with_a_launch_each_and_views_need_no_unpacking(me):
        for as_views, launches in [(False, 2), (True, 1)]:
            few, many = (
                work_of_a_step(me, count, torch.float32, gradient_as_bucket_view=as_views) for count in (2, 12)
            )
            assert many["launches"] - few["launches"] == 10 * launches

    def test_norms_are_one_more_launch_a_bucket_in_every_eighth_step(me):
        usual, with_norms = (work_of_a_step(me, 2, torch.float32, step=step) for step in (6, 7))
        assert (with_norms["launches"] - usual["launches"], with_norms["host waits"]) == (2, 0)

    def test_buffers_are_one_more_collective(me):
        assert work_of_a_step(me, 2, torch.float32, with_buffer=True)["nccl calls"] == 4

    def test_a_collective_of_the_backend_is_one_of_nccls(me):
        dist.all_reduce(tensor := torch.ones(8))
        before = claim(me).count("nccl calls")
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        assert claim(me).count("nccl calls") - before == 2
