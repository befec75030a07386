"""The grammar that holds a reply to its JSON format and its tools."""

from typing import NamedTuple

from briskgate.chat.messages import Tool
from briskgate.errors import InvalidRequestError
from briskgate.gateway.prompt.structure.brace_rules import BraceRules
from briskgate.gateway.prompt.structure.given_grammar import as_lark
from briskgate.gateway.prompt.structure.json_rules import (
    DEFINITIONS,
    EntangledSchemaError,
    JsonRules,
    Schema,
)
from briskgate.gateway.prompt.structure.keyword_rules import BareTypes, KeywordRules
from briskgate.gateway.prompt.structure.lark import Lark
from briskgate.gateway.prompt.structure.schemas import Patterns, as_rule, prepare
from briskgate.gateway.prompt.structure.syntax import CallSyntax
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.gateway.request import Output
from briskgate.protocol import Grammar

MAX_CALLS = 16  # in one reply
FORCED_CHARACTERS = 20_000


class Structure(NamedTuple):
    grammar: Grammar
    to_check: dict[str, str]  # each schema as a grammar of its own, by the field that it came from
    syntax: CallSyntax
    tools: dict[str, BareTypes]  # those that it may call
    spelled_tokens: frozenset[int]  # control tokens that are part of the syntax
    quote_token: int | None  # the one of those that is around a string


class _Arguments(NamedTuple):
    rule: str
    to_check: str
    bare_types: BareTypes


def build_structure(
    output: Output,
    tools: list[Tool],
    syntax: CallSyntax,
    tokenizer: Tokenizer,
    answer_heading: str | None = None,
) -> Structure | None:
    """None if the reply is free text.

    `answer_heading` is for a reply that has an outline. That says where the grammar begins, so
    there is no trigger, and the grammar covers the heading of the answer or of the calls.
    """
    names = set(output.callable)
    callable_ = {at: tool for at, tool in enumerate(tools) if tool.name in names}
    if not (callable_ or output.has_format):
        return None
    spelled = "\0".join([answer_heading or "", *(syntax.literals if callable_ else ())])
    markers = {t: id_ for t, id_ in tokenizer.added_tokens.items() if t.strip() and t in spelled}
    lark = Lark(markers)
    to_check = {}
    starts = []
    if output.has_format and not output.must_call:
        body = _format_rule(output)
        to_check[output.schema_field] = f"start: {body}"
        starts.append(f"{lark.literal(answer_heading or '')} {lark.rule(body)}")

    triggers: tuple[str, ...] = ()
    bare_types = {}
    if callable_:
        if not output.is_constrained and answer_heading is None:
            triggers = syntax.markers or (syntax.opening,)
        rules = {}
        for at, tool in callable_.items():
            arguments = _arguments(lark, tool, syntax, f"tools[{at}]", must_call=output.must_call)
            rules[tool.name] = arguments.rule
            to_check[f"tools[{at}]"] = arguments.to_check
            bare_types[tool.name] = arguments.bare_types
        for opening, middles in syntax.middles.items():
            calls = (f"{lark.literal(name + m)} {rules[name]}" for name in rules for m in middles)
            call = lark.rule(" | ".join(calls))
            more = ""
            if output.is_parallel and syntax.separator is not None:
                more = f"({lark.literal(syntax.separator)} {call}){{0,{MAX_CALLS - 1}}}"
            first = lark.literal(opening.removeprefix(triggers[0] if triggers else ""))
            starts.append(f"{first} {call} {more} {lark.literal(syntax.closing)}")

    lines = [f"start: {' | '.join(starts)}", *lark.lines]
    sources = [output.schema or "", *(tool.parameters for tool in callable_.values())]
    if output.grammar or not all(_can_be_forced(source, tokenizer) for source in sources):
        lines.append('%llguidance {"no_forcing": true}')
    grammar = Grammar("\n".join(lines), triggers, is_anchored=syntax.marker is None)
    spelled_tokens = frozenset(markers.values())
    quote_token = markers.get(syntax.quote)
    return Structure(grammar, to_check, syntax, bare_types, spelled_tokens, quote_token)


def _format_rule(output: Output) -> str:
    if output.grammar:
        return f"%lark {{\n{as_lark(output.grammar, output.schema_field)}\n}}"
    return as_rule(prepare(output.schema or "{}", output.schema_field))


def _arguments(
    lark: Lark, tool: Tool, syntax: CallSyntax, param: str, *, must_call: bool
) -> _Arguments:
    """A tool that is not strict is never refused for what cannot be enforced."""
    patterns: Patterns = "all" if tool.is_strict else "possible" if must_call else "none"
    schema = prepare(tool.parameters, param, is_arguments=True, patterns=patterns)
    whole = as_rule(schema, is_lenient=not tool.is_strict)
    if '"$ref"' not in tool.parameters:  # an id bears only on references
        schema.pop("$id", None)
    try:
        with lark.all_or_none():
            rule, bare_types = _any_order(lark, schema, syntax, tool, must_call=must_call)
    except (EntangledSchemaError, RecursionError):
        if not syntax.keywords:
            return _Arguments(lark.rule(whole), f"start: {whole}", {})
        if tool.is_strict:
            raise InvalidRequestError(
                f"{param}: this model writes each argument by itself, so the schema of a strict "
                "tool must be a plain object of at most 64 properties.",
                param=param,
                code="invalid_json_schema",
            ) from None
        rule, bare_types = _loosely(lark, schema, syntax, tool)
    return _Arguments(rule, f"start: {whole}", bare_types)


def _loosely(lark: Lark, schema: Schema, syntax: CallSyntax, tool: Tool) -> tuple[str, BareTypes]:
    """Only its list of properties is enforced, or if that is too much, only the syntax."""
    listing = {k: v for k, v in schema.items() if k in ("properties", "required", *DEFINITIONS)}
    try:
        with lark.all_or_none():
            return _any_order(lark, listing, syntax, tool, must_call=False)
    except (EntangledSchemaError, RecursionError):
        return _any_order(lark, {}, syntax, tool, must_call=False)


def _any_order(
    lark: Lark, schema: Schema, syntax: CallSyntax, tool: Tool, *, must_call: bool
) -> tuple[str, BareTypes]:
    must_match = tool.is_strict or must_call
    if quote := syntax.quote:
        braces = BraceRules(lark, schema, quote, is_strict=tool.is_strict, must_match=must_match)
        return braces.value(schema), {}
    values = JsonRules(lark, schema, is_lenient=not tool.is_strict)
    if not syntax.keywords:
        return values.value(schema), {}
    rules = KeywordRules(lark, values, syntax.keywords, must_match=must_match)
    return rules.arguments(schema), rules.bare_types


def _can_be_forced(schema: str, tokenizer: Tokenizer) -> bool:
    """Where only one text can follow, llguidance holds the model to its usual tokens, which saves
    a fifth of them. But it reads all of that text within a step, and a pattern can make it
    endless; and it would write a control token for text that spells one."""
    is_small = len(schema) <= FORCED_CHARACTERS and '"pattern' not in schema
    return is_small and not tokenizer.spells_added_token(schema)
