"""The process that torchrun starts for each rank. Its arguments are the job's folder and the launcher's id."""

import logging
import os
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

from .._backend import register
from .job import DemoError, load_job, report_failure
from .train import train


def _exit_without(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def main(folder: Path, launcher: int) -> int:
    threading.Thread(target=_exit_without, args=(launcher,), daemon=True).start()
    logging.basicConfig(format="%(name)s: %(message)s")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        register()
        store = dist.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
        dist.init_process_group("bucketline", store=store, rank=rank, world_size=size)
        train(load_job(folder))
        dist.destroy_process_group()
    except (DemoError, OSError, RuntimeError, ValueError) as error:
        report_failure(folder, str(error))
        # An orderly exit could wait for ranks that are gone.
        os._exit(1)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
