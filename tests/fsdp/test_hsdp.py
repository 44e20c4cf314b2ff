"""`attach` on two replicas of two shards, where a policy runs between the replicas."""

import io
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

import bucketline
from bucketline import Policy
from dashboard_client import Client, policy
from ranks import TEST_GUESTS, cases_on_ranks, on_ranks, seeded
from reference import batch
from sharded_models import (
    WIDTH,
    assert_replicas_equal,
    assert_same_weights,
    backward,
    backward_alone,
    gradients,
    new_net,
    shard,
    train,
    whole,
)

HAS_HOOK = hasattr(FSDPModule, "set_custom_all_reduce")


def losslessly(model):
    """Under a policy whose result is known: a test guest that gives the plain mean."""
    return bucketline.attach(model, reduction=TEST_GUESTS / "recipe.wasm")


def assert_same_gradients(model, net, **tolerances):
    torch.testing.assert_close(gradients(model), [each.grad for each in net.parameters()], **tolerances)


def sent(handle):
    return sum(bucket["bytes_sent"] for bucket in handle.timings(1)[0]["ranks"][dist.get_rank()]["buckets"])


def fsdps_all_reduces(model):
    """A list that grows with each. It must be called before `attach`."""
    calls = []

    class Counted:
        allocate = None

        def __call__(self, tensor, group, op):
            calls.append(dist.all_reduce(tensor, group=group, op=op))

    for module in [*model.blocks, model]:
        module.set_custom_all_reduce(Counted())
    return calls


@on_ranks(4, backend="gloo")
def test_without_a_policy_it_matches_one_process_on_any_release(me):
    model = shard(2, 2)
    if not HAS_HOOK:
        with pytest.raises(ValueError, match=r"set_custom_all_reduce, which PyTorch 2.16 has"):
            bucketline.attach(model, reduction="half")
    handle = bucketline.attach(model)
    assert_same_weights(train(model, range(3)), train(new_net(), range(3), backward_alone))
    # Half of a block's 68 x 68 values go to the other shard, and the other half to the other replica.
    assert handle.timings(1)[0]["ranks"][me.rank]["buckets"][0]["bytes_sent"] == 4 * 68 * 68


@on_ranks(5, backend="gloo", timeout=20)
def test_ranks_outside_the_mesh_can_make_groups_with_those_inside(me):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("replicas", "shards"))
    for _ in range(2 if me.rank < 4 else 0):
        handle = bucketline.attach(model := fully_shard(new_net(), mesh=mesh))
        backward(model, 0)
        assert len(handle.timings()) == 1
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    assert total == 5


