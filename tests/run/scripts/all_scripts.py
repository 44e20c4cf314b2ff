"""Runs the other scripts in one launch, since starting ranks takes most of a test's time.

Each runs first with the changes of `bucketline run` taken out, for stock's losses. Rank 0 then writes what they gave to
`results.json`, and all wait for the file `seen`.
"""

import contextlib
import json
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.distributed._composable.replicate import _ReplicateState
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

CHANGED = [
    (torch.nn.parallel.DistributedDataParallel, "__init__"),
    (accelerate.Accelerator, "__init__"),
    (FSDPState, "_root_pre_forward"),
    (_ReplicateState, "lazy_init"),
]


class OwnStrategy(DDPStrategy):
    pass


def run_all():
    names = ["plain", "with_lightning", "with_trainer"]
    return {name: runpy.run_path(str(Path(__file__).with_name(f"{name}.py"))) for name in names}


dist.init_process_group("gloo")
with contextlib.ExitStack() as changes:
    for owner, method in CHANGED:
        changes.enter_context(mock.patch.object(owner, method, getattr(owner, method).__wrapped__))
    changes.enter_context(mock.patch.object(DDPStrategy, "__new__", lambda kind, **_: object.__new__(kind)))
    stock = run_all()
ours = run_all()

if dist.get_rank() == 0:
    results = {name: [each[name]["losses"] for each in (stock, ours)] for name in ours}
    results["modules"] = [[type(each[name]["models"][0]).__module__ for name in each] for each in (stock, ours)]
    results["strategy"] = type(ours["with_lightning"]["trainer"].strategy).__module__
    # DeepSpeed is not installed, so its strategy cannot be initialised.
    subclasses = [OwnStrategy(), DeepSpeedStrategy.__new__(DeepSpeedStrategy)]
    results["bases"] = [type(each).__base__.__module__ for each in subclasses]
    results["arguments"] = sys.argv[1:]
    Path("results.part").write_text(json.dumps(results))
    Path("results.part").rename("results.json")
while not Path("seen").exists():
    time.sleep(0.1)
dist.destroy_process_group()
