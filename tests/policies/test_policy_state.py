"""A reduction policy's state: saving it, undoing it, and what becomes of it at a swap."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import bucketline
from bucketline import Policy
from bucketline._trainers import checkpoints
from known_gradients import program
from ranks import TEST_GUESTS, assert_same_on_all_ranks, cases_on_ranks, seeded

WITH_STATE = [
    Policy("top-k", fraction=0.1),
    Policy("low-rank", rank=2),
    Policy("quantize", bits=2),
    Policy(TEST_GUESTS / "custom-top-k.wasm", fraction=0.1),
]
STORED = Path(__file__).parents[1] / "fixtures" / "policy-state-version-1.pt"
FIRST = torch.tensor([4.0, 3.0, 2.0, 1.0])


class Job:
    def __init__(self, me, policy):
        self.me = me
        layers = nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 2)
        self.wrapped = bucketline.DistributedDataParallel(nn.Sequential(*layers), reduction=policy)
        self.optimizer = torch.optim.SGD(self.wrapped.parameters(), 0.05)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.wrapped(torch.randn(4, 8, generator=seeded(self.me.rank, step))).square().mean().backward()
            self.optimizer.step()
        return [each.detach().clone() for each in self.wrapped.parameters()]


class Dot(nn.Module):
    """Its gradient is its input. Under `top-k` at a quarter, one value travels in a step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return (self.weight * x).sum()


def dot(policy="top-k"):
    wrapped = bucketline.DistributedDataParallel(Dot(), reduction=Policy(policy, fraction=0.25))
    return wrapped, torch.optim.SGD(wrapped.parameters(), 1.0)


