"""Bucketing policies, as the wrapper runs them."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from bucketline import DistributedDataParallel, Policy
from ranks import TEST_GUESTS, cases_on_ranks, on_ranks
from reference import Custom, Twins, net_loss, small_net

MIB = 2**20


def buckets_of(weights, is_sparse, **options):
    """The plan, by positions, for gradients that arrive in the order of `weights`."""

    def use(weight, sparse):
        return (functional.embedding(torch.tensor([0]), weight, sparse=True) if sparse else weight).sum()

    def forward(self):
        return sum(use(weight, sparse) for weight, sparse in zip(weights[::-1], is_sparse[::-1], strict=True))

    wrapped = DistributedDataParallel(Custom(forward, weights=nn.ParameterList(weights)), **options)
    wrapped().backward()
    return [[int(name.split(".")[1]) for name in bucket.parameters] for bucket in wrapped.plan().buckets]


@on_ranks(1)
def test_size_cap_agrees_with_pytorch(me):
    for seed in range(30):
        choose = random.Random(seed)
        types = choose.sample([torch.float32, torch.float64, torch.float16, torch.bfloat16], choose.randint(1, 3))
        lengths = [choose.choice([1, 256, choose.randint(1, 999)]) for _ in range(choose.randint(1, 25))]
        weights = [nn.Parameter(torch.zeros(length, 256, dtype=choose.choice(types))) for length in lengths]
        is_sparse = [choose.random() < 0.15 for _ in weights]
        caps = [choose.choice([0.25, 1, choose.uniform(0.01, 2)]) for _ in range(choose.randint(1, 4))]
        # The default, `auto`, starts with these buckets too.
        default = {"bucketing": "size-cap"} if seed % 2 else {}
        options, caps = [
            (default, [1, 25]),
            ({"bucket_cap_mb": caps[0]}, caps[:1]),
            ({"bucket_cap_mb_list": caps}, caps),
        ][seed % 3]
        expected, _ = dist._compute_bucket_assignment_by_size(weights, [int(cap * MIB) for cap in caps], is_sparse)
        assert sorted(buckets_of(weights, is_sparse, **options)) == sorted(expected), f"seed {seed}"


@cases_on_ranks()
class TestPolicies:
    def test_fine_grained_does_not_hold_a_rare_type_back(me):
        for name, expected in [("fine-grained", [[0], [1], [2]]), ("size-cap", [[1], [0, 2]])]:
            weights = [nn.Parameter(torch.zeros(64, dtype=dtype)) for dtype in (torch.half, torch.float, torch.half)]
            assert buckets_of(weights, [False] * 3, bucketing=Policy(name, cap_mb=256 / MIB)) == expected

    def test_only_rank_0_needs_a_users_component(me):
        path = TEST_GUESTS / "one-each.wasm" if me.rank == 0 else me.folder / "absent.wasm"
        plan = Twins(me, small_net(), bucketing=str(path)).train(net_loss).wrapped.plan()
        assert "one-each" in plan.bucketing
        assert [len(bucket.parameters) for bucket in plan.buckets] == [1, 1, 1, 1]

    def test_a_bad_policy_raises_on_every_rank(me):
        (text := me.folder / f"text-{me.rank}.wasm").write_text("no component")
        misfits = [Policy(TEST_GUESTS / "misfit.wasm", behaviour=kind) for kind in ("trap", "drop", "repeat")]
        for policy, words in [
            *((misfit, "misfit") for misfit in misfits),
            ("no-such-policy", "no-such-policy"),
            (me.folder / "absent.wasm", "absent"),
            (text, "text-0"),
            (Policy("size-cap", cap_gb=1), "cap_gb"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=words):
                DistributedDataParallel(small_net(), bucketing=policy)
        Twins(me, small_net()).train(net_loss, steps=2)

    def test_training_outlives_a_policy_that_fails_later(me):
        policy = Policy(TEST_GUESTS / "misfit.wasm", behaviour="trap", on_call=2)
        assert len(Twins(me, small_net(), bucketing=policy).train(net_loss).wrapped.plan().buckets) == 4

    def test_a_cap_cannot_go_with_another_policy(me):
        with pytest.raises(ValueError, match="bucket_cap_mb"):
            DistributedDataParallel(small_net(), bucket_cap_mb=1, bucketing="fine-grained")
        with pytest.raises(ValueError, match="number of MiB, not '5 MB'"):
            DistributedDataParallel(small_net(), bucket_cap_mb="5 MB")
