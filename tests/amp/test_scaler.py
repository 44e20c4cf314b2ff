"""The loss scaler: PyTorch's rule, with one verdict for all ranks."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import assert_same_on_all_ranks, on_ranks, run_ranks
from reference import Tagger, Twins, tagger_loss


def take_step(scaler, gradient, optimizer=torch.optim.SGD):
    """Steps a parameter of zeros whose scaled gradient is `gradient`, and returns it."""
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype))
    scaler.scale(torch.ones(()))
    parameter.grad = gradient
    scaler.step(optimizer([parameter], lr=1.0))
    scaler.update()
    return parameter.detach()


def is_taken(scaler, overflows):
    return bool(take_step(scaler, torch.tensor([math.inf if overflows else 1.0])).any())


def twice_in_row_1(value, dtype):
    return torch.sparse_coo_tensor([[1, 1]], torch.full((2,), value, dtype=dtype), (3,), check_invariants=True)


def test_the_rule_is_pytorchs():
    ours, theirs = (kind("cpu", 100.0, 3.0, 0.25, 2) for kind in (bucketline.GradScaler, torch.amp.GradScaler))
    for overflows in [0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0]:
        assert is_taken(ours, overflows) == is_taken(theirs, overflows) != overflows
        assert ours.state_dict() == theirs.state_dict()


def test_a_static_scale_stays_and_still_skips():
    scaler = bucketline.GradScaler("cpu", 8.0, growth_interval=1, dynamic=False)
    assert [(is_taken(scaler, overflows), scaler.get_scale()) for overflows in (0, 1)] == [(True, 8), (False, 8)]
    scaler.update(4.0)
    assert scaler.get_scale() == 4


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**-126, True), (2.0**127, False)])
def test_the_scale_never_becomes_zero_or_infinite(scale, overflows):
    scaler = bucketline.GradScaler("cpu", scale, growth_interval=1)
    is_taken(scaler, overflows)
    assert scaler.get_scale() == scale


def test_a_shortened_interval_ends():
    scaler = bucketline.GradScaler("cpu", 8.0)
    for interval in (9, 9, 9, 2):
        scaler.set_growth_interval(interval)
        is_taken(scaler, False)
    assert scaler.get_scale() == 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_every_type_is_unscaled_and_checked(dtype):
    scaler, largest = bucketline.GradScaler("cpu", 4.0, dynamic=False), torch.finfo(dtype).max
    assert take_step(scaler, torch.tensor([8, 2], dtype=dtype).conj()).tolist() == [-2, -0.5]
    assert take_step(scaler, twice_in_row_1(6, dtype)).tolist() == [0, -3, 0]
    assert not take_step(scaler, torch.tensor([8, math.nan], dtype=dtype)).any()
    assert not take_step(scaler, twice_in_row_1(largest, dtype)).any()
    assert not take_step(bucketline.GradScaler("cpu", 0.5), torch.tensor([largest], dtype=dtype)).any()


def test_f16_gradients_need_masters_or_a_fused_optimizer():
    gradient = torch.tensor([8.0], dtype=torch.float16)
    with pytest.raises(ValueError, match="MasterWeights"):
        take_step(bucketline.GradScaler("cpu"), gradient)
    stepped = take_step(
        bucketline.GradScaler("cpu", 4.0), gradient, lambda *a, **k: torch.optim.SGD(*a, fused=True, **k)
    )
    assert stepped == -2


def test_misuse_raises():
    for bad in ({"init_scale": 0.0}, {"init_scale": math.inf}, {"backoff_factor": -1.0}, {"growth_interval": 0}):
        with pytest.raises(ValueError, match="must be positive"):
            bucketline.GradScaler("cpu", **bad)
    scaler, parameter = bucketline.GradScaler("cpu"), nn.Parameter(torch.zeros(1))
    optimizer, parameter.grad = torch.optim.SGD([parameter]), torch.tensor([math.inf])
    with pytest.raises(AssertionError, match=r"scaler\.scale"):
        scaler.step(optimizer)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)


def test_a_disabled_scaler_only_steps():
    scaler = bucketline.GradScaler("cpu", enabled=False)
    assert take_step(scaler, torch.tensor([2.0])) == -2
    assert pickle.loads(pickle.dumps(scaler)).state_dict() == {}


def test_the_state_is_interchangeable_and_has_a_version():
    ours, theirs, file = bucketline.GradScaler("cpu", 32.0), torch.amp.GradScaler("cpu"), io.BytesIO()
    is_taken(ours, False)
    torch.save(ours.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert saved._metadata == {"": {"version": 1}}
    theirs.load_state_dict(saved)
    again = bucketline.GradScaler("cpu")
    again.load_state_dict(theirs.state_dict())
    assert again.state_dict() == theirs.state_dict() == ours.state_dict()
    saved._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        again.load_state_dict(saved)


@pytest.mark.parametrize("backend", ["bucketline", "gloo"])
def test_training_equals_one_process_that_skips_the_same_steps(backend):
    def train(me):
        twins, scaler = Twins(me, Tagger()), bucketline.GradScaler("cpu", 1024.0)
        own = nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([*twins.model.parameters(), own], 0.5)
        plain = torch.optim.SGD(twins.reference.parameters(), 0.5)
        for step in range(4):
            optimizer.zero_grad()
            spoiled = own * (math.inf if (step, me.rank) == (1, 2) else 1)
            scaler.scale(tagger_loss(twins.wrapped, me.rank, step) + spoiled).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                bucketline.clip_grad_norm_(twins.model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                plain.zero_grad()
                (sum(tagger_loss(twins.reference, rank, step) for rank in range(me.size)) / me.size).backward()
                bucketline.clip_grad_norm_(twins.reference.parameters(), 0.01 if step % 2 else math.inf)
                plain.step()
        torch.testing.assert_close(twins.model.state_dict(), twins.reference.state_dict())
        assert_same_on_all_ranks(twins.model.parameters())
        assert (own.item(), scaler.get_scale()) == (-1.5, 512)

    run_ranks(train, backend=backend)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(3)
def test_each_optimizer_has_one_verdict_also_on_a_rank_without_gradients(me, fused):
    scaler, parameters = bucketline.GradScaler("cpu", 64.0), [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizers = [torch.optim.SGD([each], 1.0, momentum=0.5, fused=fused) for each in parameters]
    for factor in (math.inf if me.rank == 1 else 1, 1):
        if me.rank != 0:
            scaler.scale(parameters[0] * factor + parameters[1]).backward()
        if me.rank == 2:
            scaler.unscale_(optimizers[0])
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    assert [each.item() for each in parameters] == ([0, 0] if me.rank == 0 else [-1, -2.5])
    assert scaler.get_scale() == 32


@on_ranks(3)
def test_a_compiled_step_has_one_verdict(me):
    scaler, parameter = bucketline.GradScaler("cpu", 64.0), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([parameter], 1.0)

    @torch.compile(backend="eager")
    def step(factor):
        optimizer.zero_grad()
        scaler.scale(parameter * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for factor in (1.0, math.inf if me.rank == 1 else 1.0, 2.0):
        step(torch.tensor(factor))
    assert (parameter.item(), scaler.get_scale()) == (-3, 32)


@on_ranks(3)
def test_any_number_of_ranks_may_overflow(me):
    scaler = bucketline.GradScaler("cpu")
    assert [is_taken(scaler, me.rank < count) for count in range(4)] == [True, False, False, False]
    alone = bucketline.GradScaler("cpu", all_reduce_overflow=False)
    assert is_taken(alone, me.rank == 1) == (me.rank != 1)


@pytest.mark.parametrize("backend", ["bucketline", "gloo"])
def test_a_subgroup_has_its_own_verdict_and_copies_keep_it(backend):
    def check(me):
        pair, single = dist.new_group([0, 2]), dist.new_group([1])
        own, other = (single, pair) if me.rank == 1 else (pair, single)
        scaler = bucketline.GradScaler("cpu", 64.0, process_group=own)
        for clone in (lambda same: same, copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))):
            scaler = clone(scaler)
            assert is_taken(scaler, me.rank == 2) == (me.rank == 1)
        assert scaler.get_scale() == (64 if me.rank == 1 else 8)
        with pytest.raises(RuntimeError, match="not in the GradScaler's process_group"):
            is_taken(bucketline.GradScaler("cpu", process_group=other), False)
        return pickle.dumps(scaler)

    orphan = pickle.loads(run_ranks(check, backend=backend)[0])
    assert orphan.get_scale() == 8
    with pytest.raises(RuntimeError, match=r"ranks \[0, 2\]"):
        is_taken(orphan, False)
