"""Policies that plan again while the job runs, of which `auto` is one. Its choices are tested in host/sandbox."""

import copy
import logging.handlers
import re

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from bucketline import DistributedDataParallel, Policy
from ranks import TEST_GUESTS, assert_same_on_all_ranks, cases_on_ranks
from reference import Branches, Custom, Twins, batch, net_loss, small_net, tagger_loss, wide_net

MISFIT = TEST_GUESTS / "misfit.wasm"
# A bucket for each parameter, then one for all, and so on.
RESTLESS = Policy(MISFIT, behaviour="alternate", again_after=2)
# Only turns a hang into a failure.
MOST_STEPS = 2000


def until_plan(wrapped, version):
    """Counts steps. How many a policy takes to answer depends on the machine."""
    for number in range(MOST_STEPS):
        if wrapped.plan().version >= version:
            return
        yield number
    raise AssertionError(f"plan {version} never came")


def assert_same_bits(me, model, loss, steps, bucketing, **options):
    pair = [
        DistributedDataParallel(copy.deepcopy(model), bucketing=each, **options) for each in (bucketing, "size-cap")
    ]
    for number in steps(pair[0]):
        for wrapped in pair:
            wrapped.zero_grad(set_to_none=number % 3 > 0)
            loss(wrapped, me.rank, number).backward()
        torch.testing.assert_close(*([each.grad for each in wrapped.parameters()] for wrapped in pair), rtol=0, atol=0)


@cases_on_ranks()
class TestReplanning:
    def test_no_plan_changes_a_bit(me):
        for options in [{}, {"gradient_as_bucket_view": True}, {"reduction": "half"}, {"reduction": "median"}]:
            assert_same_bits(me, wide_net(), net_loss, lambda wrapped: until_plan(wrapped, 5), RESTLESS, **options)

    def test_auto_changes_no_bit_of_many_tables(me):
        def forward(self, rows):
            return self.head(sum(table(rows) for table in self.tables))

        tables = nn.ModuleList(nn.Embedding(20, 6, sparse=True) for _ in range(20))
        assert_same_bits(me, Custom(forward, tables=tables, head=wide_net()), tagger_loss, lambda _: range(30), None)

    def test_the_others_go_on_replanning_after_rank_0_has_joined(me):
        wrapped = DistributedDataParallel(small_net(), bucketing=RESTLESS)
        reference = copy.deepcopy(wrapped.module)
        with wrapped.join():
            for number in until_plan(wrapped, 4) if me.rank > 0 else ():
                wrapped.zero_grad()
                reference.zero_grad()
                net_loss(wrapped, me.rank, number).backward()
                (sum(net_loss(reference, rank, number) for rank in (1, 2)) / 3).backward()
                torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (wrapped, reference)))
        assert wrapped.plan().version == 4

    def test_a_parameter_that_is_first_used_late_finds_its_place(me):
        def loss(model, rank, number):
            return model(batch(rank, number), range(1 + number // 3))

        Twins(me, Branches(*(nn.Linear(6, 2) for _ in range(5))), bucketing=RESTLESS).train(loss, steps=15)

    def test_a_hook_gets_the_buckets_that_the_policy_gives_without_timings(me):
        def note(sizes, bucket):
            sizes.append(len(bucket.parameters()))
            return default_hooks.allreduce_hook(None, bucket)

        twins, sizes = Twins(me, small_net(), bucketing=RESTLESS), []
        for _ in until_plan(twins.wrapped, 2):
            twins.train(net_loss, steps=1)
        assert len(twins.wrapped.plan().buckets) == 1
        twins.wrapped.register_comm_hook(sizes, note)
        assert twins.train(net_loss, steps=10).wrapped.plan().version == 3
        assert sizes == [1] * 40

    def test_under_the_default_a_hook_gets_the_buckets_of_size_cap(me):
        plans = []
        for bucketing in (None, "size-cap"):
            model = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 3))
            twins = Twins(me, model, bucketing=bucketing)
            twins.wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
            plans.append(twins.train(net_loss, steps=10).wrapped.plan())
        assert plans[0].buckets == plans[1].buckets and len(plans[0].buckets) == 2
        assert plans[0].version == 1

    def test_a_policy_is_told_how_often_the_ranks_used_each_parameter(me):
        logging.getLogger("bucketline").addHandler(logged := logging.handlers.BufferingHandler(1000))
        policy = Policy(MISFIT, behaviour="report-timings", on_call=3, again_after=4)
        wrapped = DistributedDataParallel(Branches(*(nn.Linear(6, 2, bias=False) for _ in range(3))), bucketing=policy)
        for number in until_plan(wrapped, 2):
            wrapped.zero_grad()
            chosen = [0, 1, 2] if number == 0 else [0, 1] if number % 2 and me.rank > 0 else [0]
            wrapped(batch(me.rank, number), chosen).backward()
        assert_same_on_all_ranks([wrapped.module.layers[0].weight.grad])
        (report,) = (line for record in logged.buffer if "usage=" in (line := record.getMessage()))
        assert re.findall(r"usage=Some\((.{3})\d*\) bucket=Some\((\d)\)", report) == [
            ("0.0", "0"),
            ("0.3", "1"),
            ("1.0", "2"),
        ]
        assert len(re.findall(r"\d+\+\d+ \[", report)) == 4