def step(wrapped, optimizer, *batches, scaler=None):
    """Returns all that has been applied so far."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer.zero_grad()
    for batch in batches:
        scaler.scale(wrapped(batch)).backward()
    scaler.step(optimizer)
    scaler.update()
    return (-wrapped.module.weight).tolist()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@cases_on_ranks(3)
class TestPolicyState:
    def test_a_run_resumes_bit_for_bit_and_only_with_its_state(me):
        for policy in WITH_STATE:
            first, resumed, without = Job(me, policy), Job(me, policy), Job(me, policy)
            first.train(range(4))
            for job in (resumed, without):
                job.wrapped.load_state_dict(first.wrapped.state_dict())
            resumed.wrapped.load_policy_state_dict(through_a_file(first.wrapped.policy_state_dict()))
            weights = first.train(range(4, 8))
            torch.testing.assert_close(resumed.train(range(4, 8)), weights, rtol=0, atol=0)
            assert not all(map(torch.equal, without.train(range(4, 8)), weights))
            assert_same_on_all_ranks(weights)

    def test_a_distributed_checkpoint_keeps_each_ranks_own(me):
        first, resumed = Job(me, WITH_STATE[1]), Job(me, WITH_STATE[1])
        first.train(range(3))
        dcp.save({"policy": first.wrapped.policy_state_dict()}, checkpoint_id=me.folder / "checkpoint")
        dcp.load(state := {"policy": resumed.wrapped.policy_state_dict()}, checkpoint_id=me.folder / "checkpoint")
        resumed.wrapped.load_policy_state_dict(state["policy"])
        resumed.wrapped.load_state_dict(first.wrapped.state_dict())
        torch.testing.assert_close(resumed.train(range(3, 6)), first.train(range(3, 6)), rtol=0, atol=0)

    def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(me):
        job = Job(me, Policy("low-rank", rank=2))
        job.train(range(2))
        own, key = job.wrapped.policy_state_dict(), f"rank {me.rank}"
        dist.all_gather_object(others := [None] * me.size, own)
        renamed = copy.deepcopy(own)
        renamed[key]["states"]["9.weight"] = {}
        for state, words in [
            ({**own, "version": 2}, "format version 2"),
            ({**own, "ranks": 4}, "from a job of 4 ranks, and this one has 3"),
            (Job(me, "top-k").wrapped.policy_state_dict(), "that of 'top-k', and this model has 'low-rank'"),
            (Job(me, Policy("low-rank", rank=3)).wrapped.policy_state_dict(), "for 2.weight .* the config that it had"),
            (others[me.rank - 1], f"no part for rank {me.rank}"),
            (renamed, "9.weight, which is not a parameter"),
            (job.wrapped.state_dict(), "not from policy_state_dict"),
        ]:
            with pytest.raises(ValueError, match=words):
                job.wrapped.load_policy_state_dict(state)
        torch.testing.assert_close(job.wrapped.policy_state_dict()[key]["states"], own[key]["states"], rtol=0, atol=0)

    def test_a_swap_delivers_the_residual(me):
        for following, after_a_step in [(Policy("top-k", fraction=0.5), [4, 3, 2, 0]), ("mean", [4, 3, 2, 1])]:
            wrapped, optimizer = dot()
            assert step(wrapped, optimizer, FIRST * me.rank) == [4, 0, 0, 0]
            wrapped.set_policy(reduction=following)
            # A checkpoint between the swap and the next step has it too.
            wrapped.load_policy_state_dict(through_a_file(wrapped.policy_state_dict()))
            scaler = bucketline.GradScaler("cpu")
            assert step(wrapped, optimizer, FIRST * torch.inf, scaler=scaler) == [4, 0, 0, 0]
            assert step(wrapped, optimizer, FIRST * 0, scaler=scaler) == after_a_step
            assert [step(wrapped, optimizer, FIRST * 0) for _ in range(2)] == [[4, 3, 2, 1]] * 2

    def test_a_policy_that_fails_loses_its_own_residual_but_not_one_that_it_was_handed(me):
        def failing(factor, sent):
            wanted = [("gradient", [], [1]), ("residual", [], [1], "kept"), ("add", [0, 1]), ("constant", [], [factor])]
            stored = [("multiply", [2, 3]), ("store", [1, 4])]
            return program(*wanted, *stored, sent, ("all-mean", [6]), ("result", [7]))

        wrapped, optimizer = dot()
        wrapped.set_policy(reduction=failing(1e30, ("multiply", [2, 2])))
        assert [step(wrapped, optimizer, torch.ones(4)) for _ in range(3)] == [[total] * 4 for total in (1, 2, 3)]
        assert wrapped.plan().reduction == "mean"

        wrapped, optimizer = dot()
        assert step(wrapped, optimizer, FIRST) == [4, 0, 0, 0]
        wrapped.set_policy(reduction=failing(0, ("divide", [2, 3])))
        assert [step(wrapped, optimizer, FIRST * 0) for _ in range(2)] == [[4, 0, 0, 0], [4, 3, 2, 1]]

    def test_another_config_starts_with_fresh_states(me):
        count = [("state", [], [1, 1], "count"), ("constant", [], [1]), ("add", [0, 1]), ("store", [0, 2])]
        times_count = [*count, ("gradient", [], [1]), ("multiply", [4, 2]), ("all-mean", [5]), ("result", [6])]
        wrapped, optimizer = dot()
        totals = []
        for fallback in ("mean", "mean", "raise"):
            wrapped.set_policy(reduction=program(*times_count, fallback=fallback))
            totals.append(step(wrapped, optimizer, torch.ones(4))[0])
        assert totals == [1, 1 + 2, 1 + 2 + 1]

    def test_a_skipped_step_undoes_all_of_its_backward_passes(me):
        for policy in ("top-k", TEST_GUESTS / "custom-top-k.wasm"):
            for scaler in (bucketline.GradScaler("cpu"), torch.amp.GradScaler("cpu")):
                wrapped, optimizer = dot(policy)
                overflow = FIRST * (torch.inf if me.rank == 1 else 1)
                assert step(wrapped, optimizer, FIRST, scaler=scaler) == [4, 0, 0, 0]
                assert step(wrapped, optimizer, FIRST * 8, FIRST * 8, overflow, scaler=scaler) == [4, 0, 0, 0]
                assert [step(wrapped, optimizer, FIRST * 0, scaler=scaler) for _ in range(4)][2:] == [[4, 3, 2, 1]] * 2
            del scaler

    def test_a_pass_that_served_only_another_model_is_undone(me):
        (wrapped, optimizer), source = dot(), nn.Parameter(FIRST * 100)
        assert step(wrapped, optimizer, FIRST) == [4, 0, 0, 0]
        for _ in range(3):
            wrapped(source).backward()
            torch.optim.SGD([source], 0).step()
            applied = step(wrapped, optimizer, FIRST * 0)
        assert applied == [4, 3, 2, 1]

    def test_an_optimizer_with_copies_of_the_weights_keeps_the_residual(me):
        (wrapped, _), master = dot(), nn.Parameter(torch.zeros(4))
        for factor in (1, 0, 0, 0):
            wrapped(FIRST * factor).backward()
            master.grad, wrapped.module.weight.grad = wrapped.module.weight.grad, None
            torch.optim.SGD([master], 1).step()
        assert master.tolist() == [-4, -3, -2, -1]

    def test_a_trainer_loads_a_residual_that_the_policy_has_no_place_for_yet(me):
        (first, optimizer), resumed = dot(), bucketline.DistributedDataParallel(Dot(), reduction="adaptive")
        step(first, optimizer, FIRST)
        # As `adaptive` saves it while it compresses.
        state = {**first.policy_state_dict(), "policy": "adaptive"}
        checkpoints.save_files([resumed], me.folder)
        (file,) = me.folder.glob(f"policy_state_*_{me.rank}.pt")
        torch.save(state, file)
        checkpoints.load_files([resumed], me.folder)
        assert step(resumed, torch.optim.SGD(resumed.parameters(), 1.0), FIRST * 0) == [0, 3, 2, 1]

        with pytest.warns(UserWarning, match="saved but not loaded"):
            resumed.load_policy_state_dict({**state, f"rank {me.rank}": {**state[f"rank {me.rank}"], "states": {}}})
        resumed.set_policy(reduction="mean")
        with pytest.warns(UserWarning, match="that of 'adaptive', and this model has 'mean'"):
            checkpoints.load_files([resumed], me.folder)
        checkpoints.save_files([resumed], me.folder)
        assert not file.exists()

    def test_several_of_pytorchs_scalers_are_refused(me):
        (wrapped, optimizer), scalers = dot(), [torch.amp.GradScaler("cpu", init_scale=2.0**n) for n in (3, 4)]
        scalers[1].scale(FIRST)
        with pytest.raises(RuntimeError, match=r"use bucketline\.GradScaler"):
            step(wrapped, optimizer, FIRST, scaler=scalers[0])
        scalers.clear()

    def test_a_rank_that_skips_its_batch_keeps_its_residual_for_later(me):
        wrapped, optimizer = dot()
        assert step(wrapped, optimizer, FIRST * 3 * (me.rank == 2)) == [4, 0, 0, 0]
        optimizer.zero_grad()
        wrapped.skip_batch() if me.rank == 2 else wrapped(FIRST * 0).backward()
        assert not wrapped.module.weight.grad.any()
        assert [step(wrapped, optimizer, FIRST * 0) for _ in range(3)][-1] == [4, 3, 2, 1]

    def test_a_stored_state_resumes(me):
        """It was saved on three ranks after one step with the gradient `FIRST` times the rank. Never make it anew."""
        wrapped, optimizer = dot()
        wrapped.load_policy_state_dict(torch.load(STORED, weights_only=True))
        assert [step(wrapped, optimizer, FIRST * 0) for _ in range(3)] == [[0, 3, 0, 0], [0, 3, 2, 0], [0, 3, 2, 1]]
