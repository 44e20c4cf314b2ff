"""Makes forked ranks look as if torchrun had started them, and reads the manual's code."""

import contextlib
import importlib.util
import os
import re
from pathlib import Path

import pytest


def needs(*libraries):
    """A mark. The libraries are imported by the ranks alone, so that no other test runs with their side effects."""
    missing = [name for name in libraries if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


@contextlib.contextmanager
def as_under_torchrun(me):
    rank, size = str(me.rank), str(me.size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1")
    os.chdir(me.folder)
    yield


def documented(heading):
    """The Python code under a heading of docs/trainers.md."""
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()
    return re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def logged(folder):
    """The scalars of the one TensorBoard run under `folder`, by name and step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = {file.parent for file in Path(folder).rglob("events.out.tfevents.*")}
    events = EventAccumulator(str(run)).Reload()
    return {name: {each.step: each.value for each in events.Scalars(name)} for name in events.Tags()["scalars"]}
