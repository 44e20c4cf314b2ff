"""`attach` on a model that is sharded over all ranks, or under `replicate`."""

import copy
import gc
import json
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import bucketline
from dashboard_client import Client, policy
from ranks import assert_same_on_all_ranks, cases_on_ranks
from reference import batch
from sharded_models import (
    WIDTH,
    assert_same_weights,
    backward,
    backward_alone,
    gradients,
    mesh_of,
    new_net,
    shard,
    train,
    whole,
)


@cases_on_ranks(3)
class TestSharded:
    def test_it_matches_one_process_and_each_group_is_a_bucket(me):
        handle = bucketline.attach(model := shard(3))
        assert handle.scalars() == {}
        assert_same_weights(train(model, range(3)), train(new_net(), range(3), backward_alone))
        names = [bucket.parameters for bucket in handle.plan().buckets]
        assert names[:2] == [[f"blocks.{number}.0.{kind}" for kind in ("weight", "bias")] for number in (1, 0)]
        assert (len(names), names[2][0]) == (3, "first.weight")
        steps = handle.timings()
        assert [(step["step"], len(step["ranks"])) for step in steps] == [(0, 3), (1, 3), (2, 3)]
        # A block's 67 rows are padded to 69. It is gathered for forward and again for backward.
        own, from_others = steps[-1]["ranks"][me.rank], 4 * 46 * (WIDTH + 1)
        assert (own["buckets"][0]["bytes_sent"], own["groups"][0]["bytes_gathered"]) == (from_others, 2 * from_others)
        assert own["groups"][0]["gather_us"] > 0
        net = train(new_net(), range(2), backward_alone)
        net.zero_grad(), backward(net, 2)
        norm = torch.cat([each.grad.flatten() for each in net.blocks[1].parameters()]).norm()
        assert own["buckets"][0]["norm"] == pytest.approx(norm.item(), rel=1e-4)
        for bucket in own["buckets"]:
            times = [bucket[f"{name}_us"] for name in ("first", "ready", "start", "met", "end")]
            assert times == sorted(times) and times[-1] <= own["backward_us"] + own["exposed_us"]

    def test_it_changes_no_bit_under_mixed_precision_accumulation_and_checkpoints(me):
        def accumulate(model, number):
            for part, syncs in enumerate([False, True]):
                model.set_requires_gradient_sync(syncs)
                backward(model, 2 * number + part, blocks=[0, 0] if number else [0, 1])
            with torch.no_grad():
                model.eval()(batch(0, 0))
            model.train().reshard()

        def make():
            model = shard(3, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
            layer = model.blocks[0][0]
            layer.forward = lambda x, forward=layer.forward: checkpoint(forward, x, use_reentrant=True)
            return model

        handle = bucketline.attach(model := make())
        trained, expected = (whole(train(each, range(2), accumulate).parameters()) for each in (model, make()))
        torch.testing.assert_close(trained, expected, rtol=0, atol=0)
        assert len(handle.timings()) == 2

    def test_a_compiled_model_with_gathers_in_the_background(me):
        model = shard(3)
        model._set_unshard_async_op(True)
        handle = bucketline.attach(compiled := torch.compile(model, backend="eager"))
        assert_same_weights(train(compiled, range(2)), train(new_net(), range(2), backward_alone))
        assert len(handle.timings()) == 2

    def test_a_model_from_the_meta_device_with_a_frozen_block(me):
        with torch.device("meta"):
            net = new_net()
        net.blocks[1].requires_grad_(False)
        handle = bucketline.attach(model := shard(3, net=net))
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.01)
        backward(model, 0)
        own = handle.timings()[0]["ranks"][me.rank]
        assert own["buckets"][0]["bytes_sent"] == 0 < own["groups"][0]["bytes_gathered"]

    def test_a_rank_that_is_late_before_backward_or_in_it_is_named(me):
        def late(model, number):
            time.sleep(0.25 * (me.rank == 1))
            backward(model, number)

        def slow(_, __, output):
            output.register_hook(lambda _: time.sleep(0.25 * (me.rank == 2)))

        for rank, one_pass in [(1, late), (2, backward)]:
            handle = bucketline.attach(model := shard(3))
            if one_pass is backward:
                model.blocks[1][0].register_forward_hook(slow)
            train(model, range(13), one_pass)
            if me.rank == 0:
                worst = next(each for each in handle.summary()["findings"] if each["kind"] == "late-rank")
                assert (worst["rank"], "backward takes longer" in worst["text"]) == (rank, one_pass is backward)

    def test_a_nonfinite_gradient_is_traced_to_its_rank(me):
        for action in ("skip", "raise"):
            handle = bucketline.attach(model := shard(3), on_nonfinite=action)
            backward(model, 0)
            loss = model(batch(me.rank, 1), blocks=[0]) * (torch.nan if me.rank == 2 else 1)
            if action == "raise":
                with pytest.raises(RuntimeError, match=r"step 1: on rank 2, .* is that of blocks.0.0.bias$"):
                    loss.backward()
            else:
                loss.backward()
            assert gradients(model) == [None] * 10
            assert [rank["overflowed"] for rank in handle.timings(1)[0]["ranks"]] == [False, False, True]
            if me.rank == 0:
                finding = handle.summary()["findings"][0]
                assert (finding["rank"], finding["parameter"]) == (2, "blocks.0.0.bias")

    def test_the_page_and_the_record_show_it_and_refuse_a_swap(me):
        handle = bucketline.attach(model := shard(3), dashboard="127.0.0.1:0", record=me.folder / "run.jsonl")
        train(model, range(2))
        if me.rank == 0:
            client = Client(handle.dashboard_url)
            assert client.get(f"{client.model}/summary")["buckets"][0]["gather_us"] > 0
            status, refusal = client.call("PUT", f"{client.model}/policy", {"reduction": policy("half")})
            assert status == 409 and "this model has none" in str(refusal)
        steps = handle.timings()
        del handle, model
        gc.collect()
        if me.rank == 0:
            lines = [json.loads(line) for line in (me.folder / "run.jsonl").read_text().splitlines()]
            recorded = [line["step"]["ranks"][2]["groups"] for line in lines if "step" in line]
            assert recorded == [step["ranks"][2]["groups"] for step in steps] and len(recorded[0]) == 3

    def test_misuse_is_refused_with_the_way_out(me):
        model, partly = shard(3), new_net()
        fully_shard(partly.blocks[0], mesh=mesh_of(3))
        for sharded in (model, partly):
            with pytest.raises(NotImplementedError, match=r"call bucketline.attach\(model\)"):
                bucketline.DistributedDataParallel(sharded)
        for given, options, words in [
            (new_net(), {}, "under neither; wrap a plain model"),
            (partly, {}, "call fully_shard on the whole of it too"),
            (model, {"bucketing": "auto"}, "buckets are its FSDP groups"),
            (model, {"reduction": "half"}, "this model has none; give fully_shard a mesh of two dimensions"),
        ]:
            with pytest.raises(ValueError, match=words):
                bucketline.attach(given, **options)
        with pytest.raises(RuntimeError, match=r"No such file|Not a directory"):
            bucketline.attach(model, record=f"{__file__}/run.jsonl")
        # The environment's choice is meant for all of a job's models.
        with mock.patch.dict("os.environ", BUCKETLINE_REDUCTION="half"):
            handle = bucketline.attach(model)
        with pytest.raises(RuntimeError, match="attached to this model already"):
            bucketline.attach(model)
        with pytest.raises(RuntimeError, match="this model has none"):
            handle.set_policy(reduction="half")
        handle.load_policy_state_dict(handle.policy_state_dict())

    def test_a_rank_that_uses_no_trained_parameter_ends_the_step_too(me):
        net = new_net().requires_grad_(False)
        net.spare.requires_grad_()
        model = fully_shard(copy.deepcopy(net), mesh=mesh_of(3))
        model.set_reduce_scatter_unused_params(True)
        handle = bucketline.attach(model)
        model(batch(me.rank, 0).requires_grad_(), uses_spare=me.rank == 0).backward()
        (net(batch(0, 0), uses_spare=True) / me.size).backward()
        torch.testing.assert_close(model.spare.weight.grad.full_tensor(), net.spare.weight.grad)
        assert len(handle.timings()) == 1

    def test_replicate_takes_a_hook_after_attach(me):
        def hook(calls, bucket):
            calls.append(bucket.index())
            return default_hooks.allreduce_hook(None, bucket)

        bucketline.attach(model := replicate(new_net()))
        model.register_comm_hook(calls := [], hook)
        backward(model, 0)
        assert calls == [0]

    def test_the_composable_replicate(me):
        def accumulate(model, number):
            for part, syncs in enumerate([False, True]):
                model.set_requires_gradient_sync(syncs)
                backward(model, 2 * number + part)

        def accumulate_alone(net, number):
            for part in range(2):
                backward_alone(net, 2 * number + part)

        model = replicate(new_net(), device_mesh=mesh_of(3))
        handle = bucketline.attach(model, bucketing="fine-grained")
        expected = train(new_net(), range(2), accumulate_alone)
        torch.testing.assert_close(train(model, range(2), accumulate).state_dict(), expected.state_dict())
        assert "blocks.1.0.weight" in [name for bucket in handle.plan().buckets for name in bucket.parameters]
        handle.set_policy(reduction="top-k")
        assert_same_on_all_ranks(train(model, range(2)).parameters())
        assert len(handle.timings()) == 4 and handle.policy_state_dict()[f"rank {me.rank}"]["states"]
        with pytest.raises(RuntimeError, match="before the first forward"):
            bucketline.attach(model)
