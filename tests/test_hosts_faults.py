"""Ranks on other hosts that die or stall, strangers at the port, and bad settings."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

import bucketline
from hosts import make_site, needs_namespaces, run_on_hosts, tcp_sockets
from reference import net_loss, small_net
from test_faults import WAITS, signals, then_say_done, wait_for_the_others

IMPATIENT_LINKS = {"BUCKETLINE_LINK_TIMEOUT": "2"}


def in_a_long_transfer():
    def reduce_for_ever():
        while True:
            dist.all_reduce(torch.ones(1 << 22))

    return reduce_for_ever


@pytest.mark.parametrize(
    ("prepare", "layout"),
    [
        pytest.param(WAITS["backward"], [0, 1, 2, 2], id="a follower before backward"),
        pytest.param(WAITS["backward"], [0, 0, 1, 2], id="a leader before backward"),
        pytest.param(WAITS["recv"], [0, 0, 1, 1], id="a follower that should send"),
        pytest.param(WAITS["send"], [0, 0, 1, 2], id="a leader that should receive"),
        pytest.param(in_a_long_transfer, [0, 1, 2, 2], id="a follower in a transfer"),
        pytest.param(in_a_long_transfer, [0, 0, 1, 2], id="a leader in a transfer"),
    ],
)
def test_a_killed_rank_is_named_everywhere_though_its_child_lives(prepare, layout):
    def on_rank(me):
        def die():
            signals(me).set("died", str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

        action = prepare()
        dist.barrier()
        if me.rank == 3:
            if os.fork() == 0:
                try:
                    wait_for_the_others(me)
                finally:
                    os._exit(0)
            if prepare is in_a_long_transfer:
                threading.Timer(0.3, die).start()
                action()
            die()
        with then_say_done(me), pytest.raises(RuntimeError, match=": rank 3 died"):
            signals(me).wait([] if prepare is in_a_long_transfer else ["died"])
            action()
        assert time.monotonic() - float(signals(me).get("died")) < 5

    run_on_hosts(on_rank, layout, dies=[3])


def test_a_killed_rank_is_named_when_the_jobs_own_group_is_the_carrier():
    def on_rank(me):
        model = bucketline.DistributedDataParallel(torch.nn.Linear(1000, 1000))
        if me.rank == 2:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(RuntimeError, match="rank 2 died"):
            while True:
                model(torch.ones(1000)).sum().backward()

    run_on_hosts(on_rank, [0, 0, 1], backend="gloo", environment={"BUCKETLINE_NETWORK": "torch"}, dies=[2])


def test_a_rank_that_is_frozen_or_holds_the_gil_is_not_a_cut_link():
    def on_rank(me):
        data = torch.ones(1 << 23)
        dist.barrier()
        if me.rank == 0:
            # In the middle of the transfers, so that the connections fill.
            frozen = int(signals(me).get("pid"))
            threading.Timer(0.1, os.kill, (frozen, signal.SIGSTOP)).start()
            threading.Timer(4, os.kill, (frozen, signal.SIGCONT)).start()
        elif me.rank == 1:
            signals(me).set("pid", str(os.getpid()))
        works = [dist.broadcast(data, 0, async_op=True) for _ in range(10)]
        if me.rank == 2:
            ctypes.PyDLL(None).sleep(4)
        for work in works:
            work.wait()
        dist.all_reduce(data)
        assert data.eq(3).all()

    run_on_hosts(on_rank, [0, 1, 2], environment=IMPATIENT_LINKS)


@needs_namespaces
def test_a_short_outage_loses_nothing():
    def on_rank(me):
        dist.barrier()
        if me.rank == 0:
            site.cut(0)
            threading.Timer(1, site.heal, [0]).start()
        dist.all_reduce(total := torch.ones(1 << 20))
        assert total.eq(3).all()

    with make_site(2) as site:
        run_on_hosts(on_rank, [0, 1, 1], site)


def test_strangers_at_the_port_are_dropped_and_the_job_goes_on():
    def on_rank(me):
        (address,), _ = tcp_sockets()
        noise = random.Random(me.rank).randbytes
        greeting, next_version = b"bucketline\x01\x00", b"bucketline\x02\x00"
        silent = [socket.create_connection(address) for _ in range(150)]
        for words in (b"GET / HTTP/1.1\r\n\r\n" * 9, noise(100_000), greeting + noise(99), next_version + noise(99)):
            heard = b""
            with socket.create_connection(address, timeout=30) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(words)
                while more := stranger.recv(1000):
                    heard += more
            assert len(heard) <= len(greeting) + 16, "a stranger gets nothing but the challenge"
        dist.all_reduce(total := torch.ones(100_000))
        send = dist.isend(total, 1 - me.rank)
        dist.recv(got := torch.empty(100_000), 1 - me.rank)
        send.wait()
        assert got.eq(2).all()
        for each in silent:
            each.close()

    run_on_hosts(on_rank, [0, 1])


def init(me):
    dist.init_process_group("bucketline", store=signals(me), rank=me.rank, world_size=me.size)


@needs_namespaces
def test_an_interface_that_other_hosts_cannot_reach_fails_on_all_ranks():
    def on_rank(me):
        with pytest.raises(RuntimeError, match=r"rank 2 could not connect to rank 0 at 127.*BUCKETLINE_SOCKET_IFNAME"):
            init(me)

    run_on_hosts(on_rank, [0, 0, 1, 1], backend=None, environment={"BUCKETLINE_SOCKET_IFNAME": "lo"})


def test_bad_settings_are_refused(monkeypatch):
    def on_rank(me):
        def wrap(**environment):
            with monkeypatch.context() as patch:
                for name, value in environment.items():
                    patch.setenv(name, value)
                net_loss(bucketline.DistributedDataParallel(small_net()), me.rank, 0).backward()

        with pytest.raises(RuntimeError, match="BUCKETLINE_LINK_TIMEOUT must be from 2 to 600 seconds"):
            wrap(BUCKETLINE_LINK_TIMEOUT="soon")
        with pytest.raises(ValueError, match="must be 'tcp' or 'torch', not 'ib'"):
            wrap(BUCKETLINE_NETWORK="ib")
        with pytest.raises(RuntimeError, match="rank 0 and rank 1 differ in BUCKETLINE_NETWORK"):
            wrap(BUCKETLINE_NETWORK=["tcp", "torch"][me.rank])
        wrap()

    run_on_hosts(on_rank, [0, 1], backend="gloo")
