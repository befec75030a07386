"""The fields in which vLLM's and llama.cpp's clients ask for a format."""

import json
from typing import Annotated, Any, ClassVar

import pydantic_core
from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from briskgate.chat.reading import JsonSchema, schema_text
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import GivenGrammar, Output
from briskgate.validation import Schema

MAX_GRAMMAR_CHARACTERS = 50_000
MAX_CHOICE_COUNT = 4096


def _from_text(given: object) -> object:
    return pydantic_core.from_json(given, allow_inf_nan=False) if isinstance(given, str) else given


SchemaOrText = Annotated[
    JsonSchema, BeforeValidator(_from_text, json_schema_input_type=str | dict[str, Any])
]
Source = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]
Choices = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(min_length=1, max_length=MAX_CHOICE_COUNT, fail_fast=True),
]


class StructuredOutputs(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"structural_tag": [], "whitespace_pattern": []}

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source = ""
    choice: Choices | None = None
    grammar: Source = ""


class GuidedFields(Schema):
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText | None = None
    guided_regex: Source = ""
    guided_choice: Choices | None = None
    guided_grammar: Source = ""
    json_schema: SchemaOrText | None = None
    grammar: Source = ""

    def _with_guidance(self, output: Output) -> Output:
        given: list[tuple[str, Any, Any]] = [
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("grammar", "grammar", self.grammar),
        ]
        if own := self.structured_outputs:
            given += [
                ("structured_outputs.json", "json", own.json_),
                (
                    "structured_outputs.json_object",
                    "json",
                    {"type": "object"} if own.json_object else None,
                ),
                ("structured_outputs.regex", "regex", own.regex),
                ("structured_outputs.choice", "choice", own.choice),
                ("structured_outputs.grammar", "grammar", own.grammar),
            ]
        for field, kind, value in given:
            if value in (None, ""):
                continue
            if output.has_format:
                raise InvalidRequestError(
                    f"Give {output.schema_field} or {field}, not both.", param=field
                )
            if kind == "json":
                output = replace(output, schema=schema_text(value), schema_field=field)
            else:
                output = replace(
                    output, grammar=GivenGrammar(kind, json.dumps(value)), schema_field=field
                )
        return output
