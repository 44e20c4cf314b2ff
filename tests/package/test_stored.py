"""What users stored with earlier releases still opens. Never make these anew. test_view.py opens the run record."""

from pathlib import Path

import torch

import bucketline
from bucketline import Policy
from ranks import on_ranks
from reference import Twins, net_loss, small_net

FIXTURES = Path(__file__).parents[1] / "fixtures"


@on_ranks()
def test_a_component_of_each_world_runs(me):
    def stored(world, **config):
        return Policy(FIXTURES / f"{world}-1.0.0.wasm", **config)

    twins = Twins(
        me, small_net(), bucketing=stored("bucketing", reverse=True), reduction=stored("reduction", predivide=4)
    )
    buckets = twins.train(net_loss).wrapped.plan().buckets
    assert [len(bucket.parameters) for bucket in buckets] == [1] * 4 and buckets[0].parameters[0].startswith("0.")
    assert buckets[0].recipe["predivide"] == 4
    twins.wrapped.set_policy(reduction=stored("custom-reduction", fraction=1))
    assert twins.train(net_loss).wrapped.plan().buckets[0].recipe["custom"] == "mean"


@on_ranks()
def test_a_component_with_programs_runs(me):
    """It is `top-k`, which loses nothing at this fraction."""
    twins = Twins(me, small_net(), reduction=Policy(FIXTURES / "reduction-1.1.0.wasm", fraction=1))
    assert twins.train(net_loss).wrapped.plan().reduction == "reduction-1.1.0"
    twins.wrapped.set_policy(reduction=Policy(FIXTURES / "reduction-1.1.0.wasm", fraction=1e-9))
    twins.wrapped.zero_grad()
    net_loss(twins.wrapped, me.rank, 0).backward()
    assert all(1 <= weight.grad.count_nonzero() <= me.size for weight in twins.wrapped.parameters())


def test_a_scalers_state_loads():
    scaler = bucketline.GradScaler("cpu")
    scaler.load_state_dict(torch.load(FIXTURES / "scaler-version-1.pt", weights_only=True))
    expected = {
        "scale": 512.0,
        "growth_factor": 4.0,
        "backoff_factor": 0.25,
        "growth_interval": 9,
        "_growth_tracker": 3,
    }
    assert scaler.state_dict() == expected


def test_a_state_with_master_weights_resumes():
    """It was saved after one step from 1, with a gradient of 1, a rate of 2^-10 and a momentum of 0.5."""
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = bucketline.MasterWeights(torch.optim.SGD([weight]))
    optimizer.load_state_dict(torch.load(FIXTURES / "master-weights-version-1.pt", weights_only=True))
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert optimizer.param_groups[0]["params"][0].tolist() == [1 - 2.5 * 2**-10] * 2
