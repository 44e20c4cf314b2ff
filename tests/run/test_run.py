"""`bucketline run`, on scripts that know nothing of bucketline, and the variables that stand for its options."""

import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import bucketline
from bucketline._support import models
from bucketline._support.environment import parse_policy
from dashboard_client import Client
from launched import needs
from ranks import on_ranks

RUN = [sys.executable, "-m", "bucketline", "run"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True)


@needs("lightning", "accelerate", "transformers")
def test_unchanged_scripts_have_stocks_losses_and_a_live_page():
    script, log = Path(__file__).with_name("scripts") / "all_scripts.py", Path("log")
    # Its own options may stand before and among torchrun's, and those after the script are the script's.
    options = ["--address", "127.0.0.1:0", *ON_LOOPBACK, "--nproc-per-node", "3", "--bucketing", "size-cap:cap_mb=2"]
    command = [*RUN, *options, "--record=run.jsonl", script, "--record", "its own"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as job:
        try:
            while not Path("results.json").exists():
                assert job.poll() is None, log.read_text()
                time.sleep(0.1)
            client = Client(re.search(r"bucketline dashboard: (\S+)", log.read_text())[1])
            shown = client.get("models")
            plans = [client.get(f"models/{model['number']}/plan")["bucketing"] for model in shown]
            assert b"<script" in client.opener.open(client.address).read()
        finally:
            Path("seen").touch()
    assert job.returncode == 0, log.read_text()

    results = json.loads(Path("results.json").read_text())
    for name, count in [("plain", 12), ("with_lightning", 3), ("with_trainer", 3)]:
        stock, ours = results[name]
        assert len(ours) == count and ours == pytest.approx(stock, rel=1e-5)
    assert results["modules"] == [["torch.nn.parallel.distributed"] * 3, ["bucketline._ddp.wrapper"] * 3]
    assert (results["strategy"], results["arguments"]) == ("bucketline.lightning", ["--record", "its own"])
    # That base is what puts a policy's state into checkpoints.
    assert results["bases"] == ["bucketline.lightning", "lightning.pytorch.strategies.ddp"]
    assert [(model["last_step"], model["ended"]) for model in shown] == [(2, False)] * 6
    assert plans == ["size-cap"] * 3 + ["fsdp-groups"] + ["size-cap"] * 2
    assert len([*Path().glob("run*.jsonl")]) == 6
    assert "does not support device_mesh" in log.read_text() and "the script has ended" not in log.read_text()


def test_a_script_that_wraps_nothing_is_told_of_and_keeps_its_own_sitecustomize():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("GREETING = 'hello'")
    Path("train.py").write_text("import sitecustomize, sys; print(sitecustomize.GREETING, 'torch' in sys.modules)")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    done = run("--dashboard", *ON_LOOPBACK, "train.py")
    assert (done.returncode, done.stdout) == (0, "hello False\n"), done.stderr
    assert "no model has been wrapped" in done.stderr and "Nothing serves the dashboard" in done.stderr


@on_ranks(backend="gloo")
def test_rank_0_says_once_that_training_has_begun_without_the_dashboard(me):
    os.environ["BUCKETLINE_DASHBOARD"], sys.stderr = "1", io.StringIO()
    # Importing the package does this, which was before the fork.
    models.expect_one_if_asked_for()
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    optimizer.step(), optimizer.step()
    assert sys.stderr.getvalue().count("Nothing serves the dashboard") == (me.rank == 0)


def test_another_launcher_gets_the_options_as_variables_and_gives_the_exit_status():
    program = "import os, sys; print(os.environ['BUCKETLINE_REDUCTION'], 'bucketline' in sys.modules); sys.exit(7)"
    done = run("--reduction", "quantize:bits=4", "--exec", sys.executable, "-c", program)
    assert (done.returncode, done.stdout) == (7, 'quantize:{"bits": 4} True\n')


@on_ranks()
def test_the_variables_are_the_wrappers_defaults(me):
    os.environ.update(BUCKETLINE_BUCKETING="fine-grained", BUCKETLINE_REDUCTION="quantize:bits=4")
    os.environ["BUCKETLINE_RECORD"] = str(me.folder / "run.jsonl")
    plan = bucketline.DistributedDataParallel(nn.Linear(2, 2), bucket_cap_mb=5).plan()
    assert (plan.bucketing, plan.reduction) == ("fine-grained", "quantize") and (me.folder / "run.jsonl").exists()
    assert bucketline.DistributedDataParallel(nn.Linear(2, 2), reduction="half").plan().reduction == "half"
    os.environ["BUCKETLINE_REDUCTION"] = "quantize:bits"
    with pytest.raises(ValueError, match="BUCKETLINE_REDUCTION: expected KEY=VALUE, not 'bits'"):
        bucketline.DistributedDataParallel(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("half", "Policy('half')"),
        ("size-cap:cap_mb=5 MB,first=0.5", "Policy('size-cap', cap_mb='5 MB', first=0.5)"),
        ('by-name:{"groups": [["a:b"]]}', "Policy('by-name', groups=[['a:b']])"),
        ("runs/12:30/mine.wasm:source=true", "Policy('runs/12:30/mine.wasm', source=True)"),
    ],
)
def test_a_policy_and_its_config_are_read_from_text(text, policy):
    assert repr(parse_policy(text)) == policy


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dashboard", "give the script to run"),
        ("--reduction quantise --exec true", "--reduction: there is no policy"),
        ("--reduction quantize:bits=99 --exec true", "bits"),
        ("--reduction quantize:{bits:4} --exec true", "the config of quantize is not JSON"),
        ("--reduction size-cap --exec true", "size-cap is not a reduction policy; give it to --bucketing"),
        ("--exec --nproc-per-node 2 train.py", "--exec must be followed by a command"),
        ("--exec ./absent", "cannot run ./absent: No such file"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, cause):
    done = run(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line
