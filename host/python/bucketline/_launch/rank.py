"""The process that torchrun starts for each rank. Its arguments are the task's folder and the launcher's id."""

import logging
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

from .._backend.registry import register
from .._support.command import UserError
from .folder import load_task, report_failure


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
        task = load_task(folder)
        store = dist.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
        dist.init_process_group(task.backend, store=store, rank=rank, world_size=size)
        pkgutil.resolve_name(task.function)(task.argument)
        dist.destroy_process_group()
    except (UserError, OSError, RuntimeError, ValueError) as error:
        report_failure(folder, str(error))
        # An orderly exit could wait for ranks that are gone.
        os._exit(1)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
