"""What the compressing policies put on a network, and how `adaptive` follows it."""

import torch

from bucketline import DistributedDataParallel, Policy
from hosts import make_site, needs_namespaces, run_on_hosts
from known_gradients import Given, gradients, reduce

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
