"""Rules for arguments that are written as tags, or as in Python."""

import json
from typing import Any

from briskgate.gateway.prompt.structure.json_rules import (
    EntangledSchemaError,
    JsonRules,
    Member,
    Schema,
    is_plain_object,
)
from briskgate.gateway.prompt.structure.lark import Lark, text
from briskgate.gateway.prompt.structure.syntax import KeywordSyntax

# For each key, the types that its value may have if it is written bare, or None if it is JSON.
BareTypes = dict[str, frozenset[str] | None]

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(TYPE_NAMES.values())
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not"}
SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"
MOST_NESTING = 4


class KeywordRules:
    """For one tool. A value is JSON, but a string may be bare or in single quotes, and a constant
    may be Python's. If it must match its schema, a string that has limits is JSON too."""

    def __init__(
        self, lark: Lark, values: JsonRules, syntax: KeywordSyntax, *, must_match: bool
    ) -> None:
        self.bare_types: BareTypes = {}
        self._lark = lark
        self._values = values
        self._syntax = syntax
        self._must_match = must_match

    def arguments(self, root: Schema) -> str:
        """Raises EntangledSchemaError for a schema that is more than a list of properties."""
        schema: Schema = {"properties": {}} | self._values.resolved(root)
        if not is_plain_object(schema):
            raise EntangledSchemaError
        opening = self._lark.literal(self._syntax.key_opening)
        assign = self._lark.literal(self._syntax.assign)
        required = schema.get("required", [])
        members = []
        for name, each in schema["properties"].items():
            if each is not False:
                value, self.bare_types[name] = self._value(each)
                members.append(Member(f"{opening} {text(name)} {assign} {value}", name in required))
        other = ""
        if schema.get("additionalProperties", True) is not False:
            listed = " | ".join(filter(None, map(text, schema["properties"])))
            key = self._lark.terminal(f"{ANY_KEY} & ~({listed})" if listed else ANY_KEY)
            value, self.bare_types[""] = self._value(schema.get("additionalProperties", True))
            other = f"{opening} {key} {assign} {value}"
        return self._values.in_any_order(members, self._lark.literal(self._syntax.joiner), other)

    def _value(self, given: object) -> tuple[str, frozenset[str] | None]:
        lark = self._lark
        syntax = self._syntax
        branches = self._branches(given, MOST_NESTING)
        types = frozenset[str]().union(*map(_types, branches))
        listed = _listed(branches)
        closing = lark.literal(syntax.value_closing)
        has_limits = any(branch.keys() & STRING_LIMITS for branch in branches)
        may_be_loose = "string" in types and not (self._must_match and has_limits)
        if may_be_loose and not syntax.quote:
            if listed is None:
                return lark.any_text_until(syntax.value_closing), types
            spelled = (v if isinstance(v, str) else json.dumps(v) for v in listed)
            return lark.rule(" | ".join(f"{text(each)} {closing}" for each in spelled)), types

        choices = [self._values.value(given)]
        for name, constant in PYTHON_CONSTANTS.items():
            is_listed = listed is None or any(each is constant for each in listed)
            if TYPE_NAMES[type(constant)] in types and is_listed and not has_limits:
                choices.append(text(name))
        if may_be_loose and syntax.quote == "'":
            if listed is None:
                choices.append(lark.terminal(SINGLE_QUOTED))
            strings = (each for each in listed or () if isinstance(each, str))
            choices += [text(f"'{each}'") for each in strings if not {"'", "\\"} & set(each)]
        return lark.rule(f"({' | '.join(choices)}) {closing}"), None

    def _branches(self, given: object, depth: int) -> list[Schema]:
        schema = self._values.resolved(given)
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and depth:
            return [b for each in schema["anyOf"] for b in self._branches(each, depth - 1)]
        # What is left of a union or a reference cannot be judged here, and so counts as a limit.
        return [schema | {"allOf": []} if schema.keys() & {"anyOf", "$ref"} else schema]


def _listed(branches: list[Schema]) -> list[Any] | None:
    """Every value that they admit, if they list them."""
    values = []
    for branch in branches:
        if "const" in branch:
            values.append(branch["const"])
        elif isinstance(branch.get("enum"), list):
            values += branch["enum"]
        elif branch.get("type") == "null":
            values.append(None)
        else:
            return None
    return values or None


def _types(schema: Schema) -> frozenset[str]:
    if listed := _listed([schema]):
        return frozenset(TYPE_NAMES[type(each)] for each in listed)
    if not (kinds := schema.get("type")):
        return frozenset({"object"}) if "properties" in schema else ANY_TYPE
    names = frozenset(map(str, kinds if isinstance(kinds, list) else [kinds]))
    return names | {"integer"} if "number" in names else names
