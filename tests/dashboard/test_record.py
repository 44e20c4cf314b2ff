"""`record=`: what a real job writes, and what becomes of the job when writing fails."""

import gc
import json
import logging.handlers
import os
import pickle
import resource
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bucketline._native import Viewer
from dashboard_client import Client
from ranks import cases_on_ranks, wait_until


def wrap(record, **options):
    model = nn.Sequential(nn.Embedding(50, 16, sparse=True), nn.Linear(16, 16))
    return bucketline.DistributedDataParallel(model, record=record, **options)


def loss_of(wrapped):
    wrapped.zero_grad()
    return wrapped(torch.randint(50, (8,))).sum()


def kinds(path):
    """Of the lines that are complete."""
    return [next(iter(json.loads(line))) for line in path.read_text().split("\n")[:-1]]


@cases_on_ranks(3)
class TestRecord:
    def test_the_viewer_answers_as_the_live_job_did(me):
        path = me.folder / "same.jsonl"
        wrapped = wrap(path, dashboard="127.0.0.1:0")
        scaler, optimizer = bucketline.GradScaler("cpu"), torch.optim.SGD(wrapped.parameters(), lr=0.01)
        for step in range(16):
            if step == 3:
                wrapped.set_policy(reduction="half")
            scaler.scale(loss_of(wrapped) * (torch.inf if step == 1 else 1e-3)).backward()
            scaler.step(optimizer)
            scaler.update()
        if me.rank == 0:
            routes = [
                "plan",
                "plan?version=0",
                "steps",
                "history",
                "summary",
                "summary?plan_version=1",
                "swaps",
                "trace",
            ]
            live, token = Client(wrapped.dashboard_url), wrapped.dashboard_url.partition("#token=")[2]
            answers = {route: live.get(f"{live.model}/{route}") for route in routes}
        dist.barrier()
        del wrapped
        gc.collect()
        if me.rank == 0:
            viewer = Viewer(str(path), "127.0.0.1:0")
            client = Client(viewer.url)
            assert {route: client.get(f"models/0/{route}") for route in routes} == answers
            assert [tick["step"] for tick in answers["history"] if tick["skipped"]] == [1]
            assert client.get("models")[0]["ended"]
            assert token not in path.read_text()

    def test_the_summary_needs_no_dashboard(me):
        wrapped = wrap(None, bucketing="size-cap")
        assert wrapped.summary()["steps"] == 0
        for _ in range(24):
            time.sleep(0.12 * (me.rank == 2))
            loss_of(wrapped).backward()
        if me.rank == 0:
            findings = wrapped.summary()["findings"]
            assert findings and findings[0]["text"].startswith("Rank 2 is last"), findings

    def test_no_file_is_overwritten_and_neither_a_copy_nor_a_fork_records(me):
        path = me.folder / "taken" / "run.jsonl"
        if me.rank == 0:
            path.parent.mkdir()
            path.write_text("an earlier run")
        first, second = wrap(path), wrap(str(path))
        if (child := os.fork()) == 0:
            first.reducer.native.shut_down()
            os._exit(0)
        os.waitpid(child, 0)
        for wrapped in (first, second, second, pickle.loads(pickle.dumps(first))):
            loss_of(wrapped).backward()
        if me.rank == 0:
            records = [path.with_name(f"run.{number}.jsonl") for number in (1, 2)]
            assert sorted(path.parent.iterdir()) == [*records, path]
            assert path.read_text() == "an earlier run"
            # Steps reach the file while the job runs, so a kill loses few.
            wait_until(lambda: [kinds(record).count("step") for record in records] == [1, 2])
            assert "end" not in kinds(records[0])

    def test_a_bad_path_fails_on_every_rank_and_a_failed_wrapping_leaves_no_file(me):
        for path, cause in [(me.folder / "no" / "run.jsonl", "No such file"), (me.folder, "not a regular file")]:
            with pytest.raises(RuntimeError, match=f"{path}: cannot make the run record: .*{cause}"):
                wrap(path)
        with pytest.raises(TypeError, match="record must be a path"):
            wrap(True)
        with pytest.raises(ValueError, match="record is empty"):
            wrap("")
        with pytest.raises(RuntimeError, match="nonesuch"):
            wrap(me.folder / "unused.jsonl", bucketing="nonesuch")
        dist.barrier()
        assert not (me.folder / "unused.jsonl").exists()

    def test_a_full_disk_gives_one_warning_and_a_record_that_opens(me):
        path, warnings = me.folder / "full.jsonl", logging.handlers.BufferingHandler(100)
        logging.getLogger("bucketline").addHandler(warnings)
        wrapped = wrap(path)
        for _ in range(3):
            loss_of(wrapped).backward()
        # With its buffers made, only the record's file grows any more.
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        for _ in range(60):
            loss_of(wrapped).backward()
        wait_until(lambda: path.stat().st_size == 20_000)
        for _ in range(10):
            loss_of(wrapped).backward()
        del wrapped
        gc.collect()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        if me.rank == 0:
            (warning,) = [record.getMessage() for record in warnings.buffer if record.levelname == "WARNING"]
            assert f"{path} ends here, but training goes on" in warning
            viewer = Viewer(str(path), "127.0.0.1:0")
            (model,) = Client(viewer.url).get("models")
            assert not model["ended"]
            assert 0 < model["last_step"] < 60


def test_a_script_that_raises_leaves_the_record_of_a_failed_job(tmp_path):
    script = """
import torch, bucketline
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = bucketline.DistributedDataParallel(torch.nn.Linear(2, 2), record="run.jsonl")
model(torch.ones(2)).sum().backward()
raise KeyError("labels")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).returncode == 1
    assert '{"failure":{"cause":"Rank 0 raised KeyError: \'labels\'"}}' in (tmp_path / "run.jsonl").read_text()
