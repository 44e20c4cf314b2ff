"""Master weights equal an f32 optimizer that is given the same gradients."""

import contextlib
import copy
import functools
import io
import itertools
import math
import pickle

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import bucketline
from ranks import TEST_GUESTS, assert_same_on_all_ranks, on_ranks, seeded
from reference import Custom, Tagger, tagger_loss

HALF = torch.float16
SUM = bucketline.Policy(TEST_GUESTS / "recipe.wasm", total="sum")


def parameter(dtype=HALF, seed=0):
    return nn.Parameter(torch.randn(8, 3, generator=seeded(seed)).to(dtype))


def gradient(step, sparse=False, dtype=HALF):
    values = torch.randn(8, 3, generator=seeded(step, 1)).to(dtype)
    touched = [[step % 8, 5, 5]]
    return torch.sparse_coo_tensor(touched, values[:3], (8, 3), check_invariants=True) if sparse else values


def masters(optimizer):
    return optimizer.state_dict()["master_weights"]["masters"]


def run(optimizer, weight, steps, sparse=False):
    for step in steps:
        optimizer.zero_grad()
        weight.grad = gradient(step, sparse, weight.dtype)
        optimizer.step()


class Shrinking(optim.SGD):
    """Changes rows that have no gradient."""

    @torch.no_grad()
    def step(self):
        self.param_groups[0]["params"][0].mul_(0.9)
        super().step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (optim.AdamW, False),
        (functools.partial(optim.Adam, fused=True), False),
        (optim.Adagrad, False),
        (optim.Adagrad, True),
        (optim.SparseAdam, True),
        (optim.SGD, True),
        (functools.partial(optim.SGD, momentum=0.9), True),
        (Shrinking, True),
    ],
)
def test_steps_equal_those_in_f32(make, sparse, dtype):
    weight = parameter(dtype)
    wide = nn.Parameter(weight.detach().float())
    ours, theirs = bucketline.MasterWeights(make([weight], lr=0.1)), make([wide], lr=0.1)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
    for step in range(5):
        weight.grad = gradient(step, sparse, dtype)
        wide.grad = weight.grad.float().coalesce() if sparse else weight.grad.float()
        for each in (ours, theirs, *schedulers):
            each.step()
        assert torch.equal(weight, wide.to(dtype))
        assert weight.grad.dtype == dtype
    assert torch.equal(masters(ours)[0], wide)


@on_ranks(1, backend=None)
def test_a_compiled_step_keeps_updates_too_small_for_the_model(me):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = bucketline.MasterWeights(optim.SGD([weight], 2.0**-10))
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(8):
        weight.grad = torch.ones_like(weight)
        step()
    assert weight.tolist() == [1 - 2.0**-7] * 2


def test_a_sparse_step_visits_only_the_touched_rows():
    weight = parameter()
    optimizer = bucketline.MasterWeights(optim.SparseAdam([weight]))
    master, before = optimizer.param_groups[0]["params"][0], weight[7].clone()
    master.data[7] = 99
    optimizer.step(lambda: setattr(weight, "grad", gradient(0, sparse=True)))
    assert torch.equal(weight[7], before) and master[7, 0] == 99


@pytest.mark.parametrize("sparse", [False, True])
def test_stale_masters_do_not_undo_a_write_to_the_model(sparse):
    weight, loaded = parameter(), parameter(seed=1)
    ours, theirs = (bucketline.MasterWeights(optim.SGD([each], 0.1)) for each in (weight, loaded))
    run(ours, weight, range(2), sparse)
    weight.data.copy_(loaded)
    run(ours, weight, range(3), sparse)
    run(theirs, loaded, range(3), sparse)
    assert torch.equal(weight, loaded) and torch.equal(masters(ours)[0], masters(theirs)[0])


@pytest.mark.parametrize("way", ["model first", "optimizer first", "pickle", "deepcopy"])
def test_resuming_is_exact(way):
    weight, file = parameter(), io.BytesIO()
    optimizer = bucketline.MasterWeights(optim.Adam([weight]))
    run(optimizer, weight, range(3))
    if way == "pickle":
        resumed, again = pickle.loads(pickle.dumps((weight, optimizer)))
    elif way == "deepcopy":
        resumed, again = copy.deepcopy((weight, optimizer))
    else:
        torch.save(optimizer.state_dict(), file)
        resumed = parameter(seed=1)
        again = bucketline.MasterWeights(optim.Adam([resumed], lr=5))
        loads = [
            lambda: resumed.data.copy_(weight),
            lambda: again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)),
        ]
        for load in loads if way == "model first" else reversed(loads):
            load()
    run(optimizer, weight, range(3, 6))
    run(again, resumed, range(3, 6))
    assert torch.equal(masters(again)[0], masters(optimizer)[0]) and torch.equal(resumed, weight)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, bucketline.clip_grad_norm_])
