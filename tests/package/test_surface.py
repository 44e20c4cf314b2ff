"""Pins what users' programs and scripts may rely on. A line of the fixture may be added, but never changed or removed.

The Rust crate pins its own, and a Rust policy has its own copy of the SDK. To write the fixture anew, run this file.
"""

import argparse
import ast
import dataclasses
import hashlib
import inspect
import json
import re
from pathlib import Path

import bucketline
from bucketline._cli import main
from bucketline._ddp import plan
from bucketline._fsdp.handle import Handle

ROOT = Path(__file__).parents[2]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "surface.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def python():
    for name in bucketline.__all__:
        value = getattr(bucketline, name)
        yield f"python {name}{signature(value) if callable(value) else ''}"
        for member, inner in vars(value).items() if isinstance(value, type) else ():
            if not member.startswith("_"):
                yield f"python {name}.{member}{signature(inner) if callable(inner) else ''}"
    for member, inner in vars(Handle).items():
        if not member.startswith("_"):
            yield f"python attach(): {member}{signature(inner) if callable(inner) else ''}"
    for kind in (plan.Plan, plan.Bucket):
        yield from (f"python plan(): {kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    # By their names alone, since importing them would import their trainers.
    yield from (f"python module {path.stem}" for path in Path(bucketline.__file__).parent.glob("[!_]*.py"))


def python_sdk():
    """From its source, since it is not on the path."""
    folder = Path(bucketline.__file__).parent / "_authoring" / "kit" / "python" / "bucketline_policy"
    statements = [node for path in folder.glob("*.py") for node in ast.parse(path.read_text()).body]
    [names] = [ast.literal_eval(node.value) for node in statements if ast.unparse(node).startswith("__all__")]
    yield from (f"sdk {name}" for name in names)
    for kind in (node for node in statements if isinstance(node, ast.ClassDef) and node.name in names):
        fields = [node.target.id for node in kind.body if isinstance(node, ast.AnnAssign)]
        fields += re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", ast.unparse(kind))
        yield from (f"sdk {kind.name}.{field}" for field in fields)
        for method in (node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"):
            is_property = "property" in map(ast.unparse, method.decorator_list)
            arguments = "" if is_property else f"({', '.join(each.arg for each in method.args.args)})"
            yield f"sdk {kind.name}.{method.name}{arguments}"


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from commands(inner)
        else:
            yield from (f"command {parser.prog} {name}" for name in action.option_strings or [action.dest.upper()])


def http():
    description = json.loads((ROOT / "host" / "dashboard" / "src" / "routes" / "openapi.json").read_text())
    for path, methods in description["paths"].items():
        yield from (f"http {method.upper()} {path}" for method in methods if method != "parameters")
    yield from (
        f"http ?{each['name']}" for each in description["components"]["parameters"].values() if each["in"] == "query"
    )
    events = description["paths"]["/api/v1/models/{number}/events"]["get"]["summary"].partition(": ")[2]
    yield from (f"http event {name}" for name in re.split(", | or | and ", events))
    for name, schema in description["components"]["schemas"].items():
        yield from (f"http {name}.{field}" for field in schema.get("properties", ()))


def wit():
    for path in (ROOT / "wit").glob("*/*.wit"):
        declarations = re.sub(r"//.*|\s", "", path.read_text())
        yield f"wit {path.relative_to(ROOT / 'wit')} {hashlib.sha256(declarations.encode()).hexdigest()[:16]}"


def variables():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    yield from (f"variable {name}" for name in re.findall(r"BUCKETLINE_[A-Z_]+", manual))


def surface():
    return sorted({*python(), *python_sdk(), *commands(main._parser()), *http(), *wit(), *variables()})


def test_the_surface_is_as_pinned():
    assert surface() == FIXTURE.read_text().splitlines()


if __name__ == "__main__":
    FIXTURE.write_text("\n".join(surface()) + "\n")
