"""Whole steps under `auto`, beside a sweep of caps and stock DDP's default. Run it on otherwise idle machines.

On its own it starts 2 ranks, which share memory, or as root with --rate are joined by a shaped link. Under
torchrun it runs on the ranks that it is given.
"""

import argparse
import os
import statistics
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import torch.distributed as dist
from torch import nn

import bucketline

CAPS_MB = (0.25, 1, 4, 25, 1000)
STEPS_TO_SETTLE = 25
STEPS_TO_WARM_UP = 3


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(*normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3, 1))
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(*normed(before, after, 1, stride))

    def forward(self, inputs):
        return (self.main(inputs) + self.skip(inputs)).relu()


def normed(before, after, kernel, stride):
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = *normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head), torch.randn(4, 3, 96, 96)


def transformer():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True) for _ in range(6))
    return nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000)), torch.randint(2000, (4, 64))


MODELS = {"resnet18": resnet18, "transformer": transformer}


class Contender:
    def __init__(self, make, wrap, **options):
        torch.manual_seed(0)
        model, self.inputs = make()
        self.wrapped, self.optimizer = wrap(model, **options), torch.optim.SGD(model.parameters(), lr=0)

    def step(self):
        """Returns its seconds on the slowest rank."""
        dist.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.wrapped(self.inputs).square().mean().backward()
        self.optimizer.step()
        return on_the_slowest_rank(time.perf_counter() - start)

    def describe_plan(self):
        if not isinstance(self.wrapped, bucketline.DistributedDataParallel):
            return " | "
        steps = self.wrapped.timings(last=1024)
        since = next(step["step"] for step in steps if step["plan_version"] == steps[-1]["plan_version"])
        return f"{len(self.wrapped.plan().buckets)} | {since}"


def on_the_slowest_rank(seconds):
    longest = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return longest.item()


def compare(name, seconds):
    make, ours = MODELS[name], bucketline.DistributedDataParallel
    capped = {f"cap of {cap} MiB": Contender(make, ours, bucket_cap_mb=cap) for cap in CAPS_MB}
    contenders = {
        "auto": Contender(make, ours),
        **capped,
        "stock DDP": Contender(make, nn.parallel.DistributedDataParallel),
    }
    for label, contender in contenders.items():
        for _ in range(STEPS_TO_SETTLE if label == "auto" else STEPS_TO_WARM_UP):
            contender.step()

    # A step each in turn, so that a machine's changing speed falls on all alike.
    times = {label: [] for label in contenders}
    while len(times["auto"]) < 5 or sum(map(sum, times.values())) < seconds:
        for label, contender in contenders.items():
            times[label].append(contender.step())

    if dist.get_rank() == 0:
        ratios = {label: [a / b for a, b in zip(times["auto"], own, strict=True)] for label, own in times.items()}
        print(f"\n{name}, {dist.get_world_size()} ranks, {len(times['auto'])} rounds\n")
        print("| bucketing | buckets | since step | step, ms | auto's time over this | its quartiles |")
        print("|---|--:|--:|--:|--:|--:|")
        for label, contender in contenders.items():
            (low, middle, high), ms = statistics.quantiles(ratios[label]), statistics.median(times[label]) * 1e3
            print(f"| {label} | {contender.describe_plan()} | {ms:.1f} | {middle:.3f} | {low:.3f} to {high:.3f} |")
        best = max(capped, key=lambda label: statistics.median(ratios[label]))
        print(f"\nauto takes {statistics.median(ratios[best]):.3f} of the time under the best, a {best}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="only this one")
    parser.add_argument("--seconds", type=float, default=50, help="of timed steps for each model (default: 50)")
    parser.add_argument("--rate", help="of a link between the two ranks, such as 1gbit")
    options = parser.parse_args()

    def compare_all(_=None):
        for name in [options.model] if options.model else MODELS:
            compare(name, options.seconds)

    # The group is stock DDP's, while each of bucketline's wrappers has a channel of its own.
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        compare_all()
        dist.destroy_process_group()
    elif options.rate:
        from hosts import make_site, run_on_hosts

        with make_site(2, rate=options.rate) as site:
            run_on_hosts(compare_all, [0, 1], site, "gloo", patience_s=600 + 4 * options.seconds)
    else:
        from ranks import run_ranks

        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        run_ranks(compare_all, 2, "gloo", patience_s=600 + 4 * options.seconds)


if __name__ == "__main__":
    main()
