"""Several hosts on one machine: network namespaces on a bridge of their own, or else loopback TCP."""

import contextlib
import ctypes
import datetime
import functools
import os
import secrets
import shutil
import socket
import struct
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist

from ranks import run_ranks

CLONE_NEWNET = 0x40000000
# The offset of `tcpi_bytes_received` in `struct tcp_info`.
BYTES_RECEIVED_AT = 128


def run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@functools.cache
def has_namespaces():
    if os.geteuid() != 0 or not shutil.which("ip"):
        return False
    name = f"bucketline-{secrets.token_hex(4)}"
    try:
        run(f"ip netns add {name}")
        run(f"ip -n {name} link add switch type bridge")
        run(f"ip -n {name} link add one type veth peer name other")
    except subprocess.CalledProcessError:
        return False
    finally:
        subprocess.run(["ip", "netns", "delete", name], capture_output=True)
    return True


needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs root and iproute2")


class Loopback:
    """Hosts that differ only in a label."""

    def address(self, host):
        return "127.0.0.1"

    def enter(self, host):
        os.environ.update(BUCKETLINE_HOST=str(host), GLOO_SOCKET_IFNAME="lo")


class Namespaces:
    """Hosts with one hostname, which reach each other and nothing else."""

    def __init__(self, cleanup, count, rate, ipv6):
        self.name, self.ipv6 = f"bucketline-{secrets.token_hex(4)}", ipv6
        for name in [self.name, *(f"{self.name}-{host}" for host in range(count))]:
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
        run(f"ip -n {self.name} link add switch up type bridge")
        for host in range(count):
            own = f"{self.name}-{host}"
            run(f"ip -n {self.name} link add port{host} up master switch type veth peer name eth0 netns {own}")
            run(f"ip -n {own} address add {self.address(host)}{'/64 nodad' if ipv6 else '/24'} dev eth0")
            run(f"ip -n {own} link set lo up")
            run(f"ip -n {own} link set eth0 up")
            if rate:
                run(f"tc -n {own} qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms")

    def address(self, host):
        return f"fd00::{host + 1}" if self.ipv6 else f"10.7.0.{host + 1}"

    def enter(self, host):
        """Moves this process, which must have one thread."""
        with open(f"/run/netns/{self.name}-{host}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    def leave(self):
        """Moves this thread, and those that it starts, back out. Its open connections stay on its host."""
        with open(f"/proc/{os.getppid()}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0

    def add_address_that_nobody_reaches(self, host):
        run(f"ip -n {self.name}-{host} address add 10.9.0.1/32 dev eth0")

    def cut(self, host):
        """Packets vanish, and neither end is told."""
        run(f"ip -n {self.name} link set port{host} nomaster")

    def heal(self, host):
        run(f"ip -n {self.name} link set port{host} master switch")


@contextlib.contextmanager
def make_site(count, rate=None, ipv6=False):
    with contextlib.ExitStack() as cleanup:
        yield Namespaces(cleanup, count, rate, ipv6) if has_namespaces() else Loopback()


def run_on_hosts(function, layout, site=None, backend="bucketline", timeout=60, environment=(), **options):
    """Like `run_ranks`, where `layout` gives each rank's host."""

    def on_rank(me):
        site.enter(layout[me.rank])
        os.environ.update(environment)
        if backend is not None:
            store, limit = f"file://{me.folder}/store", datetime.timedelta(seconds=timeout)
            dist.init_process_group(backend, init_method=store, rank=me.rank, world_size=me.size, timeout=limit)
        return function(me)

    with contextlib.nullcontext(site) if site else make_site(max(layout) + 1) as site:
        return run_ranks(on_rank, len(layout), backend=None, **options)


def sockets_of(process):
    found = {}
    for path in list(Path(f"/proc/{process}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(path)).startswith("socket:"):
                found[target] = int(path.name)
    return found


def tcp_sockets():
    """A rank's own, as the kernel counts them: the addresses that it listens on, and each connection's bytes in."""
    listening, received, inherited = [], [], sockets_of(os.getppid())
    for name, descriptor in sockets_of(os.getpid()).items():
        # Another thread may just have closed it, such as one of a rendezvous.
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
            if name in inherited or each.family == socket.AF_UNIX or each.type != socket.SOCK_STREAM:
                continue
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                listening.append(each.getsockname()[:2])
            else:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED_AT + 8)
                received.append(struct.unpack_from("Q", info, BYTES_RECEIVED_AT)[0])
    return listening, received