@pytest.mark.skipif(not HAS_HOOK, reason="needs PyTorch 2.16")
@cases_on_ranks(4)
class TestPolicies:
    def test_fsdp_reduces_by_itself_until_there_is_a_policy(me):
        calls = fsdps_all_reduces(model := shard(2, 2))
        handle = bucketline.attach(model)
        train(model, [0])
        handle.set_policy(reduction=TEST_GUESTS / "recipe.wasm")
        assert_same_weights(train(model, [1, 2]), train(new_net(), range(3), backward_alone))
        assert len(calls) == 3

    def test_quantize_sends_less_and_keeps_the_replicas_equal(me):
        exact, model, net = bucketline.attach(plain := shard(2, 2)), shard(2, 2), new_net()
        handle = bucketline.attach(model, reduction=Policy("quantize", bits=8))
        backward(model, 0), backward_alone(net, 0)
        assert_same_gradients(model, net, rtol=0, atol=0.02 * net.blocks[0][0].weight.grad.abs().max().item())
        assert_replicas_equal(train(model, range(3)))
        train(plain, [0])
        assert sent(handle) < 0.8 * sent(exact)
        assert handle.plan().reduction == "quantize" and handle.plan().buckets[0].recipe["custom"]
        assert handle.scalars()["bucketline/bytes_saved"] > 0

    def test_every_way_to_accumulate(me):
        switches = [FSDPModule.set_requires_gradient_sync, FSDPModule.set_requires_all_reduce]
        for switch in [*switches, FSDPModule.set_is_last_backward, lambda *_: None]:
            handle, net = losslessly(model := shard(2, 2)), new_net()
            for number in range(6):
                switch(model, number % 3 == 2)
                backward(model, number, uses_spare=number == 1)
                backward_alone(net, number, lambda _, number=number: {"uses_spare": number == 1})
                if number % 3 == 2:
                    assert_same_gradients(model, net)
                    model.zero_grad(set_to_none=False), net.zero_grad(set_to_none=False)
            assert len(handle.timings()) == (6 if switch.__name__ == "<lambda>" else 2)

    def test_a_backward_that_is_finalized_by_hand(me):
        handle, net = losslessly(model := shard(2, 2)), new_net()
        model.set_manual_backward_finalization(True)
        for number in range(2):
            backward(model, number), backward_alone(net, number)
        model.finalize_backward()
        assert_same_gradients(model, net)
        assert len(handle.timings()) == 1

    def test_parameters_that_are_unused_used_twice_or_used_by_one_replica(me):
        _, net = losslessly(model := shard(2, 2)), new_net()
        cases = [lambda _: {"blocks": [1]}, lambda _: {"blocks": [0, 1, 0]}, lambda rank: {"uses_spare": rank < 2}]
        for number, inputs_of in enumerate(cases):
            model.zero_grad(), net.zero_grad()
            backward(model, number, **inputs_of(me.rank)), backward_alone(net, number, inputs_of)
            assert_same_gradients(model, net)

    def test_mixed_precision_offloading_and_a_factor_match_fsdps_own(me):
        def with_factor(model):
            for module in [*model.blocks, model]:
                module.set_force_sum_reduction_for_comms(True)
                module.set_gradient_divide_factor(3.0)
            return model

        for make, tolerance in [
            (lambda: shard(2, 2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), 1e-6),
            (lambda: shard(2, 2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)), 1e-2),
            # In float16 FSDP sums, and divides before and after.
            (lambda: shard(2, 2, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float16)), 2e-3),
            (lambda: shard(2, 2, net=new_net().double(), mp_policy=MixedPrecisionPolicy(torch.float32)), 1e-6),
            (lambda: shard(2, 2, offload_policy=CPUOffloadPolicy(pin_memory=False)), 1e-6),
            (lambda: with_factor(shard(2, 2)), 1e-6),
        ]:
            _, expected = losslessly(model := make()), make()
            for number in range(2):
                backward(model, number), backward(expected, number)
            torch.testing.assert_close(gradients(model), gradients(expected), rtol=tolerance, atol=tolerance / 4)

    def test_a_group_that_one_replica_uses_under_a_sum(me):
        model, net = shard(2, 2), new_net()
        for module in [*model.blocks, model]:
            module.set_force_sum_reduction_for_comms(True)
        losslessly(model)

        def inputs_of(rank):
            return {"blocks": [0, 1] if rank < 2 else [0]}

        backward(model, 0, **inputs_of(me.rank)), backward_alone(net, 0, inputs_of)
        assert_same_gradients(model, net)

    def test_parts_that_are_called_without_the_root_are_reduced_exactly(me):
        bucketline.attach(model := shard(2, 2), reduction="top-k")
        net, inputs = new_net(), torch.randn(me.size, 3, WIDTH, generator=seeded(0))
        model.blocks[0](inputs[me.rank]).mean().backward()
        net.blocks[0](inputs).mean().backward()
        assert_same_gradients(model, net)

    def test_an_optimizer_in_backward_gets_exact_gradients(me):
        seen, net = [], new_net()
        bucketline.attach(model := shard(2, 2), reduction="top-k")
        model.blocks[0][0].weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.clone()))
        backward(model, 0), backward_alone(net, 0)
        torch.testing.assert_close(whole(seen), [net.blocks[0][0].weight.grad])

    def test_a_swap_over_http_reaches_every_shard_at_one_step(me):
        handle = bucketline.attach(model := shard(2, 2), dashboard="127.0.0.1:0")
        client = Client(handle.dashboard_url) if me.rank == 0 else None
        requests = [{"reduction": policy("top-k")}, {"reduction": policy("top-k", fraction=0.5)}, {"swap": 0}]
        sizes = []
        for request, name in zip(requests, ["top-k", "top-k", "mean"], strict=True):
            if client:
                client.swap(**request)
            train(model, [0])
            assert handle.plan().reduction == name
            assert_replicas_equal(train(model, [1, 2]))
            sizes.append(sent(handle))
        assert sizes[0] < sizes[1]
        if client:
            preview = client.ok("POST", f"{client.model}/preview", {"reduction": policy("half")})
            assert [loss["bucket"] for loss in preview["losses"]] == [0, 1, 2] == [*range(len(preview["buckets"]))]
            assert [swap["state"] for swap in client.swaps()] == ["applied"] * 4
            status, refusal = client.call("PUT", f"{client.model}/policy", {"bucketing": policy("auto")})
            assert status == 409 and "FSDP groups" in str(refusal)

    def test_what_a_policy_held_back_is_delivered_after_a_swap(me):
        handle, net = bucketline.attach(model := shard(2, 2), reduction="top-k"), new_net()
        backward(model, 0), backward_alone(net, 0)
        with pytest.raises(AssertionError):
            assert_same_gradients(model, net)
        handle.set_policy(reduction="mean")
        backward(model, 1), backward_alone(net, 1)
        assert_same_gradients(model, net)

    def test_a_bad_policy_raises_on_every_rank_and_changes_nothing(me):
        with pytest.raises(RuntimeError, match="did you mean `half`"):
            bucketline.attach(model := shard(2, 2), reduction="hlaf")
        handle = bucketline.attach(model, reduction="half")
        with pytest.raises(RuntimeError, match="bits"):
            handle.set_policy(reduction=Policy("quantize", bits=1) if me.rank == 0 else "mean")
        assert_replicas_equal(train(model, [0]))
        assert handle.plan().reduction == "half"

    def test_saved_state_resumes_bit_for_bit(me):
        for chosen in ("top-k", Policy("low-rank", rank=2)):
            handle = bucketline.attach(model := shard(2, 2), reduction=chosen)
            train(model, range(2))
            torch.save([model.state_dict(), handle.policy_state_dict()], file := io.BytesIO())
            weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            assert state[f"rank {me.rank}"]["states"]
            resumed = shard(2, 2)
            resumed.load_state_dict(weights)
            bucketline.attach(resumed, reduction=chosen).load_policy_state_dict(state)
            ends = [whole(train(each, [2, 3]).parameters()) for each in (model, resumed)]
            torch.testing.assert_close(*ends, rtol=0, atol=0)

    def test_an_overflow_in_one_shard_moves_no_shards_state(me):
        def run(overflows_at):
            bucketline.attach(model := shard(2, 2), reduction="top-k")
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
            for number in [0, 1, 2] if overflows_at else [0, 2]:
                optimizer.zero_grad()
                loss = model(batch(me.rank, number))
                if number == overflows_at and me.rank == 3:
                    # The root's parameters stay gathered, and the head's one row lies in the first shard.
                    loss = loss + torch.inf * model.head.bias.sum()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            return whole(model.parameters())

        torch.testing.assert_close(run(1), run(None), rtol=0, atol=0)

    def test_fsdp_recovers_from_a_backward_that_raised(me):
        def fail(_):
            raise MemoryError

        _, net = losslessly(model := shard(2, 2)), new_net()
        backward(model, 0)
        hook = model.blocks[0].register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
        with pytest.raises(MemoryError):
            backward(model, 1)
        hook.remove()
        model.reset_iter_state()
        backward(model, 2), backward_alone(net, 2)
        assert_same_gradients(model, net)

    def test_fsdps_own_replicate(me):
        from torch.distributed._composable.replicate_with_fsdp import replicate

        handle = losslessly(model := shard(4, how=replicate))
        assert_same_weights(train(model, range(2)), train(new_net(), range(2), backward_alone))
        assert sent(handle) > 0

    def test_the_manuals_code(me):
        page = (Path(__file__).parents[2] / "docs" / "fsdp2.md").read_text()
        names = {"folder": me.folder}
        for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
            exec(code.replace("dashboard=True", "dashboard='127.0.0.1:0'"), names)
        assert (names["handle"].plan().reduction, len(names["handle"].timings())) == ("top-k", 3)
