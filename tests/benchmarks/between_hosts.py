"""Two hosts beside Gloo, stock DDP and bare sockets. Run it as root on an otherwise idle machine."""

import argparse
import copy
import functools
import os
import select
import socket
import sys

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

import bucketline
from bucketline._bench.all_reduce import dense_peers, sparse_peers
from bucketline._bench.catalogue import WORK, choose
from hosts import has_namespaces, make_site, run_on_hosts
from ranks import seeded
from turns import ms, ratio, row, take_turns

PAIR, TWO_BY_TWO = [0, 1], [0, 0, 1, 1]
PORT = 7000
Stock = nn.parallel.DistributedDataParallel


def bare_exchange(me, address, size):
    """Gives the function that sends `size` bytes each way between the two ranks, and sums nothing."""
    if me.rank == 0:
        with socket.create_server((address, PORT)) as server:
            dist.barrier()
            link, _ = server.accept()
    else:
        dist.barrier()
        link = socket.create_connection((address, PORT))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(False)
    own, other = bytes(range(256)) * (size // 256), bytearray(size // 256 * 256)

    def exchange():
        to_send, to_fill = memoryview(own), memoryview(other)
        while to_send or to_fill:
            can_read, can_write, _ = select.select([link] * bool(to_fill), [link] * bool(to_send), [])
            to_send = to_send[link.send(to_send) :] if can_write else to_send
            to_fill = to_fill[link.recv_into(to_fill) :] if can_read else to_fill

    return exchange


def both_groups():
    return {name: dist.new_group(backend=name) for name in ("bucketline", "gloo")}


def dense(me, address, rate):
    work = WORK["dense/25MiB"]
    actions = {peer.name: peer.act for peer in dense_peers(work, both_groups(), torch.device("cpu"))}
    times = take_turns({**actions, "bare": bare_exchange(me, address, work.bytes)}, rounds=9)
    ours = times["bucketline"]
    row(
        f"25 MiB, {rate or 'unshaped'}", ms(ours), ratio(times["gloo"], ours), f"over bare {ratio(ours, times['bare'])}"
    )


def all_reduces(me, names):
    groups = both_groups()
    for name in names:
        peers = (dense_peers if name.startswith("dense") else sparse_peers)(WORK[name], groups, torch.device("cpu"))
        ours, gloo = take_turns({peer.name: peer.act for peer in peers}, rounds=3, turn_s=0.2, warm_up=1).values()
        row(f"{name}, 2 x {me.size // 2}", ms(ours), ratio(gloo, ours))


def steps(me, address):
    """The model has 48 MiB of gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024)) for _ in range(12)))
    inputs, groups = torch.randn(128, 1024, generator=seeded(me.rank)), both_groups()

    def training(backend, hook=None, **options):
        own = copy.deepcopy(model)
        wrap = Stock if backend == "gloo" else bucketline.DistributedDataParallel
        wrapped = wrap(own, process_group=groups[backend], **options) if backend else own
        if hook is powerSGD_hook:
            wrapped.register_comm_hook(PowerSGDState(groups[backend], 16, start_powerSGD_iter=2), hook)
        elif hook:
            wrapped.register_comm_hook(groups[backend], hook)
        optimizer = torch.optim.SGD(own.parameters(), lr=1e-4)

        def step():
            optimizer.zero_grad()
            wrapped(inputs).square().mean().backward()
            optimizer.step()

        return step

    # With several buckets, the collectives in stock PowerSGD's callbacks can come in different orders and hang.
    for title, hook, cap_mb in [("fp16 hook", fp16_compress_hook, None), ("PowerSGD hook", powerSGD_hook, 1000)]:
        pair = {"ours": training("bucketline", hook), "stock": training("gloo", hook, bucket_cap_mb=cap_mb)}
        ours, stock = take_turns(pair, turn_s=1, warm_up=4).values()
        row(f"step, {title}", ms(ours), ratio(stock, ours))

    alone, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0)
    model(inputs).sum().backward()
    exchange = bare_exchange(me, address, sum(weight.nbytes for weight in model.parameters()))

    def least_step():
        """The link cannot work during forward or the optimizer's step. All of backward is taken to be hidden."""
        alone(inputs).square().mean()
        exchange()
        optimizer.step()

    settling = training("bucketline")
    for _ in range(20):
        settling()
    ours, stock, least = take_turns(
        {"ours": settling, "stock": training("gloo"), "least": least_step}, turn_s=1
    ).values()
    row("step, mean", ms(ours), ratio(stock, ours), f"over the least possible {ratio(ours, least)}")


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__), ["dense", "sparse", "steps"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parts = parser.parse_args().only
    if not has_namespaces():
        sys.exit("shaping a link needs root and iproute2")
    print("| work | ms | Gloo's or stock DDP's time over that |", flush=True)
    run = functools.partial(run_on_hosts, backend="gloo", patience_s=900)
    for rate in [None, "10gbit", "1gbit"] if "dense" in parts else []:
        with make_site(2, rate=rate) as site:
            run(functools.partial(dense, address=site.address(0), rate=rate), PAIR, site)
    with make_site(2, rate="1gbit") as site:
        if "sparse" in parts:
            run(functools.partial(all_reduces, names=choose(["sparse"])), PAIR, site)
            run(functools.partial(all_reduces, names=choose(["dense/25MiB", "sparse"])), TWO_BY_TWO, site)
        if "steps" in parts:
            run(functools.partial(steps, address=site.address(0)), PAIR, site)


if __name__ == "__main__":
    main()
