"""Arguments as Gemma 4 writes them: JSON with bare keys, no spaces, and each string unescaped
between two of a control token."""

import json
import re

from llguidance import regex_to_lark

from briskgate.gateway.prompt.structure.json_rules import (
    ARRAY_KEYWORDS,
    MAX_COUNTED_ITEMS,
    OBJECT_KEYWORDS,
    JsonRules,
    Member,
    Schema,
    essentials,
    is_plain_object,
)
from briskgate.gateway.prompt.structure.lark import Lark, text

BARE_KEY = r'[^\s:,{}\[\]"][^:,{}\[\]"\n]*'
ANY_TEXT = "(?s:.*)"
INNER_ANCHOR = re.compile(r"(?<![\[\\])\^|(?<!\\)\$")
TYPES = ("string", "number", "boolean", "null", "array", "object")
NATIVE = {*OBJECT_KEYWORDS, *ARRAY_KEYWORDS, "pattern", "minLength", "maxLength"}
NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# llguidance enforces these, but only in JSON.
JSON_ONLY = {"$ref", "allOf", "anyOf", "oneOf", "format", "prefixItems", "patternProperties"}
JSON_ONLY |= {"minProperties", "maxProperties"}


def in_braces(value: object, quote: str) -> str:
    return "".join(quote if part is None else part for part in _parts(value))


def _parts(value: object) -> list[str | None]:
    """None stands for the quote."""
    if isinstance(value, str):
        return [None, value, None]
    if isinstance(value, dict):
        brackets = "{}"
        items = [_key_parts(key) + _parts(each) for key, each in value.items()]
    elif isinstance(value, list):
        brackets = "[]"
        items = list(map(_parts, value))
    else:
        return [json.dumps(value)]
    joined = [part for item in items for part in (",", *item)]
    return [brackets[0], *joined[1:], brackets[1]]


def _key_parts(key: str) -> list[str | None]:
    return [f"{key}:"] if re.fullmatch(BARE_KEY, key) else [None, key, None, ":"]


