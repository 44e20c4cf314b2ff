"""A Rust trainer meets through torchrun's own store, whose protocol the crate speaks without PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import PATIENCE_S, free_port

TARGET = os.environ.get("CARGO_TARGET_DIR")
# The last rank fails once all have trained, so the second attempt finds the first one's keys in the store.
FAIL_ONCE = '"$0" && test "$TORCHELASTIC_RESTART_COUNT $RANK" != "0 2"'


@pytest.mark.skipif(TARGET is None, reason="needs the example that `make test` builds in CARGO_TARGET_DIR")
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_it_trains_and_trains_again_after_a_restart(rendezvous, tmp_path):
    port = free_port()
    options = ["--no-python", "--nproc-per-node=3", "--max-restarts=1", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    options += [f"--log-dir={tmp_path}", "--redirects=1"]
    trainer = ["sh", "-c", FAIL_ONCE, Path(TARGET, "release", "examples", "line")]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *options, *trainer], check=True, timeout=PATIENCE_S)

    def printed(attempt, rank):
        [log] = tmp_path.glob(f"*/attempt_{attempt}/{rank}/stdout.log")
        return log.read_text()

    for attempt, rank in [(0, 2), (1, 0), (1, 1), (1, 2)]:
        assert printed(attempt, rank) == f"rank {rank}: y = 3.000 x -1.000\n"
