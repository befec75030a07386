"""JSON output, as requests ask for it."""

from typing import Any, Literal, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from briskgate.chat.reading import JsonSchema, schema_text
from briskgate.gateway.request import Output
from briskgate.validation import Options, Schema


class NamedSchema(Schema):
    """It is enforced whether or not `strict` is set."""

    name: str = "response"
    description: str | None = None
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormatOption(Schema):
    """Chat's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and (
            not self.json_schema or self.json_schema.schema_ is None
        ):
            raise ValueError("json_schema.schema is missing")
        return self

    def to_output(self, output: Output) -> Output:
        return _with_format(output, self.type, self.json_schema, "response_format")


class TextFormatOption(NamedSchema, Options):
    """The same in Responses' `text.format`, where it is flat."""

    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("schema is missing")
        return self

    def to_output(self, output: Output) -> Output:
        return _with_format(output, self.type, self, "text.format")

    def echo(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(
            by_alias=True, exclude=set() if self.description else {"description"}
        )


def _with_format(output: Output, kind: str, named: NamedSchema | None, field: str) -> Output:
    if kind == "json_schema" and named:
        schema = schema_text(named.schema_ or {})
        return replace(
            output,
            schema=schema,
            schema_field=field,
            is_strict=named.strict,
            schema_name=named.name,
            schema_description=named.description,
        )
    if kind == "json_object":
        return replace(output, schema=schema_text({"type": "object"}), schema_field=field)
    return output
