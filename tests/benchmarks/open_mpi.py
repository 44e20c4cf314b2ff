"""All-reduce on one host beside Open MPI, and beside the floors that limit it. Run it on an otherwise idle machine."""

import os
import sys
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

from ranks import free_port
from turns import ms, ratio, row, take_turns

SIZES = {f"{count} KiB": count << 10 for count in (4, 16, 64)} | {f"{n} MiB": n << 20 for n in (1, 3, 18, 140)}


class Idle(dist.ProcessGroup):
    """Leaves only what `torch.distributed` itself takes."""

    def allreduce(self, *_):
        return None


def compare(world, in_place, title, size, group, idle):
    tensor, other = torch.zeros(size // 4), torch.zeros(size // 4)
    array = tensor.numpy()
    actions = {
        "ours": lambda: dist.all_reduce(tensor, group=group),
        "mpi": lambda: world.Allreduce(in_place, array),
        "idle": lambda: dist.all_reduce(tensor, group=idle),
        "copy": lambda: other.copy_(tensor),
    }
    ours, mpi, *floors = take_turns(actions, rounds=9, turn_s=0.1).values()
    row(title, ms(mpi), ms(ours), ratio(mpi, ours), *map(ms, floors))


def be_a_rank(port):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=world.rank, world_size=world.size)
    group, idle = dist.new_group(backend="bucketline"), Idle(world.rank, world.size)
    row("all-reduce", "Open MPI, ms", "bucketline, ms", "ratio", "a group that does nothing, ms", "one copy, ms")
    for title, size in SIZES.items():
        compare(world, MPI.IN_PLACE, title, size, group, idle)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        be_a_rank(sys.argv[1])
    else:
        mpirun = Path(sys.executable).with_name("mpirun")
        options = [
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,sm",
            "-n",
            "2",
        ]
        os.execv(mpirun, [mpirun, *options, sys.executable, __file__, str(free_port())])
