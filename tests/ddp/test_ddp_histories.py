"""Random histories of a trainer's calls, bit for bit against one process that plays every rank.

The models are large enough for their gradients to lie in their buckets, so each step depends on what earlier ones left.
"""

import contextlib
import copy
import functools
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel, Policy
from ranks import TEST_GUESTS, on_ranks, seeded
from reference import ONE_EACH, Custom

TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
SHAPES = [[130, 130], [130, 130], [20, 9, 10, 11], [40_000], [7, 3], [], [0, 2]]
BUCKETINGS = ["auto", *(Policy("size-cap", cap_mb=cap) for cap in (1000, 1000, 0.15, ONE_EACH))]
REDUCTIONS = {"mean": "mean", "half": "half", "sum": Policy(TEST_GUESTS / "recipe.wasm", total="sum")}


class Planned(Exception):
    pass


def fail(_):
    raise Planned


def forward(self, keys, fails):
    """Uses some of the weights, a few of them repeatedly and in backward passes of their own, and some sparsely."""
    choose, generator = random.Random(hash(keys)), seeded(*keys)

    def add(total, weight, slope):
        return total + (weight * slope).sum().real

    total = torch.zeros((), dtype=torch.float64, requires_grad=True) * 1
    uses = choose.choices(self.weights, k=choose.randint(0, 2 * len(self.weights)))
    totals = [total]
    for weight in uses:
        slope = torch.randn(weight.shape, dtype=weight.dtype, generator=generator)
        if weight is self.weights[0] and choose.random() < 0.9:
            rows = torch.randperm(len(weight), generator=generator)[:9]
            total = add(total, nn.functional.embedding(rows, weight, sparse=True), slope[:9])
        elif choose.random() < 0.2:
            total = checkpoint(functools.partial(add, weight=weight, slope=slope), total, use_reentrant=True)
        else:
            total = add(total, weight, slope)
        totals.append(total)
    if fails:
        choose.choice(totals).register_hook(fail)
    return total * 1


def random_model(choose):
    """Its first weight is a table whose gradient is sometimes dense, which causes tails and new plans."""
    types, weights = choose.sample(TYPES, choose.choice([1, 1, 2])), [torch.zeros(130, 130)]
    for shape in choose.choices(SHAPES, k=choose.randint(2, 7)):
        order = choose.sample(range(len(shape)), len(shape))
        weights.append(torch.zeros(shape, dtype=choose.choice(types)).permute(order))
    return Custom(forward, weights=nn.ParameterList(weights))


def halve_in_place(weight):
    weight.grad.mul_(0.5)


def halve_by_replacing(weight):
    weight.grad = weight.grad * 0.5


def combined(gradients, reduction, size):
    """The one formula. A rank without a gradient is left out."""
    dtype, dense = gradients[0].dtype, [each.to_dense() for each in gradients]
    wire = dtype
    if reduction == "half" and dtype in (torch.float32, torch.float64):
        wire, dense = torch.bfloat16, [each.float() for each in dense]
    total = sum(each.to(wire).to(torch.promote_types(wire, torch.float32)) for each in dense)
    if reduction != "sum":
        (torch.view_as_real(total) if total.is_complex() else total).div_(size)
    return total.to(wire).to(dtype)


