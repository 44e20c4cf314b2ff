"""Serves a world's exports from a policy's class."""

import io
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from componentize_py_types import Err  # type: ignore[import-not-found]
from wit_world.imports import log  # type: ignore[import-not-found]

from . import _config
from ._bucketing import Plan
from ._model import Model
from ._reduction import Bucket, Recipe
from ._step import record


class _LogStream(io.TextIOBase):
    """Stands in for stdout or stderr, which would trap."""

    def __init__(self, write_line: Callable[[str], None]) -> None:
        self._write_line = write_line
        self._open_line = ""

    def write(self, text: str) -> int:
        *lines, self._open_line = (self._open_line + text).split("\n")
        for line in lines:
            self._write_line(line)
        return len(text)

    def flush(self) -> None:
        if self._open_line:
            self.write("\n")


def _guarded(work: Callable[[], None]) -> None:
    """Turns an exception, which would be a bare trap, into an error with its place in the policy's source."""
    sys.stdout, sys.stderr = streams = _LogStream(log.info), _LogStream(log.warn)
    try:
        work()
    except BaseException as error:
        raise Err(_explain(error)) from None
    finally:
        for stream in streams:
            stream.flush()


def _explain(error: BaseException) -> str:
    # Formatting a traceback would read the source files, which traps.
    places = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") != __package__ and frame.f_code.co_filename.endswith(".py")
    ]
    cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return f"{cause} (at {', from '.join(reversed(places[-3:]))})" if places else cause


def _configuration(policy_class: type) -> Any:
    # This runs during the build, so that a field of the wrong type fails there.
    schema = _config.describe(policy_class)
    schema_text = json.dumps(schema, allow_nan=False)

    class Configuration:
        policy: Any = None

        def schema(self) -> str:
            return schema_text

        def configure(self, config: str) -> None:
            def start() -> None:
                Configuration.policy = policy_class(**_config.read(schema, config))

            _guarded(start)

    return Configuration


def bucketing_exports(policy_class: type) -> dict[str, type]:
    configuration = _configuration(policy_class)

    class Planner:
        def plan(self, model: Any, out: Any) -> None:
            _guarded(lambda: configuration.policy.plan(Model(model), Plan(out)))

    return {"Configuration": configuration, "Planner": Planner}


def reduction_exports(policy_class: type) -> dict[str, type]:
    configuration = _configuration(policy_class)

    def write_all(model: Model, buckets: Any, out: Any) -> None:
        members = (buckets.parameters(bucket) for bucket in range(buckets.count()))
        planned = [Bucket([model.parameters[position] for position in positions]) for positions in members]
        for index, recipe in enumerate(configuration.policy.recipes(model, planned)):
            _write_recipe(recipe, out)
            # The host refuses a recipe without a bucket, and says how many it expected.
            if index < len(planned):
                _write_programs(recipe, planned[index], out)
        if (steps := configuration.policy.call_again_after()) is not None:
            Plan(out).call_again_after(steps)

    class Reducer:
        def write_recipes(self, model: Any, buckets: Any, out: Any) -> None:
            _guarded(lambda: write_all(Model(model), buckets, out))

    return {"Configuration": configuration, "Reducer": Reducer}


def _write_recipe(recipe: Recipe, out: Any) -> None:
    # The bindings trap on a value of the wrong type, and say nothing of it.
    out.add_recipe()
    out.set_total(str(recipe.total))
    out.set_predivide(float(recipe.predivide))
    if recipe.accumulate_f32 is not None:
        out.set_accumulate_f32(bool(recipe.accumulate_f32))
    if recipe.wire is not None:
        out.set_wire(str(recipe.wire))
    if recipe.sparse is not None:
        out.set_sparse(str(recipe.sparse))
    if recipe.sparse_bits is not None:
        out.set_sparse_bits(int(recipe.sparse_bits))


def _write_programs(recipe: Recipe, bucket: Bucket, out: Any) -> None:
    if recipe.program is None:
        return
    for parameter in bucket.parameters:
        if program := record(parameter, recipe.program):
            out.add_program(parameter.position, str(recipe.fallback))
            for operation in program.operations:
                out.add_operation(operation.name, list(operation.inputs), list(operation.numbers), operation.label)
