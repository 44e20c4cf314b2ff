"""`MasterWeights` under `torch.distributed.checkpoint`, which names an optimizer's state after the parameters."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import bucketline
from ranks import cases_on_ranks, seeded

OPTIMIZERS = [optim.AdamW, optim.SGD, functools.partial(optim.SGD, momentum=0.9)]


class Mixed(nn.Module):
    """Has a tied, a frozen and an f32 parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.last = (nn.Linear(4, 4, dtype=torch.bfloat16) for _ in range(3))
        self.tied.weight = self.first.weight
        self.tied.bias.requires_grad_(False)
        self.last.float()

    def forward(self, inputs):
        return self.last(self.tied(self.first(inputs.bfloat16())).float()).square().mean()


class Job:
    def __init__(self, make, seed, rate):
        torch.manual_seed(seed)
        self.model = bucketline.DistributedDataParallel(Mixed())
        *others, last = self.model.parameters()
        self.optimizer = bucketline.MasterWeights(make([{"params": [last]}, {"params": others[::-1]}], lr=rate))

    def train(self, me, steps):
        for step in steps:
            self.model(torch.randn(2, 4, generator=seeded(me.rank, step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def values(self):
        return [*self.model.parameters(), *self.optimizer.state_dict()["master_weights"]["masters"]]


def assert_go_on_alike(me, *jobs):
    torch.testing.assert_close(*(job.train(me, range(3, 6)).values() for job in jobs), rtol=0, atol=0)


@cases_on_ranks()
class TestByName:
    def test_a_run_resumes_bit_for_bit(me):
        forms = [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}]
        for number, (make, form) in enumerate((make, form) for make in OPTIMIZERS for form in forms):
            options, folder = StateDictOptions(**form), me.folder / str(number)
            job, resumed = Job(make, 0, 0.01).train(me, range(3)), Job(make, 1, 0.5)
            weights, state = get_state_dict(job.model, job.optimizer, options=options)
            checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
            weights, state = get_state_dict(resumed.model, resumed.optimizer, options=options)
            checkpoint.load(both := {"model": weights, "optimizer": state}, checkpoint_id=folder)
            set_state_dict(
                resumed.model,
                resumed.optimizer,
                model_state_dict=both["model"],
                optim_state_dict=both["optimizer"],
                options=options,
            )
            assert_go_on_alike(me, job, resumed)

    def test_rank_0_alone_may_have_the_state_and_the_model_may_follow(me):
        job, resumed = Job(optim.AdamW, 0, 0.01).train(me, range(3)), Job(optim.AdamW, 1, 0.5)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = copy.deepcopy(get_optimizer_state_dict(job.model, job.optimizer, options=options))
        assert bool(state) == (me.rank == 0)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(resumed.model, resumed.optimizer, state, options=options)
        resumed.model.load_state_dict(job.model.state_dict())
        assert_go_on_alike(me, job, resumed)

    def test_asking_for_the_state_of_a_new_optimizer_moves_nothing(me):
        job = Job(optim.AdamW, 0, 0.5)
        before = copy.deepcopy(job.values())
        state = get_optimizer_state_dict(job.model, job.optimizer)["state"]
        assert state["first.bias"]["exp_avg"].dtype == torch.float32 and "exp_avg" not in state["tied.bias"]
        torch.testing.assert_close(job.values(), before, rtol=0, atol=0)
        assert job.optimizer.param_groups[0]["lr"] == 0.5 and all(each.grad is None for each in job.values())


@pytest.mark.parametrize(
    ("added", "start"),
    [({"bucketline_version": 1, "bucketline_master": torch.full((1, 1), 1 - 2.0**-10)}, 1 - 2.0**-10), ({}, 1)],
    ids=["version 1", "a plain optimizer's"],
)
def test_a_stored_state_loads(added, start):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    optimizer = bucketline.MasterWeights(optim.SGD(model.parameters(), momentum=0.5))
    group = {**optimizer.param_groups[0], "lr": 2.0**-10, "params": ["weight"]}
    state = {"state": {"weight": {"momentum_buffer": torch.ones(1, 1), **added}}, "param_groups": [group]}
    set_optimizer_state_dict(model, optimizer, state)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    assert optimizer.param_groups[0]["params"][0].item() == start - 1.5 * 2**-10
    state["state"]["weight"]["bucketline_version"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        set_optimizer_state_dict(model, optimizer, state)
