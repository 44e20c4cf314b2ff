"""Ranks on other hosts that die or stall, strangers at the port, and bad settings."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline import _native
from bucketline._backend.rendezvous import Rendezvous
from bucketline._ddp import reducer
from hosts import make_site, needs_namespaces, run_on_hosts, tcp_sockets
from reference import net_loss, small_net
from waits import WAITS, signals, then_say_done, wait_for_the_others

IMPATIENT_LINKS = {"BUCKETLINE_LINK_TIMEOUT": "2"}


def die(me):
    signals(me).set("died", str(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def names_the_dead(me, words):
    with pytest.raises(RuntimeError, match=words):
        yield
    assert time.monotonic() - float(signals(me).get("died")) < 5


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
        action = prepare()
        dist.barrier()
        if me.rank == 3:
            if os.fork() == 0:
                try:
                    wait_for_the_others(me)
                finally:
                    os._exit(0)
            if prepare is in_a_long_transfer:
                threading.Timer(0.3, die, [me]).start()
                action()
            die(me)
        with then_say_done(me), names_the_dead(me, ": rank 3 died"):
            signals(me).wait([] if prepare is in_a_long_transfer else ["died"])
            action()

    run_on_hosts(on_rank, layout, dies=[3])


class StoreWithHook:
    """Calls `hook` after it has set a key with `word` in it."""

    def __init__(self, me, word, hook):
        self.store, self.word, self.hook = signals(me), word, hook
        self.check, self.get = self.store.check, self.store.get

    def set(self, key, value):
        # Time for the others to blame a rank that has closed its sockets before saying why.
        time.sleep(0.3 * key.endswith("failure"))
        self.store.set(key, value)
        if self.word in key:
            self.hook()


@pytest.mark.parametrize(
    ("layout", "absent", "victim", "after"),
    [
        pytest.param([0, 0, 1, 2], 3, 2, "address", id="while another is missing"),
        pytest.param([0, 0, 1, 2], 3, 0, "answer", id="rank 0 while another is missing"),
        pytest.param([0, 1, 1, 2], None, 0, "remote-ranks", id="rank 0 later"),
        pytest.param([0, 0, 1, 1], None, 1, "entry", id="a follower of rank 0"),
        pytest.param([0, 1, 2, 2], None, 2, "entry", id="a leader"),
    ],
)
def test_a_rank_that_is_killed_while_the_group_forms_is_named(layout, absent, victim, after):
    def on_rank(me):
        def hook():
            if me.rank == victim:
                die(me)

        if me.rank == absent:
            return
        if absent and me.rank == 2:
            # So that rank 1 has connected by the time of the death.
            signals(me).wait(["comes 0", "comes 1"])
            time.sleep(2)
        signals(me).set(f"comes {me.rank}", "")
        with names_the_dead(me, f"rank {victim} died|could not connect to rank {victim}"):
            _native.Group(Rendezvous(StoreWithHook(me, after, hook), me.rank, me.size, 20))

    run_on_hosts(on_rank, layout, backend=None, dies=[victim])


def test_a_leader_that_calls_after_the_others_have_given_up_names_the_dead_rank_too():
    def on_rank(me):
        def hook():
            if me.rank == 2:
                die(me)
            if me.rank == 1:
                signals(me).wait(["done 0"])

        with then_say_done(me), pytest.raises(RuntimeError, match=r"rank 2 died|could not connect to rank 2"):
            _native.Group(Rendezvous(StoreWithHook(me, "entry", hook), me.rank, me.size, 20))

    run_on_hosts(on_rank, [0, 1, 2, 2], backend=None, dies=[2])


def test_a_rank_that_stalls_while_the_group_forms_is_not_dead():
    def on_rank(me):
        word = ["remote-ranks", "address", "entry"][me.rank]
        _native.Group(
            Rendezvous(StoreWithHook(me, word, lambda: ctypes.PyDLL(None).usleep(700_000)), me.rank, me.size, 20)
        )

    run_on_hosts(on_rank, [0, 1, 2], backend=None)


def test_the_group_names_a_rank_that_is_killed_before_it_shows_up_for_a_wrapper():
    def on_rank(me):
        def meet(group):
            meeting = meet_as_usual(group)
            if me.rank == 3:
                die(me)
            return meeting

        meet_as_usual, reducer.rendezvous_of = reducer.rendezvous_of, meet
        with names_the_dead(me, "rank 3 died"):
            bucketline.DistributedDataParallel(small_net())

    run_on_hosts(on_rank, [0, 0, 1, 1], dies=[3])


def test_a_receive_tells_the_dead_from_the_slow_after_the_leaders_have_left():
    def on_rank(me):
        dist.barrier()
        if me.rank in (0, 2):
            dist.destroy_process_group()
            return signals(me).set(f"gone {me.rank}", "")
        signals(me).wait(["gone 0", "gone 2"])
        if me.rank == 3:
            die(me)
        if me.rank == 4:
            signals(me).wait(["done 1"])
            return dist.send(torch.tensor([7]), 1)
        slow = dist.irecv(got := torch.tensor([0]), 4)
        with then_say_done(me), names_the_dead(me, "rank 3 died"):
            dist.recv(torch.ones(1), 3)
        slow.wait()
        assert got == 7

    run_on_hosts(on_rank, [0, 0, 1, 1, 1], dies=[3])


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


@needs_namespaces
@pytest.mark.parametrize("by_broadcast", [False, True], ids=["send", "broadcast"])
def test_a_host_that_has_finished_may_vanish_before_a_frozen_one_reads(by_broadcast):
    def on_rank(me):
        # The sender's kernel could hold it all, and the receiver's cannot.
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 8000000 8000000")
        Path("/proc/sys/net/ipv4/tcp_rmem").write_text("4096 65536 65536")
        init(me)
        data = torch.full([1 << 18], me.rank)
        if me.rank == 1:
            signals(me).set("pid", str(os.getpid()))
            work = dist.broadcast(data, 0, async_op=True) if by_broadcast else dist.irecv(data, 0)
            work.wait()
            assert data.eq(0).all()
            return
        if not by_broadcast:
            # Makes the connection, which a frozen rank would not.
            dist.send(data[:0], 1, tag=1)
        frozen = int(signals(me).get("pid"))
        time.sleep(0.3)
        os.kill(frozen, signal.SIGSTOP)
        threading.Timer(3 if by_broadcast else 0.5, os.kill, (frozen, signal.SIGCONT)).start()
        if by_broadcast:
            dist.broadcast(data, 0)
            dist.destroy_process_group()
        else:
            dist.send(data, 1)
        site.cut(0)

    with make_site(2) as site:
        run_on_hosts(on_rank, [0, 1], site, backend=None, environment={"BUCKETLINE_LINK_TIMEOUT": "10"})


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


def init(me, **options):
    dist.init_process_group("bucketline", store=signals(me), rank=me.rank, world_size=me.size, **options)


@needs_namespaces
def test_an_interface_that_other_hosts_cannot_reach_fails_on_all_ranks():
    def on_rank(me):
        with pytest.raises(RuntimeError, match=r"rank [0-3].* at 127\.0\.0\.1:.*BUCKETLINE_SOCKET_IFNAME"):
            # A rank that comes after the failure waits this long for another attempt.
            init(me, timeout=timedelta(seconds=20))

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
