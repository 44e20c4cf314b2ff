"""`policy push` and `policy list`: a running job's policies."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

from .._native import did_you_mean
from .._support.command import UserError
from .client import Job
from .config import read_config
from .text import config_keys, say, say_table, size

_LONGEST_COMPONENT = 64 << 20
_POLL_S = 0.2


def run_list(arguments: argparse.Namespace) -> int:
    rows = [
        (
            policy["name"],
            policy["world"],
            "built-in" if policy["builtin"] else "uploaded",
            size(policy["bytes"]),
            policy["sha256"][:12],
            ", ".join(config_keys(policy.get("config_schema"))),
        )
        for policy in Job(arguments.url).policies()
    ]
    say_table([("name", "world", "source", "size", "SHA-256", "config keys"), *rows])
    return 0


def run_push(arguments: argparse.Namespace) -> int:
    source, model = arguments.source, arguments.model
    config = read_config(arguments.config, arguments.set)
    if arguments.no_activate and config:
        raise UserError("a config belongs to an activation; leave out --no-activate, or the config")
    is_file = source.endswith(".wasm") or os.sep in source or os.path.isfile(source)
    if not is_file and (arguments.no_activate or arguments.name is not None):
        raise UserError(f"--name and --no-activate are for an upload, and there is no file {source}")
    component = _read_component(Path(source)) if is_file else None

    job = Job(arguments.url)
    # This comes before an upload too, whose refusal for a wrong token would be lost with the connection.
    known = job.policies()
    if component is None:
        policy = _find(known, source)
        say(f"The job has {_described(policy)}")
    else:
        say(f"Sending {source}, which the job compiles while it trains")
        policy = job.upload(Path(source).stem if arguments.name is None else arguments.name, component)
        say(f"Uploaded {_described(policy)}")
    if arguments.no_activate:
        return 0

    role = "bucketing" if policy["world"] == "bucketing" else "reduction"
    swap = job.propose(model, {role: {"name": policy["name"], "sha256": policy["sha256"], "config": config}})
    say(f"Swap {swap['id']} is accepted, and waits for the end of a step")
    if arguments.wait > 0:
        step = _wait(job, model, swap["id"], policy["name"], arguments.wait)
        say(f"{policy['name']} is the {role} policy of model {model} from step {step}")
    return 0


def _read_component(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            component = file.read(_LONGEST_COMPONENT + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"there is no file {path}; name the .wasm file that `bucketline policy build` makes") from None
    if len(component) > _LONGEST_COMPONENT:
        raise UserError(f"{path} is longer than the limit of {_LONGEST_COMPONENT >> 20} MiB; leave dependencies out")
    return component


def _find(known: list[dict[str, Any]], name: str) -> dict[str, Any]:
    for policy in known:
        if policy["name"] == name:
            return policy
    names = [policy["name"] for policy in known]
    raise UserError(
        f"the job has no policy {name!r}{did_you_mean(name, names)}; name a .wasm file, or one of {', '.join(names)}"
    )


def _described(policy: dict[str, Any]) -> str:
    return f"{policy['name']}, a {policy['world']} policy of {size(policy['bytes'])}, SHA-256 {policy['sha256'][:12]}"


def _wait(job: Job, model: int, number: int, name: str, timeout_s: float) -> int:
    """The step from which the swap holds."""
    deadline = time.monotonic() + timeout_s
    while True:
        history = {swap["id"]: swap for swap in job.swaps(model)}
        swap = history.get(number, {"state": "pending"})
        if swap["state"] == "failed":
            raise UserError(f"swap {number} failed, and the job goes on as before: {_fault(swap)}")
        if swap["state"] == "applied":
            removal = history.get(number + 1, {})
            if removal.get("state") == "applied" and (removal.get("fault") or {}).get("policy") == name:
                stays = any((removal.get(role) or {}).get("name") == name for role in ("bucketing", "reduction"))
                outcome = "has failed, and stays since its fallback is to raise" if stays else "was taken out"
                raise UserError(f"{name} held from step {swap.get('step')}, but {outcome}: {_fault(removal)}")
            step: int = swap.get("step", 0)
            return step
        if time.monotonic() >= deadline:
            raise UserError(
                f"swap {number} is still pending after {timeout_s:g} s; it stays queued, and holds once every rank "
                "has prepared it and ended a step"
            )
        time.sleep(_POLL_S)


def _fault(swap: dict[str, Any]) -> str:
    fault = swap.get("fault") or {}
    return f"step {fault.get('step')}, rank {fault.get('rank')}: {fault.get('error')}"
