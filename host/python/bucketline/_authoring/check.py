"""`policy check`: runs a policy without a job."""

import argparse
import json
from typing import Any

from .. import _native
from .._support.command import UserError
from .config import read_config
from .samples import read_model
from .text import compact, config_keys, counted, say, say_table, size


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config, arguments.set)
    parameters = read_model(arguments.model)
    try:
        answer = _native.check_policy(arguments.file, json.dumps(config), json.dumps(parameters), arguments.ranks)
    except (RuntimeError, UnicodeError) as error:
        raise UserError(str(error)) from None
    report = json.loads(answer)
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0

    policy, buckets = report["policy"], report["plan"]["buckets"]
    say(f"{policy['name']}: a valid {policy['world']} policy of {size(policy['bytes'])}, SHA-256 {policy['sha256']}")
    _say_schema(policy["config_schema"], config)
    if report["log"]:
        say("\nLog")
        say_table([(line["level"], line["text"]) for line in report["log"]], indent="  ")
    job = f"{counted(len(parameters), 'parameter')} on {counted(arguments.ranks, 'rank')}"
    say(f"\nPlan for {arguments.model} ({job}): {counted(len(buckets), 'bucket')}")
    rows = [
        (number, size(bucket["bytes"]), bucket["dtype"], bucket["layout"], _recipe(bucket, policy), _names(bucket))
        for number, bucket in enumerate(buckets)
    ]
    say_table([("bucket", "size", "type", "layout", "recipe", "parameters"), *rows], indent="  ")
    if report["trial"]:
        _say_trial(report["trial"])
    return 0


def _say_trial(trial: dict[str, Any]) -> None:
    job = f"{counted(trial['parameters'], 'parameter')} on {counted(trial['ranks'], 'rank')}"
    say(f"\nSeeded gradients ({job}, {trial['steps']} steps)")
    sent = f"{size(trial['bytes_sent'])}, where the mean sends {size(trial['bytes_sent_under_mean'])}"
    errors = f"{trial['last_step_error']:.2%} in the last step, {trial['summed_error']:.2%} in the sum of all"
    say_table([("a rank sends", sent), ("relative error", errors)], indent="  ")


def _say_schema(schema: dict[str, Any], config: dict[str, Any]) -> None:
    keys = config_keys(schema)
    if not keys:
        takes_none = schema.get("additionalProperties") is False and "patternProperties" not in schema
        say("\nConfig: no keys" if takes_none else f"\nConfig schema: {compact(schema)}")
        return
    rows = [("key", "type", "default", "given", "meaning")]
    for key, described in keys.items():
        facts = described if isinstance(described, dict) else {}
        default = compact(facts["default"]) if "default" in facts else ""
        given = compact(config[key]) if key in config else ""
        rows.append((key, _type(facts), default, given, str(facts.get("description", ""))))
    say("\nConfig")
    say_table(rows, indent="  ")


def _type(facts: dict[str, Any]) -> str:
    if isinstance(choices := facts.get("enum"), list):
        return " or ".join(map(compact, choices))
    names = facts.get("type", "")
    return " or ".join(map(str, names if isinstance(names, list) else [names]))


def _recipe(bucket: dict[str, Any], policy: dict[str, Any]) -> str:
    recipe = bucket["recipe"]
    if recipe["custom"]:
        return f"{'programs' if policy['world'] == 'reduction' else 'custom'}, else {recipe['custom']}"
    parts = [recipe["total"]]
    if recipe["wire"]:
        parts.append(f"{recipe['wire']} on the wire")
    if not recipe["accumulate_f32"]:
        parts.append("no f32 accumulation")
    if recipe["predivide"] != 1:
        parts.append(f"pre-divided by {recipe['predivide']:g}")
    if recipe["sparse_bits"]:
        parts.append(f"{recipe['sparse_bits']} bits a value")
    if recipe["sparse"]:
        parts.append(recipe["sparse"])
    return ", ".join(parts)


def _names(bucket: dict[str, Any]) -> str:
    names = bucket["parameters"]
    return ", ".join(names if len(names) <= 3 else [names[0], f"{len(names) - 2} more", names[-1]])
