"""The dashboard's API on real jobs: findings, a stall, many viewers, and the description of it all."""

import contextlib
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bucketline
import viewers
from dashboard_client import Client
from ranks import PATIENCE_S, TEST_GUESTS, assert_same_on_all_ranks, cases_on_ranks, seeded

ROUTER = Path(__file__).parents[2] / "host" / "dashboard" / "src" / "routes" / "mod.rs"
MOST_STEPS_FOR_A_FINDING = 200
JSON_TYPES = {
    "object": dict,
    "array": list,
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "null": type(None),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 16, sparse=True), *(nn.Linear(16, 16) for _ in range(4)))


def wrap(me, model, **options):
    wrapped = bucketline.DistributedDataParallel(model, dashboard="127.0.0.1:0", **options)
    return wrapped, Client(wrapped.dashboard_url) if me.rank == 0 else None


def backward(me, wrapped, step):
    wrapped.zero_grad()
    wrapped(torch.randint(50, (8,), generator=seeded(me.rank, step))).square().mean().backward()


def misfits(value, schema, description, where):
    """Stricter than JSON Schema: a field that is not described is a misfit too."""
    if "$ref" in schema:
        return misfits(value, description["components"]["schemas"][schema["$ref"].split("/")[-1]], description, where)
    if "anyOf" in schema:
        return min((misfits(value, each, description, where) for each in schema["anyOf"]), key=len)
    types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    if not any(isinstance(value, JSON_TYPES[name]) for name in types) or value not in schema.get("enum", [value]):
        return [f"{where} is {value!r}"]
    if isinstance(value, list):
        return [found for item in value for found in misfits(item, schema["items"], description, f"{where}[]")]
    if not isinstance(value, dict) or "properties" not in schema:
        return []
    if not value.keys() == schema["properties"].keys() == set(schema["required"]):
        return [f"{where} has the fields {list(value)}"]
    fields = schema["properties"].items()
    return [found for name, field in fields for found in misfits(value[name], field, description, f"{where}.{name}")]


def check_description(client):
    description = client.get("openapi.json")
    operations = {(path, method): op for path, item in description["paths"].items() for method, op in item.items()}
    assert operations.keys() == set(re.findall(r'\.route\(\s*"([^"]+)",\s*(\w+)\(', ROUTER.read_text()))
    client.base = client.address.rstrip("/")
    bodies = {
        "application/json": {"reduction": "half"},
        "application/wasm": (TEST_GUESTS / "one-each.wasm").read_bytes(),
    }
    samples = {"last": 2, "until": 12, "step": 3, "rank": 1, "version": 0, "plan_version": 1, "brief": "true"}
    samples |= {"swap": 0, "since": 3, "wait": "false", "bucket": 0}
    for (path, method), operation in operations.items():
        route = path.format(number=client.model.split("/")[1], name="mine")
        (body,) = [bodies[media] for media in operation.get("requestBody", {}).get("content", ())] or [None]
        names = [parameter["$ref"].split("/")[-1] for parameter in operation.get("parameters", ())]
        ((media, content),) = operation["responses"]["200"]["content"].items()
        described = [name for name in samples if name in names]
        for query in ["", *(f"?{name}={samples[name]}" for name in described)]:
            with client.open(method.upper(), route + query, body) as answer:
                assert answer.headers.get_content_type() == media
            if media == "application/json":
                answer = client.ok(method.upper(), route + query, body)
                assert answer, f"{path} has nothing to check"
                assert not misfits(answer, content["schema"], description, path)
        for name in samples.keys() - described:
            status, refusal = client.call(method.upper(), f"{route}?{name}={samples[name]}", body)
            assert status == 400
            assert not misfits(refusal, {"$ref": "Error"}, description, path)


@cases_on_ranks(3)
class TestLiveJob:
    def test_the_findings_name_a_slow_rank_and_a_slow_layer(me):
        model = layers()
        # It runs on the way back from layer 3, before any gradient of layer 2.
        model[2].register_full_backward_pre_hook(lambda *_: time.sleep(0.15))
        wrapped, client = wrap(me, model, bucket_cap_mb=0.001)
        # On a busy machine the other ranks are late by chance too, and a finding then needs more steps to stand out.
        for step in range(MOST_STEPS_FOR_A_FINDING):
            time.sleep(0.2 * (me.rank == 2))
            backward(me, wrapped, step)
            shared = [client and client.get(f"{client.model}/summary")["findings"]]
            dist.broadcast_object_list(shared)
            first = {finding["kind"]: finding for finding in reversed(shared[0])}
            if {"late-rank", "slow-layer"} <= first.keys() and " is last " in first["late-rank"]["text"]:
                break
        assert {"late-rank", "slow-layer"} <= first.keys(), shared
        assert first["late-rank"]["rank"] == 2, shared
        assert re.match(r"Rank 2 is last in \d+% of steps, by \d+ ms. It starts", first["late-rank"]["text"])
        assert first["slow-layer"]["parameter"] in ("2.weight", "2.bias"), shared
        assert first["slow-layer"]["parameter"] in first["slow-layer"]["text"]

    def test_the_status_says_who_waits_for_whom_while_rank_0_is_stuck(me):
        wrapped, _ = wrap(me, layers())
        url = [wrapped.dashboard_url]
        dist.broadcast_object_list(url)
        client, deadline = Client(url[0]), time.monotonic() + PATIENCE_S
        backward(me, wrapped, 0)
        if me.rank == 1:
            while not (status := client.get(f"{client.model}/status"))["text"].startswith("Rank 0 and rank 2"):
                assert time.monotonic() < deadline, status
                time.sleep(0.2)
            assert status["stalled"]
            assert [rank["state"] for rank in status["ranks"]] == ["waiting", "working", "waiting"]
            assert re.match(r"Rank 0 and rank 2 have waited [\d.]+ s for rank 1 in step 1, bucket 0", status["text"])
            assert client.get(f"{client.model}/summary")["steps"] == 1
        backward(me, wrapped, 1)
        assert not client.get(f"{client.model}/status")["stalled"]
        dist.barrier()

    def test_a_hundred_viewers_change_no_result(me):
        def train(wrapped):
            optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
            for step in range(100):
                backward(me, wrapped, step)
                optimizer.step()
            return list(wrapped.parameters())

        unwatched = train(bucketline.DistributedDataParallel(layers(), bucket_cap_mb=0.001))
        wrapped, client = wrap(me, layers(), bucket_cap_mb=0.001)
        with viewers.watching(wrapped.dashboard_url, 100) if client else contextlib.nullcontext():
            watched = train(wrapped)
            if client:
                assert "\nbucketline_event_clients 100\n" in client.metrics()
        assert all(map(torch.equal, watched, unwatched))
        assert_same_on_all_ranks(watched)

    def test_the_description_fits_the_routes_and_their_answers(me):
        wrapped, client = wrap(
            me, layers(), bucketing=bucketline.Policy(TEST_GUESTS / "wasi-user.wasm", action="print")
        )
        for step in range(14):
            time.sleep(0.03 * (me.rank == 1))
            backward(me, wrapped, step)
        if client:
            check_description(client)
        dist.barrier()
