"""Rules for JSON whose properties come in any order, each at most once.

llguidance holds them to the schema's order, so a model that skips ahead can never go back for an
optional one. Objects, and what leads to them, are spelled out here. The rest is left to it.
"""

import json
import re
from typing import Any, NamedTuple

from briskgate.gateway.prompt.structure.lark import Lark, text
from briskgate.gateway.prompt.structure.schemas import as_rule

Schema = dict[str, Any]

MAX_MEMBERS = 64  # a rule's parameter has a bit for each
MAX_COUNTED_ITEMS = 1000
DEFINITIONS = ("$defs", "definitions")
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
# Any other keyword, such as `title` or a vendor's `x-order`, admits every value.
CONSTRAINTS = {
    *OBJECT_KEYWORDS,
    *ARRAY_KEYWORDS,
    *("$ref", "$dynamicRef", "$recursiveRef", "const", "enum"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
    *("contains", "minContains", "maxContains"),
    *("patternProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
REFERENCE = re.compile(r'"\$ref": "(.*?)"')
JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\nt])*"/'


class EntangledSchemaError(Exception):
    """It refers into itself in a way that does not survive taking it apart."""


class Member(NamedTuple):
    rule: str  # its key and its value
    is_required: bool


class JsonRules:
    """For one tool's schema. Its methods return a rule's name, or a body that needs no brackets."""

    def __init__(self, lark: Lark, root: Schema, *, is_lenient: bool) -> None:
        self._lark = lark
        self._root = root
        self._is_lenient = is_lenient
        self._definitions = {key: root[key] for key in DEFINITIONS if key in root}
        self._referred: dict[str, str] = {}  # the rule of each reference

    def value(self, given: object) -> str:
        schema = essentials(given)
        if schema.keys() == {"$ref"}:
            return self._reference(schema["$ref"])
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            return self._lark.rule(" | ".join(map(self.value, schema["anyOf"])))
        if isinstance(kinds := schema.get("type"), list) and {"object", "array"} & set(
            map(str, kinds)
        ):
            return self._lark.rule(" | ".join(self.value(schema | {"type": k}) for k in kinds))
        if is_plain_object(schema) and schema["properties"]:
            return self._object(schema)
        if _is_plain_array(schema):
            return self._array(schema)
        return self._leaf(schema)

    def resolved(self, given: object) -> Schema:
        """What a schema that is only a reference stands for."""
        schema = essentials(given)
        is_reference = "$ref" in schema and schema.keys() <= {"$ref", "type"}
        if not is_reference:
            return schema
        target = self._target(schema.pop("$ref"))
        return essentials(target) | schema

    def in_any_order(self, members: list[Member], joiner: str, other: str = "") -> str:
        """`other` is a member that may come any number of times."""
        if not (members or other):
            return ""
        members = sorted(members, key=lambda member: not member.is_required)
        required = sum(member.is_required for member in members)
        if not members:
            return f"({other} ({joiner} {other})*)?"
        # The parameter has a bit set for each member that has been written.
        one = self._lark.new_name()
        rest = self._lark.new_name()
        choices = [
            f"{member.rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        ]
        choices += [f"{other} {rest}::_"] if other else []
        may_end = f" %if is_ones([0:{required}])" if required else ""
        may_go_on = "" if other else f" %if not(is_ones([0:{len(members)}]))"
        self._lark.lines.append(f"{one}::_ : {' | '.join(choices)}")
        self._lark.lines.append(f'{rest}::_ : ""{may_end} | {joiner} {one}::_{may_go_on}')
        first = self._lark.rule(f"{one}::0x0")
        return first if required else f"{first}?"

    def _object(self, schema: Schema) -> str:
        keys = {name: json.dumps(name, ensure_ascii=False) for name in schema["properties"]}
        required = schema.get("required", [])
        members = [
            Member(f"{text(keys[name] + ': ')} {self.value(each)}", name in required)
            for name, each in schema["properties"].items()
            if each is not False
        ]
        other = ""
        if (others := schema.get("additionalProperties", True)) is not False:
            unlisted = self._lark.terminal(
                f"{JSON_KEY} & ~({' | '.join(map(text, keys.values()))})"
            )
            other = f'{unlisted} ": " {self.value(others)}'
        return self._lark.rule(f'"{{" {self.in_any_order(members, text(", "), other)} "}}"')

    def _array(self, schema: Schema, comma: str = ", ") -> str:
        item = self.value(schema["items"])
        least = schema.get("minItems", 0)
        most = schema["maxItems"] - 1 if "maxItems" in schema else None
        more = f"({text(comma)} {item}){{{max(least - 1, 0)},{'' if most is None else most}}}"
        items = item if most == 0 else f"{item} {more}"
        return self._lark.rule(f'"[" ({items}){"" if least else "?"} "]"')

    def _reference(self, pointer: object) -> str:
        target = self._target(pointer)
        if str(pointer) not in self._referred:
            name = self._referred[str(pointer)] = self._lark.new_name()
            self._lark.lines.append(f"{name}: {self.value(target)}")
        return self._referred[str(pointer)]

    def _target(self, pointer: object) -> object:
        if not (isinstance(pointer, str) and (pointer == "#" or pointer.startswith("#/"))):
            raise EntangledSchemaError
        target: Any = self._root
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if not (isinstance(target, dict) and key in target):
                raise EntangledSchemaError
            target = target[key]
        return target

    def _leaf(self, schema: Schema) -> str:
        if pointers := REFERENCE.findall(json.dumps(schema)):
            pointers += REFERENCE.findall(json.dumps(self._definitions))
            if not all(pointer.startswith(("#/$defs/", "#/definitions/")) for pointer in pointers):
                raise EntangledSchemaError
            schema = schema | self._definitions
        return self._lark.rule(as_rule(schema, is_lenient=self._is_lenient))


def essentials(schema: object) -> Schema:
    """The keywords that bear on which values it admits."""
    if schema is True:
        return {}
    if not isinstance(schema, dict) or "$id" in schema:
        raise EntangledSchemaError
    return {keyword: value for keyword, value in schema.items() if keyword in CONSTRAINTS}


def is_plain_object(schema: Schema) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.keys() <= OBJECT_KEYWORDS
        and schema.get("type", "object") == "object"
        and isinstance(properties, dict)
        and len(properties) <= MAX_MEMBERS
        and isinstance(required, list)
        and all(isinstance(n, str) and properties.get(n, False) is not False for n in required)
    )


def _is_plain_array(schema: Schema) -> bool:
    """And one that may hold objects."""
    least = schema.get("minItems", 0)
    most = schema.get("maxItems", MAX_COUNTED_ITEMS)
    return (
        schema.keys() <= ARRAY_KEYWORDS
        and schema.get("type") == "array"
        and isinstance(items := schema.get("items"), dict)
        and not items.keys().isdisjoint({"properties", "$ref", "anyOf", "items"})
        and type(least) is type(most) is int
        and 0 <= least <= most <= MAX_COUNTED_ITEMS
        and most > 0
    )