class BraceRules(JsonRules):
    """If a value must match a schema that these rules cannot spell, it is written as JSON. If it
    need not, it is held to as much of the schema as they can."""

    def __init__(
        self, lark: Lark, root: Schema, quote: str, *, is_strict: bool, must_match: bool
    ) -> None:
        super().__init__(lark, root, is_lenient=not is_strict)
        self._quote = lark.literal(quote)
        self._must_match = must_match
        self._any = ""

    def value(self, given: object) -> str:
        schema = essentials(given)
        if not schema:
            return self._any_value()
        if schema.keys() == {"$ref"}:
            return self._reference(schema["$ref"])
        if schema.keys() == {"anyOf"} and (branches := _list(schema["anyOf"])):
            return self._lark.rule(" | ".join(map(self.value, branches)))
        kinds = schema.get("type", list(TYPES))
        if listed := _listed(schema):
            return self._lark.rule(" | ".join(self._spelled(_parts(each)) for each in listed))
        beyond = schema.keys() - NATIVE - NUMERIC
        if self._must_match and (beyond & JSON_ONLY if self._is_lenient else beyond):
            return self._leaf(schema)
        if schema.keys() & {"const", "enum"}:
            return self._leaf(schema)
        if "properties" not in schema and (nearest := _nearest(schema)):
            return self.value(nearest)
        schema = {key: value for key, value in schema.items() if key not in beyond}
        if "properties" in schema and "type" not in schema:
            kinds = "object"
        rules = [self._typed(schema | {"type": each}) for each in _list(kinds) or [kinds]]
        return self._lark.rule(" | ".join(rules))

    def _typed(self, schema: Schema) -> str:
        def only(keywords: set[str]) -> Schema:
            return {key: value for key, value in schema.items() if key in keywords}

        if schema["type"] == "string":
            return self._string(only({"type", "pattern", "minLength", "maxLength"}))
        if schema["type"] == "object":
            return self._object({"properties": {}} | only(OBJECT_KEYWORDS))
        if schema["type"] == "array":
            return self._array(only(ARRAY_KEYWORDS))
        return self._leaf(only({"type", *NUMERIC}))

    def _any_value(self) -> str:
        if not self._any:
            self._any = self._lark.new_name()
            choices = " | ".join(self._typed({"type": each}) for each in TYPES)
            self._lark.lines.append(f"{self._any}: {choices}")
        return self._any

    def _string(self, schema: Schema) -> str:
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        pattern = _whole_text(schema.get("pattern", ""))
        highest = least if most == "" else most
        if pattern is None or not (type(least) is type(highest) is int and 0 <= least <= highest):
            return self._leaf(schema)
        limits = [f"/{pattern}/"] if pattern else []
        limits += [f"/(?s:.{{{least},{most}}})/"] if least or most != "" else []
        content = self._lark.terminal(" & ".join(limits) or f"/{ANY_TEXT}/")
        return self._lark.rule(f"{self._quote} {content} {self._quote}")

    def _object(self, schema: Schema) -> str:
        if not is_plain_object(schema):
            return self._leaf(schema) if self._must_match else self._typed({"type": "object"})
        required = schema.get("required", [])
        members = [
            Member(f"{self._spelled(_key_parts(name))} {self.value(each)}", name in required)
            for name, each in schema["properties"].items()
            if each is not False
        ]
        other = ""
        if (others := schema.get("additionalProperties", True)) is not False:
            listed = " | ".join(text(f"{name}:") for name in schema["properties"])
            key = self._lark.terminal(f"/{BARE_KEY}:/" + (f" & ~({listed})" if listed else ""))
            other = f"{key} {self.value(others)}"
        return self._lark.rule(f'"{{" {self.in_any_order(members, text(","), other)} "}}"')

    def _array(self, schema: Schema, comma: str = ",") -> str:
        items = schema.get("items", True)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems", MAX_COUNTED_ITEMS)
        are_counts = type(least) is type(most) is int and 0 <= least <= most <= MAX_COUNTED_ITEMS
        if are_counts and most and (items is True or isinstance(items, dict)):
            return super()._array(schema | {"items": items}, comma)
        if self._must_match:
            return self._leaf(schema)
        return super()._array({"items": items if isinstance(items, dict) else True}, comma)

    def _spelled(self, parts: list[str | None]) -> str:
        return " ".join(self._quote if part is None else text(part) for part in parts)


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _listed(schema: Schema) -> list[object]:
    """The values of a schema that is only a list of them, less those of another type."""
    if schema.keys() - {"type"} not in ({"const"}, {"enum"}):
        return []
    values = [schema["const"]] if "const" in schema else _list(schema["enum"])
    kinds = _list(schema.get("type", list(TYPES))) or [schema["type"]]
    return [each for each in values if any(name in kinds for name in _type_names(each))]


def _type_names(value: object) -> tuple[str, ...]:
    if type(value) in (int, float):
        return ("number", "integer") if isinstance(value, int) else ("number",)
    names = {str: "string", bool: "boolean", list: "array", dict: "object"}
    return (names.get(type(value), "null"),)


def _nearest(schema: Schema) -> object:
    """For a schema that combines others, a looser one that these rules can spell."""
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    if "type" in schema:
        return None
    if branches := _list(schema.get("anyOf")) or _list(schema.get("oneOf")):
        return {"anyOf": branches}
    return next(iter(_list(schema.get("allOf"))), None)


def _whole_text(pattern: object) -> str | None:
    """A schema's pattern is searched for, and a grammar's must match all of the text. Every text
    that the result matches holds a match of the pattern. None if that cannot be promised."""
    if not pattern:
        return ""
    if not isinstance(pattern, str):
        return None
    body = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
    if INNER_ANCHOR.search(body):
        return None
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = ANY_TEXT if pattern.endswith(body) else ""
    return f"{before}(?:{regex_to_lark(body, 'dw')}){after}"
