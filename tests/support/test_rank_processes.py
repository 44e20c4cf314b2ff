"""The harness itself: a hang costs one case, and is named."""

import os
import re
import subprocess
import sys
from pathlib import Path

PLANTED = """
import time

import torch.distributed as dist

from ranks import cases_on_ranks


def never_return():
    time.sleep(1000)


@cases_on_ranks(3, patience_s=8)
class TestCases:
    def test_before(me):
        dist.barrier()

    def test_planted(me):
        never_return() if me.rank == 1 else dist.barrier()

    def test_after(me):
        dist.barrier()
"""


def test_a_hang_is_named_with_all_stacks_and_the_other_cases_still_run(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Where CI is set, pytest's closing summary would repeat each failure's whole text.
    command = [sys.executable, "-m", "pytest", "-v", "-rN"]
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    outcomes = re.findall(r"::test_(\w+)\[3-ranks\] (PASSED|FAILED)", report)
    assert outcomes == [("before", "PASSED"), ("planted", "FAILED"), ("after", "PASSED")]
    stacks = re.split(r"^rank \d: it hung", report, flags=re.MULTILINE)[1:]
    assert ["in never_return" in each for each in stacks] == [False, True, False]
    assert "in barrier" in stacks[0] and "All threads: " in stacks[0]
