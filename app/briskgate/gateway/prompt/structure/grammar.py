"""The grammar that holds a reply to its JSON format and its tools."""

import json
import re
from typing import NamedTuple

from briskgate.chat.messages import Tool
from briskgate.gateway.prompt.structure.schemas import as_rule
from briskgate.gateway.prompt.structure.syntax import CallSyntax
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.gateway.request import Output
from briskgate.protocol import Grammar

MAX_CALLS = 16  # in one reply
FORCED_CHARACTERS = 20_000


class Structure(NamedTuple):
    grammar: Grammar
    schemas: dict[str, str]  # each as a rule, by the field that it came from
    syntax: CallSyntax
    tool_names: list[str]
    spelled_tokens: frozenset[int]  # control tokens that are part of the syntax


def build_structure(
    output: Output, tools: list[Tool], syntax: CallSyntax, tokenizer: Tokenizer
) -> Structure | None:
    """None if the reply is free text."""
    callable_ = {at: tool for at, tool in enumerate(tools) if tool.name in output.callable}
    if not (callable_ or output.schema):
        return None
    schemas = {}
    rules = []
    starts = []
    trigger = ""
    # A marker that is a token of its own must be written as that token.
    markers = {
        t: id_
        for t, id_ in tokenizer.added_tokens.items()
        if t.strip() and t in "".join(filter(None, syntax))
    }

    def literal(text: str) -> str:
        any_marker = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        parts = filter(None, re.split(f"({any_marker or '(?!)'})", text))
        return " ".join(
            f"<[{markers[p]}]>" if p in markers else json.dumps(p, ensure_ascii=False)
            for p in parts
        )

    if output.schema and not output.must_call:
        schemas[output.schema_field] = as_rule(output.schema)
        rules.append(f"value: {schemas[output.schema_field]}")
        starts.append("value")
    if callable_:
        if not (output.must_call or output.schema):
            trigger = syntax.marker or syntax.opening
        for at, tool in callable_.items():
            is_lenient = not (tool.is_strict or output.must_call)
            rule = as_rule(tool.parameters, is_arguments=True, is_lenient=is_lenient)
            schemas[f"tools[{at}]"] = rule
            rules.append(f"arguments{at}: {rule}")
        calls = (f"{literal(t.name + syntax.middle)} arguments{at}" for at, t in callable_.items())
        rules.append(f"call: {' | '.join(calls)}")
        more = ""
        if output.is_parallel and syntax.separator is not None:
            more = f"({literal(syntax.separator)} call){{0,{MAX_CALLS - 1}}}"
        opening = literal(syntax.opening.removeprefix(trigger))
        starts.append(f"{opening} call {more} {literal(syntax.closing)}")

    sources = [output.schema or "", *(tool.parameters for tool in callable_.values())]
    if not all(_can_be_forced(source, tokenizer) for source in sources):
        rules.append('%llguidance {"no_forcing": true}')
    lark = "\n".join([f"start: {' | '.join(starts)}", *rules])
    grammar = Grammar(lark, trigger, is_anchored=syntax.marker is None)
    names = [tool.name for tool in callable_.values()]
    return Structure(grammar, schemas, syntax, names, frozenset(markers.values() if names else ()))


def _can_be_forced(schema: str, tokenizer: Tokenizer) -> bool:
    """Where only one text can follow, llguidance holds the model to its usual tokens, which saves
    a fifth of them. But it reads all of that text within a step, and a pattern can make it
    endless; and it would write a control token for text that spells one."""
    is_small = len(schema) <= FORCED_CHARACTERS and '"pattern' not in schema
    return is_small and not tokenizer.spells_added_token(schema)
