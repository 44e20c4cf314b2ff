"""The Python SDK's config, which needs no sandbox."""

import json
import runpy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest

from bucketline._authoring.layout import PYTHON_SDK


@pytest.fixture(scope="module")
def sdk():
    # Its package imports the bindings, which exist only inside a component.
    return SimpleNamespace(**runpy.run_path(str(PYTHON_SDK / "_config.py")))


@dataclass
class Everything:
    """All kinds of key."""

    count: Annotated[int, "How many."]
    ratio: float = 0.5
    wire: Literal["half", "full"] | None = None
    caps: dict[str, list[float]] = field(default_factory=dict)
    seen: set = field(init=False, default_factory=set)


def test_the_schema_lists_the_keys_and_not_the_state(sdk):
    schema = sdk.describe(Everything)
    assert (schema["description"], schema["required"]) == ("All kinds of key.", ["count"])
    assert schema["properties"] == {
        "count": {"type": "integer", "description": "How many."},
        "ratio": {"type": "number", "default": 0.5},
        "wire": {"type": ["string", "null"], "enum": ["half", "full", None], "default": None},
        "caps": {
            "type": "object",
            "additionalProperties": {"type": "array", "items": {"type": "number"}},
            "default": {},
        },
    }


def test_numbers_take_the_declared_type(sdk):
    config = sdk.read(sdk.describe(Everything), '{"count": 2.0, "ratio": 1, "wire": null, "caps": {"a": [3]}}')
    assert repr(config) == "{'count': 2, 'ratio': 1.0, 'wire': None, 'caps': {'a': [3.0]}}"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "`count` is missing"),
        ({"cuont": 1}, "unknown key `cuont`; did you mean `count`?"),
        ({"count": 1, "seen": []}, "unknown key `seen`"),
        ({"count": True}, "`count`: expected integer, not true"),
        ({"count": 1.5}, "`count`: expected integer, not 1.5"),
        ({"count": None}, "`count`: expected integer, not null"),
        ({"count": 1, "wire": "none"}, '`wire`: expected "half" or "full" or null'),
        ({"count": 1, "caps": {"a": [1, "2"]}}, "`caps.a[1]`: expected number"),
    ],
)
def test_a_wrong_config_names_its_key(sdk, config, expected):
    with pytest.raises(ValueError) as error:
        sdk.read(sdk.describe(Everything), json.dumps(config))
    assert expected in str(error.value)


def test_a_class_that_json_cannot_describe_is_refused(sdk):
    @dataclass
    class WithSet:
        names: set[str]

    with pytest.raises(TypeError, match="`names` cannot be a set"):
        sdk.describe(WithSet)
    with pytest.raises(TypeError, match="put @dataclass above"):
        sdk.describe(object)
