"""Changing policies in a running job, by `set_policy` and over HTTP."""

import copy
import hashlib
import itertools
import logging.handlers
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from bucketline import DistributedDataParallel, Policy
from dashboard_client import Client, policy
from ranks import TEST_GUESTS, assert_same_on_all_ranks, on_ranks
from reference import Tagger, Twins, net_loss, small_net, tagger_loss

LOCAL = "127.0.0.1:0"
MISFIT, ONE_EACH, RECIPE, ROGUE = (TEST_GUESTS / f"{name}.wasm" for name in ("misfit", "one-each", "recipe", "rogue"))
CORE_MODULE = b"\0asm\1\0\0\0"


def rogue(behaviour, call="encode", **where):
    return {"behaviour": behaviour, "in": call, **where}


def captured_log():
    handler = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("bucketline").addHandler(handler)
    return lambda: "\n".join(record.getMessage() for record in handler.buffer)


def train_until(twins, loss, done):
    """Every step is checked. Rank 0's `done` counts."""
    while True:
        twins.train(loss, steps=1)
        verdict = torch.tensor(twins.me.rank == 0 and done())
        dist.broadcast(verdict, 0)
        if verdict:
            return


@on_ranks(1, 3)
def test_set_policy_takes_rank_0s_arguments_from_the_next_step(me):
    twins = Twins(me, small_net())
    for steps_before in (0, 2):
        twins.train(net_loss, steps=steps_before)
        twins.wrapped.set_policy(bucketing=ONE_EACH if me.rank == 0 else "/no/such/file.wasm")
        twins.train(net_loss, steps=1)
        plan, (step,) = twins.wrapped.plan(), twins.wrapped.timings(1)
        assert (plan.bucketing, len(plan.buckets), step["plan_version"]) == ("one-each", 4, plan.version)
        assert [len(each["buckets"]) for each in step["ranks"]] == [4 * (me.rank in (0, at)) for at in range(me.size)]
        twins.wrapped.set_policy(**({"bucketing": "size-cap"} if me.rank == 0 else {}))


