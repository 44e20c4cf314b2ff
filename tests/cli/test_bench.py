"""`bucketline bench`: what it reports and what it refuses. No test looks at how long anything took."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bucketline._bench import all_reduce, reductions, steps
from bucketline._bench.advice import REDUCTIONS, advise
from bucketline._bench.catalogue import WORK, choose, usual_work
from bucketline._bench.models import MODELS, Model
from bucketline._bench.report import Table, summarise
from bucketline._bench.timing import Clock, Peer
from bucketline._cli.main import main
from bucketline._support.command import UserError
from hosts import make_site, run_on_hosts
from ranks import cases_on_ranks, free_port, seeded

CPU = torch.device("cpu")
QUICK = ["--rounds", "2", "--seconds", "0"]


def tiny_table(is_sparse):
    build = functools.partial(torch.nn.Embedding, 50, 4, sparse=is_sparse)
    return Model(build, lambda generator: torch.randint(50, (9,), generator=generator), is_sparse)


def test_alone_it_starts_its_ranks_and_prints_a_table():
    command = [sys.executable, "-m", "bucketline", "bench", "dense/4KiB", *QUICK]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr
    setup, _, head, ours, gloo, *_ = done.stdout.splitlines()
    assert "hosts: 1, ranks: 2" in setup
    assert (head.split()[:2], ours.split()[:2], gloo.split()[0]) == (
        ["work", "peer"],
        ["dense/4KiB", "bucketline"],
        "gloo",
    )


def test_as_ranks_on_two_hosts_it_prints_json_once():
    layout, work = [0, 0, 1], ["dense/64KiB", "sparse/1k-of-1M-skewed", "step/deep"]
    port = free_port()

    def rank(me, address):
        os.environ.update(RANK=str(me.rank), WORLD_SIZE="3", LOCAL_RANK=str(me.rank % 2))
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        MODELS["deep"], reductions._WIDTHS["cpu"] = tiny_table(is_sparse=False), 48
        path = me.folder / f"output-{me.rank}"
        with path.open("w") as output, contextlib.redirect_stdout(output):
            assert main(["bench", "reductions", *work, *QUICK, "--json"]) == 0
        return path.read_text()

    with make_site(2) as site:
        first, *others = run_on_hosts(functools.partial(rank, address=site.address(0)), layout, site, backend=None)
    assert others == ["", ""]
    report = json.loads(first)
    assert report.pop("advice")["reduction"] in REDUCTIONS
    losses = {result["peer"]: result["loss"] for result in report["results"] if result["work"] == "reductions"}
    assert [*losses] == [*REDUCTIONS, "stock DDP", "stock DDP, fp16 hook", "stock DDP, PowerSGD hook"]
    assert losses["mean"] == pytest.approx(losses["stock DDP"], rel=1e-5) != losses["top-k"]
    del report["results"][: len(losses)]
    assert list(report) == ["bucketline", "torch", "device", "hosts", "ranks", "threads_a_rank", "rounds", "results"]
    assert (report["hosts"], report["ranks"]) == (2, 3)
    assert [(result["work"], result["peer"]) for result in report["results"]] == [
        *((name, peer) for name in work[:2] for peer in ("bucketline", "gloo")),
        *((work[2], peer) for peer in ("bucketline", "stock DDP", "stock DDP, tuned", "no sync")),
    ]
    assert list(report["results"][-2]["options"]) == ["backend", "bucket_cap_mb", "gradient_as_bucket_view"]
    for result in report["results"]:
        assert list(result) == ["work", "peer", "options", "seconds", "ratio"]
        one, other = result["seconds"]["rounds"]
        assert result["seconds"]["median"] == statistics.median([one, other])


def test_ratios_are_taken_within_a_round(capsys):
    peers = [Peer("bucketline", print, bool), Peer("other", print, bool, options={"cap": 5})]
    Table({}, sys.stdout).add(summarise("work", peers, [[0.001, 0.002, 0.5], [0.004, 0.003, 1.25]]))
    *_, ours, other = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert (ours, other) == ("work bucketline 2.00 1.00 to 500", "other 4.00 3.00 to 1250 2.50 1.50 to 4.00 cap=5")


def measured(**changes):
    """Each peer has its seconds and its loss."""
    figures = {"mean": (1, 2), "half": (0.95, 2), "quantize": (0.93, 2), "top-k": (0.1, 2.1), "stock DDP": (1.2, 2)}
    figures.update(changes)
    peers, times = [Peer(name, print, bool) for name in figures], [[seconds] for seconds, _ in figures.values()]
    return [{**result, "loss": figures[result["peer"]][1]} for result in summarise("reductions", peers, times)]


@pytest.mark.parametrize(
    ("changes", "reduction", "words"),
    [
        ({}, "mean", "Keep the default, which is exact and 1.20 times as fast as stock DDP."),
        ({"quantize": (0.3, 2.01)}, "quantize", "quantize`. It is 4.00 times as fast as stock DDP, for +0.5% of loss"),
        ({"quantize": (0.3, 2.01), "half": (0.32, 2)}, "half", "--reduction half"),
        ({"quantize": (0.3, float("nan"))}, "mean", "Keep"),
        ({"a hook": (0.5, 2.01)}, "mean", "It is 0.50 times as fast as a hook, which costs +0.5%."),
    ],
)
def test_the_advice_is_the_safest_of_the_fast_reductions_that_keep_the_loss(changes, reduction, words, capsys):
    advice, table = advise(measured(**changes)), Table({}, sys.stdout)
    table.add_reductions(measured(**changes), advice)
    table.end()
    output = " ".join(capsys.readouterr().out.split())
    assert advice["reduction"] == reduction
    assert words in output
    assert "top-k 100 100 to 100 12.0 12.0 to 12.0 2.100 (+5.0%)" in output


def refused(peer, ranks):
    return pytest.raises(UserError, match=rf"{peer} gave a wrong result on ranks \[{ranks}\]")


@cases_on_ranks(3, backend="gloo")
class TestOnRanks:
    def test_peers_take_turns_and_each_round_starts_with_another(me):
        calls = []
        peers = [Peer(name, functools.partial(calls.append, name), lambda: True) for name in "abc"]
        times = Clock(CPU, 0).rounds(peers, 3)
        assert "".join(calls).endswith("abcbcacab")
        assert [len(rounds) for rounds in times] == [3, 3, 3]

    def test_an_all_reduce_with_one_wrong_value_on_one_rank_is_refused_by_all(me):
        def faulty(tensor, group):
            dist.all_reduce(tensor, group=group)
            (tensor._values() if tensor.is_sparse else tensor).view(-1)[-1] += me.rank == 2

        for make, name in [(all_reduce.dense_peers, "dense/4KiB"), (all_reduce.sparse_peers, "sparse/20k-of-1M")]:
            peers = make(WORK[name], {"gloo": None}, CPU)
            with mock.patch.object(all_reduce, "dist", mock.Mock(all_reduce=faulty)), refused("gloo", "2"):
                Clock(CPU, 0).rounds(peers, 1)

    def test_a_wrapper_that_reduces_nothing_is_refused(me):
        for is_sparse in (False, True):
            model, clock = tiny_table(is_sparse), Clock(CPU, 0)
            with mock.patch.multiple(steps, DistributedDataParallel=lambda module, process_group: module, _CAPS_MB=[1]):
                peers = steps.step_peers(model, {"bucketline": None, "gloo": None}, CPU, clock)
            with refused("bucketline", "0, 1, 2"):
                clock.rounds(peers, 1)

    def test_every_model_gives_every_parameter_a_gradient(me):
        for model in list(MODELS.values())[me.rank :: me.size]:
            module = model.build()
            module(model.batch(seeded(0))).sum().backward()
            assert any([parameter.grad.is_sparse for parameter in module.parameters()]) == model.is_sparse


def test_work_is_chosen_by_kind_or_by_name():
    assert (choose([]), usual_work(hosts=2), usual_work(hosts=1)) == ([], [*WORK], [*WORK][:-1])
    assert choose(["STEP/deep", "step"]) == ["step/deep", "step/wide", "step/convolutional", "step/recommender"]


@pytest.mark.parametrize(
    ("arguments", "environment", "gpus", "cause"),
    [
        ("spars", {}, 0, "no work 'spars' (did you mean 'sparse'?)"),
        ("dense/4KB", {}, 0, "did you mean 'dense/4KiB'?"),
        ("--ranks 2", {"RANK": "0", "WORLD_SIZE": "2"}, 0, "leave out --ranks"),
        ("--device cuda", {}, 0, "finds no GPU"),
        ("--device cuda --ranks 3", {}, 2, "a GPU for each of the 3 ranks on this host, which has 2"),
        ("--device cuda", {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, 2, "each of the 4 ranks"),
    ],
)
def test_what_cannot_run_gets_one_line(arguments, environment, gpus, cause, capsys):
    with mock.patch.dict(os.environ, environment), mock.patch("torch.cuda.device_count", return_value=gpus):
        assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
