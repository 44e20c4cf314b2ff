"""Runs torchrun in this process, and turns how it ends into an exit status or one line."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from .._support.command import UserError
from .folder import Task, first_failure, save_script, save_task


def run(command: str, task: Task, ranks: int) -> int:
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Failed to initialize NumPy")
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # torchrun would log each stop and failure at length.
    logging.disable(logging.ERROR)
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            # torchrun passes this signal on. SIGINT would make each rank print a traceback.
            raise SignalException("stopped", sigval=signal.SIGTERM)

    with tempfile.TemporaryDirectory(prefix=f"bucketline-{command}-") as name:
        folder = Path(name)
        save_task(folder, task)
        try:
            signal.signal(signal.SIGINT, stop)
            signal.signal(signal.SIGTERM, stop)
            torchrun.run(torchrun.parse_args(_torchrun_arguments(folder, ranks)))
        except SignalException as stopped:
            print(f"bucketline {command}: stopped", file=sys.stderr)
            return 128 + (received[0] if received else stopped.sigval)
        except ChildFailedError as error:
            raise UserError(first_failure(folder) or _describe_exit(error)) from None
    return 0


def _torchrun_arguments(folder: Path, ranks: int) -> list[str]:
    # `--standalone` would open a TCP store on every interface. Rendezvous through files needs no port at all.
    return [
        "--nnodes=1",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder / 'rendezvous'}",
        "--local-addr=127.0.0.1",
        f"--log-dir={folder / 'logs'}",
        "--signals-to-handle=SIGHUP,SIGQUIT",
        str(save_script(folder)),
        str(folder),
        str(os.getpid()),
    ]


def _describe_exit(error: ChildFailedError) -> str:
    # torchrun itself ends the other ranks with SIGTERM.
    rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM)
    if failure.exitcode < 0:
        return f"rank {rank} was ended by {failure.signal_name()}"
    return f"rank {rank} exited with status {failure.exitcode}"
