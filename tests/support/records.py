"""Makes up run records of any size: `python tests/support/records.py FILE --ranks 64 --buckets 500 --steps 40`.

The job is simulated on one clock, which each rank's times are then counted from as a real job counts them.
"""

import argparse
import json
import random
from pathlib import Path

RECIPE = {"total": "mean", "wire": None, "accumulate_f32": True, "predivide": 1.0, "sparse": None, "custom": None}
LAYER_US, TRANSFER_US, FORWARD_US = 400, 300, 20_000
LATE_US, SLOW_US = 31_000, 400_000
WIDTH = 512


def _parameters(bucket):
    if bucket == 0:
        return [{"name": "tokens.weight", "shape": [50_000, WIDTH], "dtype": "float32", "layout": "sparse"}]
    shapes = {"weight": [WIDTH, WIDTH], "bias": [WIDTH]}
    return [
        {"name": f"layers.{bucket}.{name}", "shape": shape, "dtype": "float32", "layout": "dense"}
        for name, shape in shapes.items()
    ]


def _plan(version, buckets):
    def bucket(parameters):
        is_dense = parameters[0]["layout"] == "dense"
        return {
            "parameters": [parameter["name"] for parameter in parameters],
            "bytes": 4 * WIDTH * (WIDTH + 1 if is_dense else 50_000),
            "dtype": "float32",
            "layout": parameters[0]["layout"],
            "recipe": {**RECIPE, "wire": "bfloat16" if version and is_dense else None},
            "tail": False,
        }

    listed = [bucket(_parameters(number)) for number in range(buckets)]
    return {"version": version, "bucketing": "size-cap", "reduction": "half" if version else "mean", "buckets": listed}


def _swap(number, step):
    def choice(name):
        return {"name": name, "sha256": "0" * 64, "config": {}}

    policies = {"bucketing": choice("size-cap"), "reduction": choice("half" if number else "mean")}
    return {"id": number, "state": "applied", "step": step, "plan_version": number, **policies, "fault": None}


def _rank_timings(rng, ranks, buckets, version, late_rank, slow_bucket):
    """Each rank's part of a step, short of its interval, and the time at which the step ends."""
    starts = [rng.randrange(200) + (LATE_US if rank == late_rank else 0) for rank in range(ranks)]
    clocks, rows, free = list(starts), [[] for _ in range(ranks)], 0
    for bucket in range(buckets):
        firsts = [clock + (SLOW_US if bucket == slow_bucket else LAYER_US // 2) for clock in clocks]
        clocks = [first + LAYER_US // 2 + rng.randrange(20) for first in firsts]
        met = max(free, *clocks)
        end = met + (TRANSFER_US + rng.randrange(60)) // (version + 1)
        dense = [4 * WIDTH * WIDTH // (version + 1), 1, None, None]
        rest = dense if bucket else [1_500_000, 0, 700 + rng.randrange(50), "all-gather"]
        for row, start, first, ready in zip(rows, starts, firsts, clocks, strict=True):
            row.append([first - start, ready - start, max(ready, free) - start, met - start, end - start, *rest])
        free = end
    gap = {"parameter": _parameters(slow_bucket or 0)[0]["name"], "us": LAYER_US if slow_bucket is None else SLOW_US}
    timings = [
        {
            "rank": rank,
            "backward_us": clocks[rank] - starts[rank],
            "exposed_us": free - clocks[rank],
            "longest_gap": gap,
            "overflowed": False,
            "buckets": rows[rank],
        }
        for rank in range(ranks)
    ]
    return timings, free


def lines(*, ranks=3, buckets=4, steps=40, late_rank=None, slow_bucket=None, swap_at=None, skipped=(), seed=0):
    """From step `swap_at` on, the policy `half` halves the transfers. The steps in `skipped` halve the loss scale."""
    rng, version, interval_us, loss_scale = random.Random(seed), 0, None, 65536.0
    parameters = [parameter for bucket in reversed(range(buckets)) for parameter in _parameters(bucket)]
    yield {"bucketline_record": {"version": 1, "model": "Generated", "parameters": parameters}}
    yield from ({"plan": _plan(0, buckets)}, {"swap": _swap(0, 0)})
    for step in range(steps):
        if step == swap_at:
            version = 1
            yield from ({"plan": _plan(1, buckets)}, {"swap": _swap(1, step)})
            yield {"log": {"step": step, "rank": 0, "policy": "half", "level": "info", "text": "bfloat16 on the wire"}}
        timings, end_us = _rank_timings(rng, ranks, buckets, version, late_rank, slow_bucket)
        timings = [{**timing, "interval_us": interval_us} for timing in timings]
        yield {"step": {"step": step, "plan_version": version, "loss_scale": loss_scale, "ranks": timings}}
        interval_us = end_us + FORWARD_US + rng.randrange(500)
        if step in skipped:
            loss_scale /= 2
            yield {"skipped": {"step": step}}
    yield {"end": {}}


def write(path, **options):
    """Takes the options of `lines`."""
    with Path(path).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines(**options))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("path")
    for option in ("ranks", "buckets", "steps", "late-rank", "slow-bucket", "swap-at", "seed"):
        parser.add_argument(f"--{option}", type=int)
    parser.add_argument("--skipped", type=int, nargs="*")
    write(**vars(parser.parse_args()))
