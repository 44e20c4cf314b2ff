"""Gradients that are infinite or NaN are traced, and then reported, skipped or raised."""

import contextlib
import gc
import json
import logging

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import bucketline
from ranks import CUSTOM_TOP_K, assert_same_on_all_ranks, cases_on_ranks, on_ranks
from reference import Tagger, net_loss, tagger_loss, wide_net


@contextlib.contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("bucketline").addHandler(handler)
    yield lines
    logging.getLogger("bucketline").removeHandler(handler)


def train(me, wrapped, layer, bad_steps, steps=5, loss=net_loss):
    """On rank 1, backward is NaN from the output of `layer` on."""

    def poison(_, __, output):
        if me.rank == 1 and step in bad_steps:
            output.register_hook(lambda gradient: gradient * float("nan"))

    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    with layer.register_forward_hook(poison):
        for step in range(steps):
            optimizer.zero_grad()
            loss(wrapped, me.rank, step).backward()
            optimizer.step()


def is_finite(wrapped):
    assert_same_on_all_ranks(wrapped.parameters())
    return all(weight.isfinite().all() for weight in wrapped.parameters())


@cases_on_ranks(3)
class TestActions:
    def test_raise_names_the_step_the_rank_and_the_first_parameter(me):
        reductions = [{"reduction": top_k} for top_k in ("top-k", CUSTOM_TOP_K)]
        for step in (0, 3):
            for options in [{}, {"gradient_as_bucket_view": True}, *reductions, None]:
                wrapped = bucketline.DistributedDataParallel(wide_net(), on_nonfinite="raise", **options or {})
                if options is None:
                    wrapped.register_comm_hook(None, allreduce_hook)
                with pytest.raises(RuntimeError, match=rf"^step {step}: on rank 1, .* that of 2\.(bias|weight)$"):
                    train(me, wrapped, wrapped.module[2], [step])
                assert is_finite(wrapped) and all(weight.grad is None for weight in wrapped.parameters())

    def test_a_sparse_gradient(me):
        wrapped = bucketline.DistributedDataParallel(Tagger(), on_nonfinite="raise")
        with pytest.raises(RuntimeError, match=r"step 2: on rank 1, .* table\.weight$"):
            train(me, wrapped, wrapped.module.table, [2], loss=tagger_loss)

    def test_skip_trains_as_if_the_step_had_not_been(me):
        def weights_after(numbers, bad_steps, reduction):
            torch.manual_seed(0)
            wrapped = bucketline.DistributedDataParallel(
                wide_net(), on_nonfinite="skip", reduction=reduction, bucket_cap_mb=1
            )
            loss = lambda model, rank, step: net_loss(model, rank, numbers[step])  # noqa: E731
            train(me, wrapped, wrapped.module[2], bad_steps, len(numbers), loss)
            return [*wrapped.parameters()]

        for reduction in ("mean", "median", "top-k", CUSTOM_TOP_K):
            skipped, plain = weights_after(range(5), [1, 2], reduction), weights_after([0, 3, 4], [], reduction)
            assert all(map(torch.equal, skipped, plain))

    def test_skip_covers_an_overflow_on_the_wire(me):
        model = nn.Linear(1, 1, bias=False)
        wrapped = bucketline.DistributedDataParallel(
            model, on_nonfinite="skip", reduction=bucketline.Policy("half", dtype="float16")
        )
        with logged() as lines:
            wrapped(torch.tensor([1e9])).backward()
        assert model.weight.grad is None and "the gradient of weight overflowed as it was reduced" in lines[0]

    def test_a_bad_action_is_refused_and_so_are_ranks_that_differ(me):
        with pytest.raises(ValueError, match="on_nonfinite must be 'report', 'skip' or 'raise', not 'ignore'"):
            bucketline.DistributedDataParallel(wide_net(), on_nonfinite="ignore")
        with pytest.raises(RuntimeError, match="on_nonfinite"):
            bucketline.DistributedDataParallel(wide_net(), on_nonfinite="skip" if me.rank else "raise")


@on_ranks(3)
def test_by_default_it_is_logged_and_published_without_a_flood(me, tmp_path):
    # `auto` may log lines of its own.
    wrapped = bucketline.DistributedDataParallel(wide_net(), bucketing="size-cap", record=tmp_path / "run.jsonl")
    with logged() as lines:
        train(me, wrapped, wrapped.module[2], [2], steps=15)
    assert len(lines) == 2 and lines[0].startswith("step 2: on rank 1,") and "10th such step in a row" in lines[1]
    assert [rank["overflowed"] for rank in wrapped.timings(15)[2]["ranks"]] == [False, True, False]
    wrapped.reducer.native.shut_down()
    if me.rank == 0:
        entries = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
        assert [entry["log"]["text"] for entry in entries if "log" in entry] == lines


@pytest.mark.parametrize("scaler_class", ["bucketline", "pytorch"])
@on_ranks(3)
def test_a_loss_scaler_is_left_to_handle_it(me, scaler_class):
    for action in ("raise", "report", "skip"):
        wrapped = bucketline.DistributedDataParallel(wide_net(), on_nonfinite=action)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
        scaler = (bucketline if scaler_class == "bucketline" else torch.amp).GradScaler("cpu", init_scale=8.0)
        if action == "raise":
            _imported = [[] for _ in range(20_000)]
            gc.freeze()
        with logged() as lines:
            for step in range(4):
                optimizer.zero_grad()
                factor = float("inf") if (me.rank, step) == (1, 1) else 1
                scaler.scale(net_loss(wrapped, me.rank, step) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        assert not lines and scaler.get_scale() == 4 and is_finite(wrapped)
