"""Recipes and custom reductions, against plain PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join

import bucketline
from bucketline import DistributedDataParallel, Policy
from known_gradients import ALL_IN_ONE, ONE_EACH, SHAPES, Given, gradients, of_all_ranks, reduce
from ranks import CUSTOM_TOP_K, TEST_GUESTS, on_ranks, seeded
from reference import Tagger, Twins, tagger_loss

# State must behave alike in a program and in a custom guest.
either_top_k = pytest.mark.parametrize("source", ["top-k", CUSTOM_TOP_K], ids=["program", "custom"])


class TopK:
    """Error feedback on every rank, over each parameter, or for the custom guest over each bucket."""

    def __init__(self, me, fraction):
        self.fraction = fraction
        self.residuals = [torch.zeros(me.size, math.prod(shape)) for shape in SHAPES]

    def step(self, stacked, plan):
        results = [None] * len(stacked)
        buckets = [[int(name.removeprefix("weights.")) for name in bucket.parameters] for bucket in plan.buckets]
        for group in [[at] for at in range(len(stacked))] if plan.reduction == "top-k" else buckets:
            offered = torch.cat([stacked[at].flatten(1) + self.residuals[at] for at in group], dim=1)
            largest = offered.abs().topk(math.ceil(self.fraction * offered.shape[1])).indices
            sent = torch.zeros_like(offered).scatter(1, largest, offered.gather(1, largest))
            sizes = [self.residuals[at].shape[1] for at in group]
            for at, kept, mean in zip(group, (offered - sent).split(sizes, 1), sent.mean(0).split(sizes), strict=True):
                self.residuals[at], results[at] = kept, mean.view(SHAPES[at])
        return results


@pytest.mark.parametrize("wire", ["bfloat16", "float16"])
@on_ranks()
def test_half_rounds_each_rank_and_then_the_mean(me, wire):
    wrapped, dtype = DistributedDataParallel(Given(), reduction=Policy("half", dtype=wire)), getattr(torch, wire)
    for step in range(3):
        expected = [(sum(part.to(dtype).float()) / me.size).to(dtype).float() for part in of_all_ranks(me, step)]
        torch.testing.assert_close(reduce(wrapped, gradients(me.rank, step)), expected, rtol=0, atol=0)
    assert {bucket.recipe["wire"] for bucket in wrapped.plan().buckets} == {wire}


@on_ranks(1, 3, 4)
def test_median_is_element_wise_across_chunks(me):
    shapes = [(300_000,), (5, 3)]
    wrapped = DistributedDataParallel(Given(shapes), bucketing=ALL_IN_ONE, reduction="median")
    for step in range(2):
        expected = [part.quantile(0.5, dim=0) for part in of_all_ranks(me, step, shapes)]
        torch.testing.assert_close(reduce(wrapped, gradients(me.rank, step, shapes)), expected)


@either_top_k
@pytest.mark.parametrize("as_view", [False, True])
@on_ranks()
def test_top_k_keeps_its_residual_through_new_layouts(me, source, as_view):
    top_k, reference = Policy(source, fraction=0.125), TopK(me, 0.125)
    wrapped = DistributedDataParallel(Given(), bucketing=ONE_EACH, reduction=top_k, gradient_as_bucket_view=as_view)
    for step in range(9):
        if step in (3, 6):
            wrapped.set_policy(bucketing=ALL_IN_ONE if step == 3 else ONE_EACH)
        results = reduce(wrapped, gradients(me.rank, step))
        assert len(wrapped.plan().buckets) == (1 if 3 <= step < 6 else 3)
        torch.testing.assert_close(results, reference.step(of_all_ranks(me, step), wrapped.plan()))


@either_top_k
@on_ranks()
def test_top_k_follows_the_loss_scale_and_forgets_overflowed_steps(me, source):
    model, private = Given(), nn.Parameter(torch.zeros(1))
    wrapped = DistributedDataParallel(model, bucketing=ONE_EACH, reduction=Policy(source, fraction=0.125))
    optimizer, reference = torch.optim.SGD([*model.parameters(), private], lr=0), TopK(me, 0.125)
    scaler, scales = bucketline.GradScaler("cpu", init_scale=64.0, growth_interval=2), set()
    for step in range(10):
        own, extra = gradients(me.rank, step), 1.0
        if (step, me.rank) == (3, 1):
            own[1][2] = math.inf
        elif (step, me.rank) == (6, 2):
            extra = math.inf
        optimizer.zero_grad()
        scales.add(scaler.get_scale())
        scaler.scale(wrapped(own) + extra * private.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        results = [weight.grad for weight in model.weights]
        if step == 3:
            assert not results[1].isfinite().all()
        elif step != 6:
            torch.testing.assert_close(results, reference.step(of_all_ranks(me, step), wrapped.plan()))
    assert len(scales) > 1


@either_top_k
@on_ranks()
def test_the_residual_of_a_rank_that_has_joined_comes_out_at_the_others_loss_scale(me, source):
    def train(scale):
        wrapped = DistributedDataParallel(Given(), reduction=Policy(source, fraction=0.25))
        optimizer, scaler = torch.optim.SGD(wrapped.parameters(), lr=1), bucketline.GradScaler("cpu", init_scale=scale)
        with Join([wrapped, scaler]):
            for step in range(5 if me.rank else 1):
                optimizer.zero_grad()
                scaler.scale(wrapped(gradients(me.rank, step))).backward()
                scaler.step(optimizer)
                scaler.update()
        return wrapped.state_dict()

    torch.testing.assert_close(train(1024.0), train(1.0))


@either_top_k
@on_ranks()
def test_one_models_overflow_leaves_another_models_residual_to_move_on(me, source):
    steady, spoilt = (DistributedDataParallel(Given(), reduction=Policy(source, fraction=0.125)) for _ in range(2))
    optimizers = [torch.optim.SGD(wrapped.parameters(), lr=0) for wrapped in (steady, spoilt)]
    scaler, reference = bucketline.GradScaler("cpu"), TopK(me, 0.125)
    for step in range(3):
        own = gradients(me.rank, step)
        for wrapped, optimizer, factor in zip((steady, spoilt), optimizers, (1, math.inf), strict=True):
            optimizer.zero_grad()
            scaler.scale(wrapped(own) * factor).backward()
            scaler.step(optimizer)
        scaler.update()
        expected = reference.step(of_all_ranks(me, step), steady.plan())
        torch.testing.assert_close([weight.grad for weight in steady.module.weights], expected)


@either_top_k
@pytest.mark.parametrize("other_scale", [None, 4.0])
@on_ranks()
def test_each_model_goes_by_the_scale_of_its_own_loss(me, source, other_scale):
    models = [DistributedDataParallel(Given(), reduction=Policy(source, fraction=0.125)) for _ in range(2)]
    optimizers = [torch.optim.SGD(wrapped.parameters(), lr=0) for wrapped in models]
    scalers = [bucketline.GradScaler("cpu"), bucketline.GradScaler("cpu", other_scale or 1, enabled=bool(other_scale))]
    references = [TopK(me, 0.125), TopK(me, 0.125)]
    for step in range(4):
        order = (0, 1) if step % 2 else (1, 0)
        losses = {at: scalers[at].scale([models[at](gradients(me.rank, step))])[0] for at in order}
        for at in order:
            optimizers[at].zero_grad()
            losses[at].backward()
            scalers[at].step(optimizers[at])
            scalers[at].update()
            expected = references[at].step(of_all_ranks(me, step), models[at].plan())
            torch.testing.assert_close([weight.grad for weight in models[at].module.weights], expected)
    assert [wrapped.timings(1)[0]["loss_scale"] for wrapped in models] == [65536, other_scale]


@on_ranks()
def test_the_scale_reaches_a_nested_backward_and_ends_with_one_that_raises(me):
    wrapped, scaler = DistributedDataParallel(Given()), bucketline.GradScaler("cpu")
    own, leaf = gradients(me.rank, 0), torch.ones((), requires_grad=True)
    with pytest.raises(ZeroDivisionError), leaf.register_hook(lambda _: 1 / 0):
        scaler.scale(leaf).backward()
    wrapped(own).backward()
    loss = scaler.scale(leaf)
    with leaf.register_hook(lambda _: torch.enable_grad()(lambda: wrapped(own).backward())()):
        loss.backward()
    assert [step["loss_scale"] for step in wrapped.timings(2)] == [None, 65536]


@either_top_k
@on_ranks()
def test_a_model_behind_cached_gradients_follows_the_scaler_that_unscales_it(me, source):
    wrapped = DistributedDataParallel(Given(), reduction=Policy(source, fraction=0.125))
    optimizer, scaler = torch.optim.SGD(wrapped.parameters(), lr=0), bucketline.GradScaler("cpu", growth_interval=1)
    # The first step cannot know its scale, so its residual is dropped.
    for step, reference in enumerate([TopK(me, 0.125)] + [TopK(me, 0.125)] * 3):
        optimizer.zero_grad()
        output = wrapped(gradients(me.rank, step))
        scaler.scale(cut := output.detach().requires_grad_()).backward()
        output.backward(cut.grad)
        scaler.step(optimizer)
        scaler.update()
        expected = reference.step(of_all_ranks(me, step), wrapped.plan())
        torch.testing.assert_close([weight.grad for weight in wrapped.module.weights], expected)


@on_ranks()
def test_a_sound_guest_that_overflows_stays(me):
    wrapped = DistributedDataParallel(Given([(2,)]), reduction=Policy(CUSTOM_TOP_K, fraction=1))
    (result,) = reduce(wrapped, [torch.tensor([3e38 if me.rank else 0, 1])])
    assert (result.tolist(), wrapped.plan().reduction) == ([math.inf, 1], "custom-top-k")


@pytest.mark.parametrize("is_scaled", [False, True])
@on_ranks()
def test_a_result_beyond_f16_is_a_fault_unless_a_scaler_will_skip_it(me, is_scaled):
    magnify = Policy(TEST_GUESTS / "rogue.wasm", behaviour="magnify", **{"in": "combine"})
    wrapped = DistributedDataParallel(Given([(1,)], torch.float16), reduction=magnify)
    bucketline.GradScaler("cpu", 2.0, enabled=is_scaled).scale(wrapped([torch.tensor([me.rank])])).backward()
    expected = (math.inf, "rogue") if is_scaled else (1, "mean")
    assert (wrapped.module.weights[0].grad.item(), wrapped.plan().reduction) == expected


@on_ranks()
def test_a_float64_gradient_beyond_float32_bypasses_the_guest(me):
    wrapped = DistributedDataParallel(Given([(2,)], torch.float64), reduction="median")
    (result,) = reduce(wrapped, [torch.tensor([2.0**130, me.rank**2], dtype=torch.float64)])
    assert result.tolist() == [2.0**130, 5 / 3]


@on_ranks()
def test_a_guest_cannot_hide_an_overflow(me):
    zero_out = Policy(TEST_GUESTS / "rogue.wasm", behaviour="zero-out", **{"in": "combine"})
    wrapped = DistributedDataParallel(Given(), bucketing=ONE_EACH, reduction=zero_out)
    for spoiler in (math.inf, math.nan):
        own = gradients(me.rank, 0)
        if me.rank == 2:
            own[0][4, 4] = spoiler
        spoilt, untouched, _ = reduce(wrapped, own)
        assert not spoilt[4, 4].isfinite() and not untouched.any()


@on_ranks()
def test_custom_reductions_take_every_float_type(me):
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        wrapped = DistributedDataParallel(Given(dtype=dtype), reduction="median")
        expected = [part.to(dtype).median(0).values for part in of_all_ranks(me, 0)]
        torch.testing.assert_close(reduce(wrapped, [part.to(dtype) for part in gradients(me.rank, 0)]), expected)


@on_ranks()
def test_a_sum_recipe_also_holds_for_sparse_and_newly_unfrozen_parameters(me):
    model = Tagger()
    model.head.bias.requires_grad_(False)
    twins = Twins(me, model, reduction=Policy(TEST_GUESTS / "recipe.wasm", total="sum"))

    def loss(model, rank, number):
        return tagger_loss(model, rank, number) * (1 if model is twins.wrapped else me.size)

    twins.train(loss, steps=2)
    for each in (model, twins.reference):
        each.head.bias.requires_grad_(True)
    twins.train(loss, steps=2)


@on_ranks()
def test_the_sparse_strategies_give_the_same_bits_for_tables_that_share_a_bucket(me):
    tables = nn.ModuleList(nn.Embedding(50, 3, sparse=True).bfloat16() for _ in range(4))
    tables.forward = lambda rows: sum(table(rows).float().sin().sum() for table in tables)
    wrapped = DistributedDataParallel(tables, bucketing=Policy("by-name", groups=[["*"]]))
    results, traffic = [], set()
    for strategy in ("all-gather", "by-owner", "dense"):
        wrapped.set_policy(reduction=Policy(TEST_GUESTS / "recipe.wasm", sparse=strategy))
        wrapped.zero_grad()
        wrapped(torch.randint(50, (20 * me.rank,), generator=seeded(me.rank))).backward()
        results.append([(table.weight.grad.indices(), table.weight.grad.values()) for table in tables])
        (bucket,) = wrapped.timings(1)[0]["ranks"][me.rank or 2]["buckets"]
        traffic.add(bucket["bytes_sent"])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert len(traffic) == 3, "the strategies were not all used"


@on_ranks()
def test_a_rank_that_has_joined_takes_no_part_in_a_median_over_the_active(me):
    wrapped = DistributedDataParallel(Given(), reduction="median")
    with wrapped.join(divide_by_initial_world_size=False):
        for step in range(1 if me.rank == 0 else 3):
            wrapped.zero_grad()
            wrapped(gradients(me.rank, step)).backward()
            expected = [part[min(step, 1) :].quantile(0.5, dim=0) for part in of_all_ranks(me, step)]
            torch.testing.assert_close([weight.grad for weight in wrapped.module.weights], expected)


@pytest.mark.parametrize("steps", [(1, 3, 2, 2), (0, 2, 0, 1)])
@on_ranks(4)
def test_ranks_that_have_joined_shrink_a_median_but_are_no_zeros_in_it(me, steps):
    wrapped = DistributedDataParallel(Given(), reduction="median")
    with wrapped.join():
        for step in range(steps[me.rank]):
            wrapped.zero_grad()
            wrapped(gradients(me.rank, step)).backward()
            active = [rank for rank in range(me.size) if step < steps[rank]]
            expected = [part[active].quantile(0.5, dim=0) * len(active) / me.size for part in of_all_ranks(me, step)]
            torch.testing.assert_close([weight.grad for weight in wrapped.module.weights], expected)


@either_top_k
@on_ranks()
def test_ranks_that_have_joined_are_zeros_to_top_k_and_deliver_their_residuals(me, source):
    wrapped, reference = DistributedDataParallel(Given(), reduction=Policy(source, fraction=0.5)), TopK(me, 0.5)
    with wrapped.join():
        for step in range(4 if me.rank else 1):
            wrapped.zero_grad()
            wrapped(gradients(me.rank, step)).backward()
            stacked = of_all_ranks(me, step)
            for part in stacked if step else ():
                part[0] = 0
            expected = reference.step(stacked, wrapped.plan())
            torch.testing.assert_close([weight.grad for weight in wrapped.module.weights], expected)
