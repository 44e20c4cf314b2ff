"""The Python SDK's config, which needs no sandbox."""

import importlib
import json
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pytest

from python_sdk import import_sdk


@pytest.fixture(scope="module")
def sdk():
    return importlib.import_module("._config", import_sdk().__name__)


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
        ({"count": True}, "`count`: expected integer, not true"),
        ({"count": 1.5}, "`count`: expected integer, not 1.5"),
        ({"count": None}, "`count`: expected integer, not null"),
        ({"count": 1, "wire": "нет"}, '`wire`: expected "half" or "full" or null, not "нет"'),
        ({"count": 1, "caps": {"a": [1, "2"]}}, "`caps.a[1]`: expected number"),
    ],
)
def test_a_wrong_config_names_its_key(sdk, config, expected):
    with pytest.raises(ValueError) as error:
        sdk.read(sdk.describe(Everything), json.dumps(config))
    assert expected in str(error.value)


@pytest.fixture
def sizes(sdk):
    @dataclass
    class Sizes:
        cap: sdk.Size | None = None
        caps: list[sdk.Size] = field(default_factory=lambda: [sdk.Size.mib(0.5)])

    return sdk.describe(Sizes)


def test_a_size_is_described_as_in_rust(sizes):
    assert sizes["properties"] == {
        "cap": {"type": ["number", "string", "null"], "minimum": 0, "default": None},
        "caps": {"type": "array", "items": {"type": ["number", "string"], "minimum": 0}, "default": [0.5]},
    }


def test_a_size_has_many_spellings(sdk, sizes):
    caps = [25, 25.0, "25", "25MB", " 25 mib ", "25\xa0MiB", "25\u2009M", "25600k", ".5G", "300 bytes", 0.001, 1e-7]
    config = sdk.read(sizes, json.dumps({"cap": None, "caps": caps}))
    assert config["cap"] is None
    assert [cap.bytes for cap in config["caps"]] == [25 << 20] * 8 + [512 << 20, 300, 1048, 0]


@pytest.mark.parametrize("size", [-1, "-1MB", "NaN", "inf MB", "1e999", "25 parsecs", "1,5 MB", "MB", "", True, [1]])
def test_a_bad_size_is_refused_with_its_key(sdk, sizes, size):
    with pytest.raises(ValueError, match="`cap`: expected a size"):
        sdk.read(sizes, json.dumps({"cap": size}))


def test_a_class_that_json_cannot_describe_is_refused(sdk):
    @dataclass
    class WithSet:
        names: set[str]

    with pytest.raises(TypeError, match="`names` cannot be a set"):
        sdk.describe(WithSet)
    with pytest.raises(TypeError, match="put @dataclass above"):
        sdk.describe(object)
