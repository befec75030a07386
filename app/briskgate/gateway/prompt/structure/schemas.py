"""Prepares a JSON Schema for llguidance."""

import json
import re
from itertools import product
from typing import Any, Literal

from briskgate.errors import InvalidRequestError

# One way to write each value: a model that may choose white space can choose it for ever.
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OPEN_BY_CHOICE = {"additionalProperties", "patternProperties", "minProperties"}
LARGEST = 10**15
LARGEST_EXACT = 2**53  # llguidance holds numbers as doubles
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
BEYOND_RUST = re.compile(r"\(\?(<?[=!]|>)|\\[1-9bBkZ]")  # look-around, references and boundaries

Patterns = Literal["all", "possible", "none"]


def prepare(
    schema_json: str, param: str, *, is_arguments: bool = False, patterns: Patterns = "all"
) -> dict[str, Any]:
    """`patterns` says which of them to keep. Unless that is all, nothing is refused."""

    def adjust(schema: dict[str, Any]) -> dict[str, Any]:
        for keyword, why in _inexact_keywords(_ease(schema, patterns=patterns)):
            if patterns == "all":
                message = f"{param}: this {keyword} cannot be enforced, since {why}."
                raise InvalidRequestError(message, param=param, code="invalid_json_schema")
            if keyword != "minProperties":  # it would force a value that the schema forbids
                del schema[keyword]
        return schema

    schema: dict[str, Any] = json.loads(schema_json, object_hook=adjust)
    if '"allOf"' not in schema_json and '"oneOf"' not in schema_json:
        _close_objects(schema, is_arguments=is_arguments)
    return schema


def as_rule(schema: dict[str, Any], *, is_lenient: bool = False) -> str:
    """The body of a Lark rule. If lenient, keywords that llguidance lacks are ignored."""
    return "%json " + json.dumps(schema | {"x-guidance": STYLE | {"lenient": is_lenient}})


def _ease(schema: dict[str, Any], *, patterns: Patterns) -> dict[str, Any]:
    """Narrow the bounds that llguidance refuses or gets wrong, which admits no invalid value."""
    pattern = schema.get("pattern") if patterns != "all" else None
    if isinstance(pattern, str) and (patterns == "none" or BEYOND_RUST.search(pattern)):
        del schema["pattern"]
    numbers = {key: value for key, value in schema.items() if type(value) in (int, float)}
    for low, high in product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if numbers.get(low, 0) < -LARGEST:
            schema[low] = -LARGEST
        if numbers.get(high, 0) > LARGEST:
            schema[high] = LARGEST
        if low in numbers and high in numbers and 0 < numbers[high] - numbers[low] < 1:
            margin = (numbers[high] - numbers[low]) / 1000  # it would allow the bound itself
            for key, inclusive, sign in ((low, "minimum", 1), (high, "maximum", -1)):
                if key != inclusive and inclusive not in numbers and key in schema:
                    schema[inclusive] = schema.pop(key) + sign * margin
    return schema


def _inexact_keywords(schema: dict[str, Any]) -> list[tuple[str, str]]:
    """Those that llguidance takes, though a reply could then break them. Each has its reason."""
    # In a map of properties, these are only names, and their values are objects.
    keys = ["const", *(key for key in ("enum", *BOUNDS) if not isinstance(schema.get(key), dict))]
    rounded = (key for key in keys if _is_rounded(schema.get(key)))
    found = [(key, "it has an integer beyond 2^53") for key in rounded]
    least = schema.get("minProperties")
    required = schema.get("required")
    has_unlisted = schema.get("additionalProperties") is not False or "patternProperties" in schema
    named = len(required) if isinstance(required, list) else 0
    if has_unlisted and type(least) is int and least > named + 1:
        found.append(("minProperties", "an unlisted name could be written twice"))
    return found


def _is_rounded(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > LARGEST_EXACT


def _close_objects(schema: Any, *, is_arguments: bool = False) -> None:
    """Allow only the properties that are listed, or a small model invents more without end.

    That never admits an invalid value. Schemas that combine with others are left alone, since
    each may list only its own part.
    """
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    required = schema.get("required", [])
    if properties and schema.keys() & {"anyOf", "$ref"}:
        return
    if (
        isinstance(properties, dict)
        and (properties or is_arguments)
        and isinstance(required, list)
        and not schema.keys() & OPEN_BY_CHOICE
        and all(isinstance(name, str) and name in properties for name in required)
    ):
        schema["additionalProperties"] = False
    children = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs", "definitions", "anyOf", "prefixItems"):
        group = schema.get(key)
        children += (
            group.values() if isinstance(group, dict) else group if isinstance(group, list) else []
        )
    for child in children:
        _close_objects(child)
