"""The norms and the losses that a job reports, against the true ones."""

import pytest
import torch

import bucketline
from bucketline import Policy
from dashboard_client import Client
from known_gradients import ONE_EACH, Given, gradients, reduce
from ranks import cases_on_ranks


def own_norms(me, wrapped):
    """By the name of each bucket's first parameter."""
    timings = wrapped.timings(1)[0]["ranks"][me.rank]["buckets"]
    return {bucket.parameters[0]: own["norm"] for bucket, own in zip(wrapped.plan().buckets, timings, strict=True)}


@cases_on_ranks(3)
class TestHealth:
    def test_a_norm_is_that_of_the_ranks_own_gradient(me):
        for dtype, options in [
            (torch.float32, {}),
            (torch.bfloat16, {"gradient_as_bucket_view": True}),
            (torch.float64, {"reduction": "quantize"}),
        ]:
            wrapped = bucketline.DistributedDataParallel(Given(dtype=dtype), bucketing=ONE_EACH, **options)
            for step in range(3):
                own = [each.to(dtype) for each in gradients(me.rank, step)]
                reduce(wrapped, own)
                expected = {f"weights.{at}": each.double().norm().item() for at, each in enumerate(own)}
                assert own_norms(me, wrapped) == pytest.approx(expected, rel=1e-5)

    def test_a_sparse_norm_is_of_the_summed_rows_and_a_loss_scale_is_taken_out(me):
        wrapped = bucketline.DistributedDataParallel(torch.nn.Embedding(10, 4, sparse=True))
        scaler = bucketline.GradScaler("cpu")
        scaler.scale(wrapped(torch.tensor([1, 1, 1, 2, 2, 2, 2])).sum()).backward()
        assert own_norms(me, wrapped) == {"weight": 10}

    def test_a_nan_that_is_left_out_is_a_finding_and_one_under_a_loss_scaler_is_not(me):
        def findings(scale, **options):
            wrapped = bucketline.DistributedDataParallel(Given(), **options)
            for step in range(4):
                own = gradients(me.rank, step)
                own[1][0] *= torch.inf if (step, me.rank) == (2, 1) else 1
                wrapped.zero_grad()
                scale(wrapped(own)).backward()
            return wrapped.summary()["findings"]

        (finding,) = findings(lambda loss: loss, on_nonfinite="skip")
        assert [finding[key] for key in ("kind", "step", "rank", "parameter")] == [
            "nonfinite-gradient",
            2,
            1,
            "weights.1",
        ]
        assert finding["advice"].startswith("No rank kept")
        assert findings(bucketline.GradScaler("cpu").scale) == []

    def test_a_preview_says_what_the_policy_then_saves_and_loses(me):
        for name, config, has_error in [
            ("half", {}, True),
            ("quantize", {}, True),
            ("quantize", {"bits": 4}, True),
            ("low-rank", {"rank": 4}, False),
            ("top-k", {}, False),
        ]:
            wrapped = bucketline.DistributedDataParallel(Given(), bucketing=ONE_EACH, dashboard="127.0.0.1:0")
            reduce(wrapped, gradients(me.rank, 0))
            if me.rank == 0:
                client = Client(wrapped.dashboard_url)
                request = {"reduction": {"name": name, "config": config}}
                losses = client.ok("POST", f"{client.model}/preview", request)["losses"]
                assert client.ok("POST", f"{client.model}/preview", {"reduction": "mean"})["losses"] == []
            wrapped.set_policy(reduction=Policy(name, **config))
            for step in range(1, 9):
                reduce(wrapped, gradients(me.rank, step))
            if me.rank == 0:
                expected = max(losses, key=lambda loss: loss["bytes_saved"])
                measured = wrapped.summary()["buckets"][expected["bucket"]]
                assert wrapped.plan().buckets[expected["bucket"]].parameters == ["weights.2"]
                assert expected["bytes_saved"] == pytest.approx(measured["bytes_saved"], rel=0.1), name
                # Of a cast's two roundings, only the first is measured.
                assert expected["error"] == (pytest.approx(measured["error"], rel=0.6) if has_error else None), name
