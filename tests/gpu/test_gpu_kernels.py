"""Every kernel on one rank, against PyTorch and against the CPU's kernels. compute-sanitizer runs these."""

import math
import os

import torch
import torch.distributed as dist

from card import DEVICE, IS_REAL, cases_on_cards, claim
from given import FLOATS, SHAPES, STRATEGIES, assert_same_bits, dense, recipe, reduced, rows, wrap
from ranks import run_ranks


@cases_on_cards(1)
class TestKernels:
    def test_every_type_on_every_wire_rounds_as_pytorch_does(me):
        for dtype in FLOATS:
            wrapped, gradients = wrap(dtype=dtype), dense(0, 0, dtype=dtype)
            gradients[1][:] = torch.tensor([math.inf, -math.inf, math.nan, 65520.0, 1e-8, 2.0**-24, 1 + 2.0**-8])
            for wire in FLOATS:
                wrapped.set_policy(reduction=recipe(wire=str(wire).removeprefix("torch.")))
                for result, given in zip(reduced(wrapped, gradients), gradients, strict=True):
                    # Between f64 and 16 bits, the way is through f32.
                    through = given if torch.float64 == dtype == wire else given.float()
                    torch.testing.assert_close(result, through.to(wire).to(dtype), rtol=0, atol=0, equal_nan=True)

    def test_more_tensors_than_one_launch_takes(me):
        for as_views in (False, True):
            wrapped = wrap(SHAPES, gradient_as_bucket_view=as_views)
            for step in range(3):
                assert_same_bits(reduced(wrapped, dense(0, step, SHAPES)), dense(0, step, SHAPES))

    def test_rows_are_sorted_and_summed_in_the_order_of_their_entries(me):
        # Around the edges of a warp and of a block's tile, with keys of few bits and of many.
        counts = [1, 31, 33, 2047, 2048, 2049, 9000, *[1_100_000] * IS_REAL]
        for length, width in [(3, 5), (300, 8), (70_000, 1)]:
            on_device, on_cpu = (wrap([(length, width)], on_cpu=flag) for flag in (False, True))
            for step, count in enumerate(counts):
                on_device.set_policy(reduction=recipe(sparse=STRATEGIES[step % 3]))
                gradient = rows(0, step, (length, width), count)
                assert_same_bits(reduced(on_device, [gradient]), reduced(on_cpu, [gradient]))

    def test_keys_beyond_32_bits(me):
        table = rows(0, 0, (1 << 31, 1 << 30, 2), 3000, sparse_dims=2)
        doubled = torch.sparse_coo_tensor(
            table._indices().repeat(1, 2), table._values().repeat(2, 1), table.shape, check_invariants=False
        )
        dist.all_reduce(result := doubled.clone().to(DEVICE))
        assert_same_bits([result], [doubled.coalesce()])


def test_a_later_job_takes_kernels_from_the_cache_unless_they_are_damaged(tmp_path):
    def job(me):
        claim(me)
        os.environ["BUCKETLINE_CACHE"] = str(tmp_path)
        assert_same_bits(reduced(wrap(), dense(0, 0)), dense(0, 0))

    def cached_after_a_job():
        run_ranks(job, 1)
        return {path: path.stat().st_ino for path in tmp_path.glob("compiled/*")}

    first = cached_after_a_job()
    kernel, *_ = (path for path in first if b".nv.info" in path.read_bytes())
    kernel.write_bytes(kernel.read_bytes()[::-1])
    assert {path for path, _ in cached_after_a_job().items() - first.items()} == {kernel}
