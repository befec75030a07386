"""Tools' schemas, in the part of JSON Schema that these formats' templates can show.

They show a reference or a union as a value of no type, and that is how pydantic writes every
nested model and optional field. The grammar still follows the schema as it was given.
"""

import json

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.structure.json_rules import DEFINITIONS

INLINED_CHARACTERS = 20_000  # for one tool, since references can multiply a schema without limit
DEEPEST_REFERENCE = 8


def declared(tool: Json) -> Json:
    function = tool["function"]
    parameters = _Inliner(function["parameters"]).shown(function["parameters"], ())
    return tool | {"function": function | {"parameters": parameters}}


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._room = INLINED_CHARACTERS
        self._targets = {
            f"#/{key}/{name}": schema
            for key in DEFINITIONS
            if isinstance(root.get(key), dict)
            for name, schema in root[key].items()
            if isinstance(schema, dict)
        }

    def shown(self, given: object, within: tuple[str, ...]) -> object:
        """`within` has the references that led here."""
        if not isinstance(given, dict):
            return given
        schema = dict(given)
        pointer = str(schema.get("$ref"))
        has_room = self._room > 0 and len(within) < DEEPEST_REFERENCE
        if pointer in self._targets and pointer not in within and has_room:
            del schema["$ref"]
            self._room -= len(json.dumps(self._targets[pointer]))
            return self.shown(self._targets[pointer] | schema, (*within, pointer))
        match schema.get("anyOf"):
            case [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)]:
                del schema["anyOf"]
                return self.shown(one | schema | {"nullable": True}, within)
        match schema.get("type"):
            case [str(kind), "null"] | ["null", str(kind)]:
                schema |= {"type": kind, "nullable": True}
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {k: self.shown(v, within) for k, v in properties.items()}
        if "items" in schema:
            schema["items"] = self.shown(schema["items"], within)
        # gpt-oss's template adds such a default to a string, and so fails for any other type.
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
        return schema