@pytest.mark.parametrize("again", [lambda both: both, copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_masters_that_were_listed_before_backward_can_be_clipped(clip, again):
    weight = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    weight, optimizer = again((weight, bucketline.MasterWeights(optim.SGD([weight], 1.0))))
    listed = [*optimizer.param_groups[0]["params"]]
    weight.grad = torch.full_like(weight, 100)
    assert clip(listed, 1.0) == 200
    optimizer.step()
    assert weight.tolist() == [-0.5] * 4


def test_saving_while_other_weights_are_swapped_in_leaves_the_masters_alone():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = bucketline.MasterWeights(optim.SGD([weight], 2**-10))
    for _ in range(8):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        kept, weight.data = weight.data, torch.zeros_like(weight)
        assert masters(optimizer) == [0]
        weight.data = kept
    assert weight.item() == 1 - 2**-7


def test_a_state_must_fit():
    optimizer = bucketline.MasterWeights(optim.SGD([parameter()]))
    for version, saved, error in [(2, [], "version 2"), (1, [], "0 masters"), (1, [torch.ones(3)], r"shape \[3\]")]:
        with pytest.raises(ValueError, match=error):
            optimizer.load_state_dict({"master_weights": {"version": version, "masters": saved}})
    optimizer.load_state_dict(optim.SGD([parameter()], lr=7).state_dict())
    assert optimizer.param_groups[0]["lr"] == 7


def test_groups_can_be_added_and_other_types_pass_through():
    first, second, third = parameter(), parameter(torch.float64), parameter(torch.bfloat16)
    optimizer = bucketline.MasterWeights(optim.SGD([first, second], 0.1))
    optimizer.add_param_group({"params": third, "lr": 1.0})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": [first]})
    assert optimizer.param_groups[0]["params"][1] is second and len(masters(optimizer)) == 2
    for each in (first, second, third):
        each.grad = each.detach().clone()
    held = third.grad
    optimizer.step()
    assert not third.any() and torch.allclose(second, 0.9 * parameter(torch.float64))
    optimizer.zero_grad(set_to_none=False)
    assert third.grad is held and not held.any() and not second.grad.any()


def test_misuse_raises():
    layer = nn.Linear(2, 2)
    inner = optim.SGD(layer.parameters())
    optimizer = bucketline.MasterWeights(inner)
    with pytest.raises(RuntimeError, match="would not reach the model"):
        inner.step()
    with pytest.raises(ValueError, match="already"):
        bucketline.MasterWeights(inner)
    with pytest.raises(TypeError, match="Linear"):
        bucketline.MasterWeights(layer)
    outer = optim.SGD(layer.parameters())
    outer.shard = optim.Adam([layer.bias])
    with pytest.raises(ValueError, match="groups of its own"):
        bucketline.MasterWeights(outer)
    layer.half()
    with pytest.raises(RuntimeError, match="convert the model first"):
        optimizer.step()


@pytest.mark.parametrize("make", [optim.LBFGS, functools.partial(optim.SGD, lr=0.5)])
@on_ranks(1, backend=None)
def test_a_closure_sees_the_latest_weights(me, make):
    weight = nn.Parameter(torch.zeros(4, dtype=HALF))
    optimizer = bucketline.MasterWeights(make([weight]))

    def closure():
        optimizer.zero_grad()
        loss = (weight.float() - 3).square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 36
    assert weight.tolist() == [3] * 4


@on_ranks(1, backend=None)
def test_looking_at_the_groups_does_not_disturb_accumulation(me):
    weight = nn.Parameter(torch.zeros((), dtype=HALF))
    optimizer = bucketline.MasterWeights(optim.SGD([weight], 1.0))
    for count in (1, 2):
        weight.backward()
        assert weight.grad.dtype == HALF
        assert [each.grad for each in optimizer.param_groups[0]["params"]] == [count]
    for each in optimizer.param_groups[0]["params"]:
        each.grad = None
    weight.backward()
    for each in optimizer.param_groups[0]["params"]:
        each.grad = each.grad * 5
    optimizer.step()
    assert weight == -5


@pytest.mark.parametrize("kind", [bucketline.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize("clip", [None, nn.utils.clip_grad_norm_, bucketline.clip_grad_norm_])
@pytest.mark.parametrize("through", ["model", "groups"])
def test_unscaling_and_clipping_happen_in_f32(kind, clip, through):
    weight = nn.Parameter(torch.zeros(1, dtype=HALF))
    optimizer, scaler = bucketline.MasterWeights(optim.SGD([weight], 2.0**30)), kind("cpu", 2.0**31)
    for scaled in (math.inf, 1.0):
        scaler.scale(torch.ones(()))
        weight.grad = torch.tensor([scaled], dtype=HALF)
        if clip:
            scaler.unscale_(optimizer)
            norm = clip([weight] if through == "model" else optimizer.param_groups[0]["params"], 0.5e-6)
            assert norm == scaled * 2.0**-30
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == pytest.approx(-0.5 if clip else -1, rel=2e-3)


@pytest.mark.parametrize("kind", [bucketline.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize(("dtype", "expected"), [(HALF, -2), (torch.bfloat16, 0)])
def test_duplicate_rows_overflow_only_if_their_sum_does_in_f32(kind, dtype, expected):
    weight, largest = nn.Parameter(torch.zeros(1, dtype=dtype)), torch.finfo(dtype).max
    optimizer, scaler = bucketline.MasterWeights(optim.SGD([weight], 1.0)), kind("cpu", largest)
    scaler.scale(torch.ones(()))
    values = torch.full((2,), largest, dtype=dtype)
    weight.grad = torch.sparse_coo_tensor([[0, 0]], values, (1,), check_invariants=True)
    scaler.step(optimizer)
    assert weight == expected


@pytest.mark.parametrize(("set_to_none", "views"), [(True, False), (False, False), (False, True)])
@on_ranks(3)
def test_a_half_model_trains_like_one_in_f32(me, set_to_none, views):
    torch.manual_seed(me.rank)
    model = Tagger().half()
    optimizer = bucketline.MasterWeights(optim.SGD(model.parameters(), 0.5))
    wrapped = bucketline.DistributedDataParallel(model, gradient_as_bucket_view=views)
    reference, scaler = copy.deepcopy(model).float(), bucketline.GradScaler("cpu", 1024.0)
    plain = optim.SGD(reference.parameters(), 0.5)
    for step in range(5):
        model.zero_grad(set_to_none)
        scaler.scale(tagger_loss(wrapped, me.rank, step) * (1e9 if (step, me.rank) == (2, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        bucketline.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        assert {each.grad.dtype for each in model.parameters()} == {HALF}
        if step != 2:
            plain.zero_grad()
            (sum(tagger_loss(reference, rank, step) for rank in range(me.size)) / me.size).backward()
            assert bucketline.clip_grad_norm_(reference.parameters(), 0.05) > 0.05
            plain.step()
    assert scaler.get_scale() == 512
    torch.testing.assert_close(masters(optimizer), list(reference.parameters()), rtol=0, atol=5e-5)
    assert_same_on_all_ranks([*model.parameters(), *masters(optimizer)])


@on_ranks(3)
def test_a_look_at_the_gradients_between_two_reductions_changes_nothing(me):
    def loss(model, ids, uses_head=False):
        total = model.bias.square().sum() + (model.head.square().sum() if uses_head else 0)
        return total + (model.table(ids).square().sum() if len(ids) else 0)

    def trained(looks, sparse, absence, way):
        torch.manual_seed(0)
        table, head = nn.Embedding(8, 3, sparse=sparse, dtype=torch.bfloat16), parameter(torch.bfloat16)
        model = Custom(loss, table=table, head=head, bias=parameter(torch.bfloat16))
        reduction = SUM if way == "sum" else None
        wrapped = bucketline.DistributedDataParallel(model, gradient_as_bucket_view=way == "views", reduction=reduction)
        if way == "hook":
            wrapped.register_comm_hook(None, allreduce_hook)
        optimizer = bucketline.MasterWeights(optim.Adagrad([table.weight, head]))
        for step in range(3):
            model.zero_grad()
            wrapped(torch.tensor([me.rank, step]), True).backward()
            if looks:
                assert {each.grad.dtype for each in optimizer.param_groups[0]["params"]} == {torch.float32}
            if me.rank == 1 and absence == "skips":
                wrapped.skip_batch()
            else:
                wrapped(torch.tensor([] if me.rank == 1 and absence == "unused" else [me.rank, 5])).backward()
            for each in (table.weight, head):
                each.grad.mul_(0.3)
            optimizer.step()
        return masters(optimizer)

    for case in itertools.product((True, False), ("skips", "unused", None), ("plain", "views", "sum", "hook")):
        assert_same_on_all_ranks(result := trained(True, *case))
        torch.testing.assert_close(result, trained(False, *case), rtol=0, atol=0, msg=str(case))


@on_ranks(3)
def test_a_backward_that_passes_f16_gradients_by_narrows_them_only_if_nothing_is_lost(me):
    model = Custom(lambda self, name: getattr(self, name).sum(), first=parameter(), second=parameter())
    wrapped, optimizer = bucketline.DistributedDataParallel(model), bucketline.MasterWeights(optim.SGD([model.first]))
    wrapped("first").backward()
    (master,) = optimizer.param_groups[0]["params"]
    wrapped("second").backward()
    assert model.first.grad.dtype == HALF
    master.grad.mul_(2.0**-30)
    with pytest.raises(RuntimeError, match="the gradient of first is float32"):
        wrapped("second").backward()


@on_ranks(3)
def test_gradients_can_be_cleared_through_the_masters(me):
    def trained(through_masters, way):
        model = Custom(lambda self, factor: (self.weight * factor).square().sum(), weight=parameter(torch.bfloat16))
        wrapped = bucketline.DistributedDataParallel(model, reduction=SUM if way == "sum" else None)
        optimizer = bucketline.MasterWeights(optim.SGD(model.parameters(), 0.1))
        for _ in range(4):
            for each in optimizer.param_groups[0]["params"] if through_masters else model.parameters():
                each.grad = None
            with wrapped.no_sync() if way != "plain" else contextlib.nullcontext():
                wrapped(0.5).backward()
            wrapped(me.rank + 1).backward()
            optimizer.step()
        return masters(optimizer)

    for way in ("plain", "no_sync", "sum"):
        torch.testing.assert_close(trained(True, way), trained(False, way), rtol=0, atol=0)
