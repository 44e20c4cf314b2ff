"""`ZeroRedundancyOptimizer` steps on ranks that have joined, which do not run the script's loop."""

import copy

import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.lr_scheduler import LambdaLR

import bucketline
from ranks import cases_on_ranks
from reference import Tagger, net_loss, small_net, tagger_loss


def halving(optimizer):
    return LambdaLR(optimizer, lambda step: 0.5**step)


def run_loop(model, optimizer, steps, backward, by_closure):
    """It changes the gradients, the learning rate and the weights."""
    scheduler = halving(optimizer)
    for step in range(steps):

        def closure(step=step):
            optimizer.zero_grad()
            backward(step)
            bucketline.clip_grad_norm_(model.parameters(), 0.05)

        if step:
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(0.9)
        optimizer.step(closure if by_closure else closure())
        scheduler.step()


def assert_trains_as_one_process(me, model, loss, counts, kind=torch.optim.SGD, lr=0.5, by_closure=False):
    reference, wrapped = copy.deepcopy(model), bucketline.DistributedDataParallel(model)
    sharded = ZeroRedundancyOptimizer(model.parameters(), kind, lr=copy.deepcopy(lr))
    with Join([wrapped, sharded]):
        run_loop(model, sharded, counts[me.rank], lambda step: loss(wrapped, me.rank, step).backward(), by_closure)

    def backward(step):
        for rank in (rank for rank in range(me.size) if step < counts[rank]):
            (loss(reference, rank, step) / me.size).backward()

    run_loop(reference, kind(reference.parameters(), lr=lr), max(counts), backward, by_closure)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    return sharded


class CountsItsShard(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + sum(parameter.numel() for parameter in group["params"])
        return super().step(closure)


def train_two_epochs(me, schedules_steps, **options):
    wrapped = bucketline.DistributedDataParallel(small_net(), **options)
    sharded = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.5)
    scheduler = halving(sharded)
    for _ in range(2):
        with Join([wrapped, sharded]):
            for step in range(1 + me.rank):
                sharded.zero_grad()
                net_loss(wrapped, me.rank, step).backward()
                sharded.step()
                if schedules_steps:
                    scheduler.step()
        scheduler.step()
    return len(wrapped.timings())


@cases_on_ranks(backend="gloo")
class TestShardedJoin:
    def test_the_loop_applies_to_the_shards_of_joined_ranks(me):
        assert_trains_as_one_process(me, small_net(), net_loss, [1, 4, 2])
        assert_trains_as_one_process(me, small_net(), net_loss, [3, 0, 1], by_closure=True)

    def test_a_join_that_is_entered_again(me):
        def train(makes_new_join):
            torch.manual_seed(0)
            wrapped = bucketline.DistributedDataParallel(small_net())
            sharded = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.5)
            join = Join([wrapped, sharded])
            for _ in range(2):
                with Join([wrapped, sharded]) if makes_new_join else join:
                    for step in range(1 + me.rank):
                        sharded.zero_grad()
                        net_loss(wrapped, me.rank, step).backward()
                        bucketline.clip_grad_norm_(wrapped.parameters(), 0.01)
                        sharded.step()
            return wrapped.state_dict()

        torch.testing.assert_close(train(False), train(True), rtol=0, atol=0)

    def test_sparse_gradients_and_a_rate_that_is_a_tensor(me):
        assert_trains_as_one_process(me, Tagger(), tagger_loss, [1, 1, 3], lr=torch.tensor(0.5))
        assert_trains_as_one_process(me, Tagger(), tagger_loss, [3, 1, 1])

    def test_what_the_optimizer_notes_about_its_shard_stays_there(me):
        sharded = assert_trains_as_one_process(me, small_net(), net_loss, [1, 4, 2], kind=CountsItsShard)
        (group,) = sharded.optim.param_groups
        assert group["seen"] == 4 * sum(parameter.numel() for parameter in group["params"])

    def test_schedules_that_have_parted_raise_unless_the_ranks_may_differ(me):
        assert train_two_epochs(me, schedules_steps=False) == 6
        assert train_two_epochs(me, schedules_steps=True, check_replicas=False) == 6
        with pytest.raises(RuntimeError, match=r"different learning rates: 0\.125 on rank 0 and 0\.0625 on rank 1"):
            train_two_epochs(me, schedules_steps=True)
