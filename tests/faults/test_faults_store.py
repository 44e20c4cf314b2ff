"""The process that serves the store freezes or dies while a group forms."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

from ranks import run_ranks


def lose_rank_0(ending, on_the_others):
    """Rank 0 serves the store, and gets the signal `ending` while the others are in `on_the_others`."""

    def on_rank(me):
        done = [me.folder / f"done {rank}" for rank in (1, 2)]
        notes = dist.FileStore(str(me.folder / "notes"), -1)
        if me.rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            notes.set("server", f"{store.port} {os.getpid()}")
        port, server = map(int, notes.get("server").split())
        if me.rank:
            store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("bucketline", store=store, rank=me.rank, world_size=me.size)
        dist.barrier()
        if me.rank == 0:
            return threading.Timer(0.3, os.kill, (server, ending)).run()
        try:
            on_the_others(f"127.0.0.1:{port}")
        finally:
            done[me.rank - 1].touch()
            if ending == signal.SIGSTOP and all(each.exists() for each in done):
                os.kill(server, signal.SIGCONT)

    run_ranks(on_rank, backend=None, dies=[0], patience_s=60)


def test_a_frozen_rank_0_is_named_at_the_timeout():
    def form(address):
        with pytest.raises(dist.DistBackendError, match=f"{address} did not answer within 4 s, .*rank 0 is frozen"):
            dist.new_group(timeout=timedelta(seconds=4))

    lose_rank_0(signal.SIGSTOP, form)


def test_ctrl_c_ends_the_wait_for_a_frozen_rank_0():
    def form(_):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
            dist.new_group(timeout=timedelta(minutes=10))

    lose_rank_0(signal.SIGSTOP, form)


def test_a_dead_rank_0_is_named_at_once():
    def form(address):
        with pytest.raises(dist.DistBackendError, match=f"{address} is lost, .*rank 0 died"):
            dist.new_group(timeout=timedelta(minutes=10))

    lose_rank_0(signal.SIGKILL, form)
