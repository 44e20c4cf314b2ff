"""Describes a dataclass as a JSON Schema, and reads a config by that schema."""

import dataclasses
import inspect
import json
import types
import typing
from typing import Any

from ._size import MIB, Size, read_size

Schema = dict[str, Any]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_SIZE_TYPES = ["number", "string"]


def describe(policy: type) -> Schema:
    if not dataclasses.is_dataclass(policy):
        raise TypeError(f"put @dataclass above the class {policy.__name__}; its fields are the config's keys")
    hints = typing.get_type_hints(policy, include_extras=True)
    properties, required = {}, []
    for field in dataclasses.fields(policy):
        if not field.init:
            continue
        properties[field.name] = _describe_type(field.name, hints[field.name])
        if field.default is not dataclasses.MISSING:
            properties[field.name]["default"] = _as_json(field.default)
        elif field.default_factory is not dataclasses.MISSING:
            properties[field.name]["default"] = _as_json(field.default_factory())
        else:
            required.append(field.name)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": policy.__name__,
        "description": inspect.cleandoc(policy.__doc__ or ""),
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _as_json(default: Any) -> Any:
    if isinstance(default, list):
        return [_as_json(item) for item in default]
    if isinstance(default, dict):
        return {key: _as_json(item) for key, item in default.items()}
    return default.bytes / MIB if isinstance(default, Size) else default


def _types(schema: Schema) -> list[str]:
    return schema["type"] if isinstance(schema["type"], list) else [schema["type"]]


def _describe_type(key: str, hint: Any) -> Schema:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        notes = " ".join(note for note in inner[1:] if isinstance(note, str))
        return _describe_type(key, inner[0]) | {"description": notes}
    if hint in (bool, int, float, str):
        return {"type": _JSON_TYPES[hint]}
    if hint is Size:
        return {"type": _SIZE_TYPES, "minimum": 0}
    if origin is typing.Literal and all(isinstance(choice, str) for choice in inner):
        return {"type": "string", "enum": list(inner)}
    if origin is list and inner:
        return {"type": "array", "items": _describe_type(key, inner[0])}
    if origin is dict and inner[:1] == (str,):
        return {"type": "object", "additionalProperties": _describe_type(key, inner[1])}
    if origin in (typing.Union, types.UnionType) and len(inner) == 2 and types.NoneType in inner:
        schema = _describe_type(key, next(option for option in inner if option is not types.NoneType))
        return (
            schema
            | {"type": [*_types(schema), "null"]}
            | ({"enum": [*schema["enum"], None]} if "enum" in schema else {})
        )
    raise TypeError(
        f"the key `{key}` cannot be a {hint}; use bool, int, float, str, Size, a Literal of strings, list[T], "
        "dict[str, T] or T | None, or field(init=False) for state"
    )


def read(schema: Schema, text: str) -> dict[str, Any]:
    """The keys that `text` gives, which the host has checked. Raises a ValueError that names the key at fault."""
    config, keys = json.loads(text), schema["properties"]
    for key in schema["required"]:
        if key not in config:
            raise ValueError(f"the key `{key}` is missing, and has no default")
    return {key: _read_value(key, keys[key], value) for key, value in config.items()}


def _read_value(place: str, schema: Schema, value: Any) -> Any:
    allowed = _types(schema)
    if allowed[:2] == _SIZE_TYPES and value is not None:
        if (size := read_size(value)) is None:
            expected = 'a size of 0 or more, such as 25 (MiB), "25MB" or "1.5 GiB"'
            raise ValueError(f"`{place}`: expected {expected}, not {_quoted(value)}")
        return size
    # JSON has one kind of number.
    if type(value) is int and "number" in allowed:
        value = float(value)
    elif type(value) is float and "integer" in allowed and value.is_integer():
        value = int(value)
    if _JSON_TYPES.get(type(value), "null") not in allowed or value not in schema.get("enum", [value]):
        expected = " or ".join(map(json.dumps, schema["enum"]) if "enum" in schema else allowed)
        raise ValueError(f"`{place}`: expected {expected}, not {_quoted(value)}")
    if isinstance(value, list):
        return [_read_value(f"{place}[{index}]", schema["items"], item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _read_value(f"{place}.{key}", schema["additionalProperties"], item) for key, item in value.items()}
    return value


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