@dataclass
class History:
    me: object
    choose: random.Random
    wrapped: DistributedDataParallel
    players: list
    """An unwrapped model for each rank."""
    reduction: str = "mean"

    def __post_init__(self):
        self.models = [self.wrapped.module, *self.players]
        self.kept, self.touched, self.has_results = [], set(), False
        for player in self.players:
            for index, weight in enumerate(player.weights):
                weight.register_post_accumulate_grad_hook(lambda _, index=index: self.touched.add(index))

    def clear(self, may_leave=True):
        weights = range(len(self.wrapped.module.weights))
        ways = self.choose.choice(
            [["none"], ["none"], ["zero"], ["none", "none", "zero", "leave" if may_leave else "zero"]]
        )
        for index, way in zip(weights, self.choose.choices(ways, k=len(weights)), strict=True):
            for weight in (model.weights[index] for model in self.models):
                if way == "none":
                    weight.grad = None
                elif way == "zero" and weight.grad is not None:
                    weight.grad.zero_()

    def clear_before_a_sum(self):
        """A sum keeps earlier results apart, which rounds otherwise. `test_sum_accumulation.py` covers that."""
        if self.reduction == "sum" and self.has_results:
            self.clear(may_leave=False)
            self.has_results = False

    def keep(self):
        for index in self.choose.sample(range(1, len(self.wrapped.module.weights)), 2):
            if (gradient := self.wrapped.module.weights[index].grad) is not None:
                self.kept.append((gradient, gradient.clone()))
            for model in self.models:
                model.weights[index].grad = None

    def swap(self):
        self.reduction = self.choose.choice(list(REDUCTIONS))
        self.wrapped.set_policy(bucketing=self.choose.choice(BUCKETINGS), reduction=REDUCTIONS[self.reduction])

    def hook(self):
        index = self.choose.randrange(1, len(self.wrapped.module.weights))
        hook = self.choose.choice([halve_in_place, halve_by_replacing])
        for model in self.models:
            model.weights[index].register_post_accumulate_grad_hook(hook)

    def losses(self, failing=None):
        self.clear_before_a_sum()
        number, rank = self.choose.getrandbits(32), self.me.rank
        theirs = [player((number, at), at == failing) for at, player in enumerate(self.players)]
        return self.wrapped((number, rank), rank == failing), theirs

    def accumulate(self):
        with self.wrapped.no_sync():
            ours, theirs = self.losses()
            for loss in (ours, *theirs):
                loss.backward()
        self.check()

    def step(self):
        ours, theirs = self.losses()
        for _ in range(self.choose.choice([1, 1, 1, 2])):
            self.clear_before_a_sum()
            for loss in (ours, *theirs):
                loss.backward(retain_graph=True)
            self.reduce()
            self.check()

    def fail(self):
        failing = self.choose.randrange(self.me.size)
        ours, theirs = self.losses(failing)
        with pytest.raises(Planned if failing == self.me.rank else dist.DistBackendError):
            ours.backward()
        for loss in theirs:
            with contextlib.suppress(Planned):
                loss.backward()
        self.check()

    def reduce(self):
        for index in self.touched:
            weights = [player.weights[index] for player in self.players]
            if gradients := [weight.grad for weight in weights if weight.grad is not None]:
                result = combined(gradients, self.reduction, self.me.size)
                result = self.checked_table(result, gradients) if index == 0 else result
                for weight in weights:
                    weight.grad = result.clone() if result.is_sparse else torch.empty_like(weight).copy_(result)
        self.touched.clear()
        self.has_results = True

    def checked_table(self, expected, gradients):
        """Not bit for bit: repeated rows may be summed in another order, and `half` leaves some tables lossless."""
        ours, tolerance = self.wrapped.module.weights[0].grad, 0.02 if self.reduction == "half" else 1e-5
        assert ours.is_sparse == all(each.is_sparse for each in gradients)
        torch.testing.assert_close(ours.to_dense(), expected, rtol=0, atol=tolerance * expected.abs().max().item())
        return ours

    def check(self):
        for ours, theirs in zip(self.wrapped.module.weights, self.players[self.me.rank].weights, strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)
        assert all(torch.equal(kept, before) for kept, before in self.kept)


def play(me, seed, moves):
    choose = random.Random(seed)
    model = random_model(choose)
    players = [copy.deepcopy(model) for _ in range(me.size)]
    history = History(me, choose, DistributedDataParallel(model, bucketing=choose.choice(BUCKETINGS)), players)
    for _ in range(moves):
        if choose.random() < 0.8:
            history.clear()
        kinds = [history.step, history.accumulate, history.fail, history.keep, history.swap, history.hook]
        choose.choices(kinds, weights=[10, 2, 2, 2, 1, 0.5])[0]()


@on_ranks()
def test_gradients_are_those_of_one_process(me):
    for seed in range(12):
        play(me, seed, moves=30)
