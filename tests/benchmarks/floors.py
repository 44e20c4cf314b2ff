"""Steps and sparse all-reduces beside bare loops that do the least of their work. Run it on an idle machine."""

import argparse
import copy
import os
import statistics

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bucketline._bench.all_reduce import sparse_peers
from bucketline._bench.catalogue import Sparse
from bucketline._bench.data import lookups
from bucketline._bench.models import MODELS
from ranks import run_ranks, seeded
from turns import ms, ratio, row, take_turns

SPARSE = [
    Sparse(5_000, 1_000_000, False),
    Sparse(20_000, 1_000_000, False),
    Sparse(100_000, 1_000_000, True),
    Sparse(100_000, 100_000, False),
]
TABLES = [(4, 128), (24, 32), (64, 16)]


def training(module, batch, wrap=lambda module: module, after_backward=lambda _: None, settle=0):
    own = copy.deepcopy(module)
    wrapped, optimizer = wrap(own), torch.optim.SGD(parameters := [*own.parameters()], lr=0)

    def step():
        optimizer.zero_grad()
        wrapped(batch).square().mean().backward()
        after_backward(parameters)
        optimizer.step()

    for _ in range(settle):
        step()
    return step


def time_steps(module, batch, group, bare):
    """Stock DDP is tuned by bucket views, and by the better of two caps."""

    def stock(cap_mb):
        options = {"bucket_cap_mb": cap_mb, "gradient_as_bucket_view": True}
        return training(module, batch, lambda own: nn.parallel.DistributedDataParallel(own, **options))

    steps = {
        "ours": training(
            module, batch, lambda own: bucketline.DistributedDataParallel(own, process_group=group), settle=30
        ),
        "bare": training(module, batch, after_backward=bare),
        "alone": training(module, batch),
        **{cap_mb: stock(cap_mb) for cap_mb in (5, 100)},
    }
    ours, bare, alone, *stocks = take_turns(steps, rounds=9, turn_s=0.5).values()
    return ours, bare, alone, min(stocks, key=statistics.median)


def dense_step(me, name):
    group, module = dist.new_group(backend="bucketline"), MODELS[name].build()
    flat = torch.zeros(sum(weight.numel() for weight in module.parameters()))

    def bare(_):
        """It sums as many bytes, but touches no gradient and checks nothing."""
        dist.all_reduce(flat, group=group)

    ours, floor, alone, tuned = time_steps(module, MODELS[name].batch(seeded(me.rank)), group, bare)
    over = [[one - other for one, other in zip(times, alone, strict=True)] for times in (ours, floor, tuned)]
    row(name, ms(alone), ms(tuned), ms(ours), ratio(over[0], over[2]), ratio(over[1], over[2]))


class Tables(nn.ModuleList):
    def forward(self, bags):
        return torch.hstack([table(own) for table, own in zip(self, bags, strict=True)])


def recommender_step(me, count, width):
    tables = Tables(nn.EmbeddingBag(50_000, width, sparse=True) for _ in range(count))
    module = nn.Sequential(tables, nn.Linear(count * width, 256), nn.SiLU(), nn.Linear(256, 1))
    bags = lookups(count * 512 * 4, 50_000, True, seeded(me.rank)).view(count, 512, 4)
    group = dist.new_group(backend="bucketline")
    ours, floor, _, tuned = time_steps(module, bags, group, lambda _: dist.barrier(group))
    row(f"{count} tables, {width} wide", ms(tuned), ms(ours), ratio(tuned, ours), ratio(tuned, floor))


def sparse_all_reduce(me, work):
    groups = {name: dist.new_group(backend=name) for name in ("bucketline", "gloo")}
    keys = [lookups(work.lookups, work.rows, work.skewed, seeded(rank)) for rank in range(me.size)]
    values, order = torch.ones(work.lookups, 64), keys[me.rank].argsort()
    sorted_rows, source = torch.empty_like(values), torch.ones(len(torch.cat(keys).unique()), 64)
    result = torch.empty_like(source)

    def bare():
        """It reads the rows in the order of their keys and writes a result, but neither sorts nor merges."""
        torch.index_select(values, 0, order, out=sorted_rows)
        dist.barrier(groups["bucketline"])
        result.copy_(source)

    actions = {peer.name: peer.act for peer in sparse_peers(work, groups, torch.device("cpu"))}
    ours, gloo, floor = take_turns({**actions, "bare": bare}, rounds=9).values()
    title = f"{work.lookups:,} of {work.rows:,}{', skewed' * work.skewed}"
    row(title, ms(gloo), ms(ours), ratio(gloo, ours), ratio(gloo, floor))


def spare_cores():
    """One rank, in fresh processes. One that takes itself for one of many on its host copies on one thread."""

    def cost_over_no_sync(_, local_ranks):
        os.environ["LOCAL_WORLD_SIZE"] = str(local_ranks)
        module, batch = MODELS["wide"].build(), MODELS["wide"].batch(seeded(0))
        wrapped = training(module, batch, bucketline.DistributedDataParallel, settle=30)
        ours, alone = take_turns({"ours": wrapped, "alone": training(module, batch)}, rounds=5).values()
        return statistics.median(ours) / statistics.median(alone)

    def job(local_ranks):
        return run_ranks(lambda me: cost_over_no_sync(me, local_ranks), 1, "gloo")[0]

    spread, single = zip(*((job(1), job(os.cpu_count())) for _ in range(5)), strict=True)
    print(f"\nOne rank's step on one thread, over that on all cores: {ratio(single, spread)}")


def table(heading, measure, cases):
    print(f"\n| {heading} |", flush=True)
    for case in cases:
        run_ranks(lambda me, case=case: measure(me, *case), 2, "gloo", patience_s=600)


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__), ["dense", "recommenders", "sparse", "cores"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parts = parser.parse_args().only
    if "dense" in parts:
        heading = "step | no sync, ms | tuned | bucketline | its share of tuned's cost over no sync | the bare loop's"
        table(heading, dense_step, [(name,) for name, model in MODELS.items() if not model.is_sparse])
    if "recommenders" in parts:
        table("step | tuned, ms | bucketline | ratio | that of a barrier alone", recommender_step, TABLES)
    if "sparse" in parts:
        table("rows | Gloo, ms | bucketline | ratio | the bare loop's", sparse_all_reduce, [(work,) for work in SPARSE])
    if "cores" in parts:
        spare_cores()


if __name__ == "__main__":
    main()
