"""What the compressing policies put on a network, and how `adaptive` follows it."""

import pytest
import torch
import torch.distributed as dist

from bucketline import DistributedDataParallel, Policy
from hosts import make_site, needs_namespaces, run_on_hosts, tcp_sockets
from known_gradients import Given, gradients, of_all_ranks, reduce
from ranks import TEST_GUESTS

SHAPES = [(256, 384), (256,)]


def bytes_sent(me, wrapped):
    return sum(bucket["bytes_sent"] for bucket in wrapped.timings(1)[0]["ranks"][me.rank]["buckets"])


def test_a_ranks_quantised_bytes_stay_under_twice_those_on_two_hosts():
    def on_rank(me):
        wrapped = DistributedDataParallel(Given(SHAPES), reduction="quantize")
        for step in range(2):
            reduce(wrapped, gradients(me.rank, step, SHAPES))
        return bytes_sent(me, wrapped)

    two, eight = (max(run_on_hosts(on_rank, range(hosts))) for hosts in (2, 8))
    assert 256 * 384 < two < eight < 2 * two


def test_a_host_with_several_ranks_sends_what_one_rank_would():
    def on_rank(me):
        def share_received(wrapped):
            reduce(wrapped, gradients(me.rank, 0, SHAPES))
            before = sum(tcp_sockets()[1])
            wrapped.zero_grad()
            wrapped(gradients(me.rank, 1, SHAPES)).backward()
            return (sum(tcp_sockets()[1]) - before) / (4 * 256 * 384)

        policies = ("half", Policy("half", dtype="float16"), "quantize")
        wrappers = [DistributedDataParallel(Given(SHAPES), reduction=each) for each in policies]
        shares = [*map(share_received, wrappers)]
        # A rank that drops its wrappers closes the connections whose bytes a slower one has yet to count.
        dist.barrier()
        return shares

    assert run_on_hosts(on_rank, [0, 0, 0, 1, 1, 1])[0] == pytest.approx([1 / 2, 1 / 2, 1 / 4], abs=0.05)


def test_programs_between_hosts_lose_nothing_and_resume_whatever_ranks_each_host_has():
    shapes = [(60, 70), (70, 60), (50, 50), (3000,), (5,)]

    def on_rank(me):
        for policy in (Policy("top-k", fraction=0.1), Policy("low-rank", rank=3)):
            wrapped, resumed = (DistributedDataParallel(Given(shapes), reduction=policy) for _ in range(2))
            steps = [reduce(wrapped, gradients(me.rank, step, shapes)) for step in range(2)]
            resumed.load_policy_state_dict(state := wrapped.policy_state_dict())
            for step in (2, 3):
                steps.append(reduce(wrapped, own := gradients(me.rank, step, shapes)))
                torch.testing.assert_close(reduce(resumed, own), steps[-1], rtol=0, atol=0)
            wrapped.set_policy(reduction="mean")
            steps.append(reduce(wrapped, gradients(me.rank, 4, shapes)))
            exact = [[parts.mean(0) for parts in of_all_ranks(me, step, shapes)] for step in range(5)]
            assert not torch.allclose(steps[0][0], exact[0][0], atol=0.1)
            delivered, wanted = ([sum(parts) for parts in zip(*each, strict=True)] for each in (steps, exact))
            torch.testing.assert_close(delivered, wanted, rtol=1e-4, atol=1e-4)
        return [
            name
            for name, states in state[f"rank {me.rank}"]["states"].items()
            if states.get("residual", torch.zeros(1)).any()
        ]

    held = run_on_hosts(on_rank, [0, 1, 0, 2, 0])
    assert sorted(held[0] + held[2] + held[4]) == sorted(held[1]) == [f"weights.{at}" for at in range(3)]


def test_ranks_and_hosts_that_skip_a_batch_do_not_count():
    def on_rank(me):
        wrapped = DistributedDataParallel(Given(SHAPES), reduction="quantize")
        for step, skipping in enumerate([[], [0], [2], [0, 2], [1, 2, 3]]):
            wrapped.zero_grad()
            wrapped.skip_batch() if me.rank in skipping else wrapped(gradients(me.rank, step, SHAPES)).backward()
            parts = [part for rank, part in enumerate(of_all_ranks(me, step, SHAPES)[0]) if rank not in skipping]
            torch.testing.assert_close(wrapped.module.weights[0].grad, sum(parts) / len(parts), rtol=0, atol=0.06)

    run_on_hosts(on_rank, [0, 1, 0, 1])


def test_nothing_is_lost_while_other_ranks_stand_in_for_those_that_skip():
    shapes, skips = [(900,)] * 6, [[], [0, 1], [0], [], [2]]

    def on_rank(me):
        wrapped, owed = DistributedDataParallel(Given(shapes), reduction="top-k"), 0
        for step, skipping in enumerate([*skips, [], []]):
            if step == len(skips):
                wrapped.set_policy(reduction="mean")
            wrapped.zero_grad()
            wrapped.skip_batch() if me.rank in skipping else wrapped(gradients(me.rank, step, shapes)).backward()
            counting = [rank for rank in range(me.size) if rank not in skipping]
            owed += torch.stack(of_all_ranks(me, step, shapes))[:, counting].mean(1)
            owed -= torch.stack([weight.grad for weight in wrapped.parameters()])
        assert owed.abs().max() < 1e-5

    run_on_hosts(on_rank, [0, 1, 0, 1])


def test_a_program_can_ask_for_every_ranks_own_gradient():
    def on_rank(me):
        wrapped = DistributedDataParallel(Given(SHAPES), reduction=TEST_GUESTS / "majority-sign.wasm")
        expected = [parts.sign().sum(0).sign() for parts in of_all_ranks(me, 0, SHAPES)]
        torch.testing.assert_close(reduce(wrapped, gradients(me.rank, 0, SHAPES)), expected, rtol=0, atol=0)

    run_on_hosts(on_rank, [0, 0, 1])


@needs_namespaces
def test_adaptive_compresses_on_a_slow_link_as_far_as_its_budget_allows():
    def on_rank(me):
        def last_bytes(policy):
            wrapped, sent = DistributedDataParallel(Given(SHAPES), reduction=policy), []
            for step in range(16):
                result, _ = reduce(wrapped, gradients(me.rank, step, SHAPES))
                assert torch.isfinite(result).all()
                sent.append(bytes_sent(me, wrapped))
            assert sent[0] > 4 * 256 * 384
            return min(sent) / sent[0]

        assert last_bytes("adaptive") < 1 / 10 < 1 / 8 < last_bytes(Policy("adaptive", error_budget=0)) < 1 / 3

    with make_site(3, rate="20mbit") as site:
        run_on_hosts(on_rank, range(3), site)


@needs_namespaces
def test_on_a_slow_link_the_finding_suggests_a_lossy_policy():
    def on_rank(me):
        wrapped = DistributedDataParallel(Given(SHAPES))
        for step in range(13):
            wrapped.zero_grad()
            wrapped(gradients(me.rank, step, SHAPES)).backward()
        return wrapped.summary()

    with make_site(3, rate="20mbit") as site:
        summary = run_on_hosts(on_rank, range(3), site)[0]
    (suggestion,) = [each["suggestion"] for each in summary["findings"] if each["kind"] == "exposed-transfer"]
    assert suggestion["role"] == "reduction"
    assert 0.5 < suggestion["gain_us"] / sum(bucket["exposed_us"] for bucket in summary["buckets"]) < 1
    assert [host["ranks"] for host in summary["job"]["hosts"]] == [[0], [1], [2]]