@on_ranks()
def test_a_bad_policy_raises_on_every_rank_and_changes_nothing(me):
    twins = Twins(me, Tagger()).train(tagger_loss, steps=1)
    before = twins.wrapped.plan()
    for arguments, cause in [
        ({"bucketing": "size-cpa"}, "size-cap"),
        ({"bucketing": "mean"}, "mean.*reduction"),
        ({"bucketing": Policy("size-cap", cap_md=1)}, "cap_mb"),
        ({"bucketing": Policy(MISFIT, behaviour="drop")}, r"leaves out (table|head)\."),
        ({"bucketing": Policy(MISFIT, behaviour="repeat")}, r"repeats (table|head)\."),
        ({"bucketing": Policy(MISFIT, behaviour="one-bucket")}, r"mixes head\..* with table\.weight"),
        ({"reduction": Policy(RECIPE, predivide=0)}, "pre-divide"),
        ({"reduction": Policy(RECIPE, wire="int8")}, "int8"),
        ({"reduction": Policy(ROGUE, **rogue("trap"))}, "trial gradient"),
        ({"reduction": Policy(ROGUE, **rogue("nan", "combine"))}, "trial gradient.* NaN"),
        ({"reduction": "gone.wasm"}, "gone.wasm"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            twins.wrapped.set_policy(**arguments)
        with pytest.raises(RuntimeError, match=cause):
            DistributedDataParallel(Tagger(), **arguments)
    assert twins.train(tagger_loss, steps=1).wrapped.plan() == before


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks()
def test_a_guest_that_fails_on_one_rank_in_mid_step_is_taken_out_everywhere(me, as_view):
    log = captured_log()
    twins = Twins(me, small_net(), bucketing=ONE_EACH, gradient_as_bucket_view=as_view).train(net_loss, steps=1)
    faults = [rogue(behaviour, rank=1) for behaviour in ("trap", "loop", "eat-memory", "huge-result", "refuse")]
    faults += [rogue(behaviour, "combine") for behaviour in ("trap", "wrong-length", "nan", "infinity")]
    for fault in faults:
        step = twins.batches + 1
        twins.wrapped.set_policy(reduction=Policy(ROGUE, step=step, chunk_of="0.weight", **fault))
        assert twins.train(net_loss, steps=1, set_to_none=False).wrapped.plan().reduction == "rogue"
        assert twins.train(net_loss, steps=2, set_to_none=False).wrapped.plan().reduction == "mean", fault
        assert f"step {step}: the policy rogue failed on rank {fault.get('rank', 0)}" in log()
    assert "backtrace" in log() and "it turned finite gradients of 0.weight into NaN or infinity" in log()


@on_ranks()
def test_replicas_stay_equal_under_a_guest_that_tries_to_part_them(me):
    wrapped = DistributedDataParallel(small_net(), reduction=Policy(ROGUE, **rogue("diverge", "combine")))
    for number in range(3):
        wrapped.zero_grad()
        net_loss(wrapped, me.rank, number).backward()
        assert_same_on_all_ranks(parameter.grad for parameter in wrapped.parameters())


@on_ranks()
def test_a_bucketing_policy_that_fails_later_is_taken_out_and_can_be_restored(me):
    twins = Twins(me, small_net(), bucketing=Policy(MISFIT, behaviour="trap", on_call=2), dashboard=LOCAL)
    client = me.rank == 0 and Client(twins.wrapped.dashboard_url)
    events = client and client.events()
    assert twins.train(net_loss, steps=2).wrapped.plan().bucketing == "fallback"
    if client:
        fault = next(data for name, data in events if name == "fault")
        assert (fault["step"], fault["policy"]) == (0, "misfit") and "backtrace" in fault["error"]
        first, second = client.swaps()
        assert first["bucketing"]["sha256"] == hashlib.sha256(MISFIT.read_bytes()).hexdigest()
        assert (second["bucketing"], second["fault"]) == (None, fault)
        client.swap(swap=0)
    train_until(twins, net_loss, lambda: twins.wrapped.plan().bucketing == "misfit")


@on_ranks()
def test_a_swap_waits_for_the_end_of_an_accumulation(me):
    twins = Twins(me, small_net(), dashboard=LOCAL).train(net_loss, steps=1)
    client, before = me.rank == 0 and Client(twins.wrapped.dashboard_url), twins.wrapped.plan()
    twins.zero_grad()
    with twins.wrapped.no_sync():
        twins.backward(net_loss)
        if client:
            request = {"bucketing": policy("size-cap", cap_mb=0)}
            assert len(client.ok("POST", f"{client.model}/preview", request)["buckets"]) == 4
            assert client.swap(**request)["state"] == "pending"
        twins.backward(net_loss)
    assert twins.wrapped.plan() == before
    twins.backward(net_loss)
    twins.check()
    twins.train(net_loss, steps=1)
    assert [len(step["ranks"][me.rank]["buckets"]) for step in twins.wrapped.timings(2)] == [1, 4]
    if client:
        assert [(entry["state"], entry["step"]) for entry in client.swaps()] == [("applied", 0), ("applied", 2)]


@on_ranks()
def test_a_swap_reaches_ranks_that_have_joined(me):
    wrapped = DistributedDataParallel(small_net(), dashboard=LOCAL)
    if me.rank == 0:
        Client(wrapped.dashboard_url).swap(reduction=policy("median"))
    with wrapped.join():
        while me.rank != 0 and wrapped.plan().reduction != "median":
            net_loss(wrapped, me.rank, 0).backward()
    assert wrapped.plan().reduction == "median"


@on_ranks()
def test_what_a_guest_prints_on_any_rank_reaches_the_dashboard(me):
    twins = Twins(me, small_net(), reduction=Policy(ROGUE, **rogue("print", rank=2)), dashboard=LOCAL)
    twins.train(net_loss, steps=2)
    if me.rank == 0:
        client = Client(twins.wrapped.dashboard_url)
        assert {(line["policy"], line["rank"]) for line in client.get(f"{client.model}/log")} == {("rogue", 2)}


@on_ranks(1)
def test_the_logger_gets_a_guests_line_as_it_was_written(me):
    log, pattern = captured_log(), """it's "é" \\d"""
    DistributedDataParallel(small_net(), bucketing=Policy("by-name", groups=[[pattern]]))
    assert f"policy by-name on rank 0: no parameter falls in groups[0] ({pattern})" in log()


@on_ranks()
def test_a_comm_hook_and_swaps_exclude_each_other(me):
    wrapped = DistributedDataParallel(small_net(), dashboard=LOCAL)
    wrapped.register_comm_hook(None, allreduce_hook)
    with pytest.raises(RuntimeError, match="communication hook"):
        wrapped.set_policy(bucketing="fine-grained")
    if me.rank == 0:
        client = Client(wrapped.dashboard_url)
        assert client.call("PUT", f"{client.model}/policy", {"bucketing": policy("fine-grained")})[0] == 409

    wrapped = DistributedDataParallel(small_net())
    wrapped.set_policy(reduction="half")
    with pytest.raises(RuntimeError, match="reduction"):
        wrapped.register_comm_hook(None, allreduce_hook)


@on_ranks()
def test_a_guest_cannot_overflow_the_stack_of_a_small_training_thread(me):
    model = small_net()
    model.unused = nn.Parameter(torch.zeros(1))
    twins = Twins(me, model, reduction=Policy(ROGUE, **rogue("overflow-stack", rank=1)))
    threading.stack_size(256 << 10)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(twins.train, net_loss, steps=2).result().wrapped.plan().reduction == "mean"


@on_ranks()
def test_a_swap_replaces_a_guest_that_raises_in_every_step(me):
    raising = Policy(ROGUE, fallback="raise", **rogue("trap", rank=1))
    twins = Twins(me, small_net(), reduction=raising, dashboard=LOCAL)
    client = me.rank == 0 and Client(twins.wrapped.dashboard_url)
    for number in range(3):
        if client and number == 2:
            client.swap(reduction=policy("mean"))
        with pytest.raises(RuntimeError, match="rogue failed on rank 1"):
            net_loss(twins.wrapped, me.rank, number).backward()
    twins.train(net_loss, steps=1)
    if client:
        assert [entry["fault"] and entry["fault"]["step"] for entry in client.swaps()] == [None, 0, None]


@on_ranks()
def test_an_entry_without_a_policy_is_restored_as_it_was(me):
    twins = Twins(me, small_net(), reduction=Policy(ROGUE, **rogue("trap", rank=1)), dashboard=LOCAL)
    twins.train(net_loss, steps=1).wrapped.set_policy(reduction=Policy(RECIPE, total="sum"))
    if me.rank == 0:
        Client(twins.wrapped.dashboard_url).swap(swap=1)
    net_loss(twins.wrapped, me.rank, 0).backward()
    assert twins.train(net_loss, steps=1).wrapped.plan().reduction == "mean"


@on_ranks()
def test_set_policy_calls_off_older_swaps_and_is_refused_inside_join(me):
    twins = Twins(me, small_net(), dashboard=LOCAL)
    client = me.rank == 0 and Client(twins.wrapped.dashboard_url)
    if client:
        client.swap(reduction=policy("half"))
    twins.wrapped.set_policy(bucketing="fine-grained")
    assert twins.train(net_loss, steps=3).wrapped.plan().reduction == "mean"
    if client:
        assert [entry["state"] for entry in client.swaps()] == ["applied", "failed", "applied"]
    with twins.wrapped.join(), pytest.raises(RuntimeError, match="inside join"):
        twins.wrapped.set_policy(bucketing="size-cap")
    twins.wrapped.set_policy(bucketing="size-cap")


def swap_200_times(client):
    """Lossless policies, mixed with requests that are refused and guests that fail once they hold."""
    for path in (MISFIT, ONE_EACH, RECIPE, ROGUE):
        client.upload(path.stem, path)
    good = itertools.cycle(
        [
            *({"bucketing": policy("size-cap", cap_mb=cap)} for cap in (0, 0.0001, 0.0005, 25)),
            {"bucketing": policy("one-each", reverse=True), "reduction": policy("recipe", sparse="by-owner")},
            {"bucketing": policy("by-name", groups=[["*.bias"], ["*table*"]])},
            {"bucketing": policy("fine-grained", cap_mb=0.0004), "reduction": policy("recipe", sparse="dense")},
            {"swap": 0},
        ]
    )
    route = f"{client.model}/policy"
    planning_faults = ("trap", "loop", "eat-memory", "overflow-stack", "refuse", "drop", "repeat", "one-bucket")
    refused = [
        ("policies/bad", b"not wasm"),
        ("policies/bad", CORE_MODULE),
        (route, {"bucketing": policy("nothing")}),
        (route, {"bucketing": policy("size-cap", cap=1)}),
        (route, {"reduction": policy("size-cap")}),
        (route, {"swap": 10**6}),
        (route, {}),
        *((route, {"bucketing": policy("misfit", behaviour=behaviour)}) for behaviour in planning_faults),
    ]
    failing = [rogue(behaviour, rank=2) for behaviour in ("trap", "loop", "eat-memory", "huge-result", "refuse")]
    events, faults = client.events(), len(failing)

    def await_swap(holds):
        return next(data for name, data in events if name == "swap" and data["state"] != "pending" and holds(data))

    for number in range(200):
        accepted = client.swap(**next(good))
        assert await_swap(lambda entry, accepted=accepted: entry["id"] == accepted["id"])["state"] == "applied"
        if number % 10 == 0 and refused:
            status, answer = client.call("PUT", *refused.pop())
            assert 400 <= status < 500 and answer["error"], answer
        if number % 10 == 5 and failing:
            client.swap(reduction=policy("rogue", **failing.pop()))
            assert await_swap(lambda entry: entry["fault"])["fault"]["rank"] == 2
    assert not refused and not failing
    history = client.swaps()
    assert (len(history), sum(bool(entry["fault"]) for entry in history)) == (201 + 2 * faults, faults)


@on_ranks()
def test_200_swaps_and_every_kind_of_bad_policy_change_no_bit(me):
    model = nn.Sequential(Tagger(), nn.Tanh(), nn.Linear(40, 6), small_net())
    undisturbed = DistributedDataParallel(copy.deepcopy(model))
    wrapped = DistributedDataParallel(model, dashboard=LOCAL)
    optimizer = torch.optim.SGD([*wrapped.parameters(), *undisturbed.parameters()], lr=0.01)
    failures, layouts = [], set()

    def swap():
        try:
            swap_200_times(Client(wrapped.dashboard_url))
        except BaseException as failure:
            failures.append(failure)

    swapper = threading.Thread(target=swap, daemon=True)
    if me.rank == 0:
        swapper.start()
    for number in itertools.count():
        optimizer.zero_grad()
        plan = wrapped.plan()
        for each in (wrapped, undisturbed):
            tagger_loss(each, me.rank, number).backward()
        optimizer.step()
        if number > 0:
            (step,) = wrapped.timings(1)
            assert step["plan_version"] == plan.version
            timed = step["ranks"] if me.rank == 0 else [step["ranks"][me.rank]]
            assert {len(rank["buckets"]) for rank in timed} == {len(plan.buckets)}
            layouts.add(tuple(tuple(bucket.parameters) for bucket in plan.buckets))
        swapping = torch.tensor(swapper.is_alive())
        dist.broadcast(swapping, 0)
        if not swapping:
            break
    for failure in failures:
        raise failure
    assert wrapped.plan().version > 200 and len(layouts) >= 7, layouts
    torch.testing.assert_close(wrapped.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)
    assert_same_on_all_ranks(wrapped.parameters())
