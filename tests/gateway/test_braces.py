"""What a grammar lets Gemma 4 write as arguments, and what is read from it."""

import json

import jsonschema
import numpy as np
import pytest

from briskgate.chat.messages import Tool
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.output.sections import SectionReader
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.gateway.prompt.structure.brace_rules import in_braces
from briskgate.gateway.prompt.structure.grammar import build_structure
from briskgate.gateway.request import Output
from briskgate.protocol import Outline, Section, Source
from briskgate.runners.constraint import Grammars
from tests.gateway.test_arguments import INTEGER, MIXED, STRING, TREE, WEATHER
from tests.support.formats import write_tokenizer

Q = '<|"|>'
IN_CALLS = Outline(
    sections={"": Section("calls", [])},
    first="",
    markers=frozenset(),
    may_end_in_thought=False,
    thought_closing=[],
)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    write_tokenizer(folder, "gemma4_v5")
    return *read_text_files(Source(*[str(folder)] * 3)), Grammars(folder)


class Calls:
    def __init__(self, gemma, schema, *, is_strict=False, must_call=False):
        self._tokenizer, template, grammars = gemma
        tools = [Tool("f", "", json.dumps({"type": "object"} | schema), is_strict)]
        output = Output(callable=["f"], must_call=must_call, is_parallel=False)
        self._structure = build_structure(output, tools, template.call_syntax, self._tokenizer, "")
        self._matcher = grammars.compile(self._structure.grammar.lark)

    def read(self, arguments):
        """None if the grammar forbids them."""
        reply = f"<|tool_call>call:f{arguments}<tool_call|>"
        tokens = self._tokenizer.encode(reply, add_special_tokens=False, limit=len(reply))
        matcher = self._matcher.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return None
        return self._parse(tokens)

    def takes(self, value):
        read = self.read(in_braces(value, Q))
        assert read in (None, value)
        return read is not None

    def babble(self, rng):
        """The arguments of a random walk through the grammar, which leans towards ending."""
        matcher = self._matcher.deep_copy()
        ends = {b'"': 20, b":": 30, b",": 10, b"}": 20, b"]": 20, Q.encode(): 60}
        tokens = []
        while not matcher.is_stopped():
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            weights = np.array([ends.get(self._tokenizer.pieces.label(t), 1) for t in allowed])
            tokens.append(int(rng.choice(allowed, p=weights / weights.sum())))
            assert matcher.consume_token(tokens[-1])
        return self._parse(tokens)

    def _parse(self, tokens):
        spelled = self._structure.spelled_tokens
        detokenizer = Detokenizer(self._tokenizer.pieces, at_start=False, spelled=spelled)
        reader = SectionReader(IN_CALLS, detokenizer, self._structure)
        return json.loads("".join(c.arguments for t in tokens for c in reader.read(t).calls))


def test_arguments_come_in_any_order_and_are_held_to_their_schema(gemma):
    calls = Calls(gemma, WEATHER)
    assert calls.read(f'{{days:3,city:{Q}a,b:"c"\\n\n{Q}}}') == {"days": 3, "city": 'a,b:"c"\\n\n'}
    assert calls.takes({"unit": "F", "city": ""})
    for wrong in ({"days": 3}, {"city": 3}, {"city": "a", "unit": "K"}, {"city": "a", "x": 1}):
        assert not calls.takes(wrong)
    assert calls.read(f"{{city:{Q}a{Q},days:1,days:2}}") is None
    tree = Calls(gemma, TREE)
    assert tree.takes({"root": {"kids": [{}, {"kids": [], "a": 2}], "a": 1}})
    assert not tree.takes({"root": {"kids": [{}, {}, {}]}})


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({}, {"a b": [1.5, None, {"é": "x"}], "c": True}, ...),
        (STRING | {"minLength": 2, "maxLength": 3}, "é\n🦉", "abcd"),
        (STRING | {"pattern": r"^\d+/x$"}, "12/x", "12/xy"),
        (STRING | {"pattern": "b+", "maxLength": 4}, "abba", "aaaab"),
        ({"type": ["string", "null"]}, None, 1),
        ({"type": "string", "enum": ["a", 1]}, "a", 1),
        ({"const": {"a:b": ["c"]}}, {"a:b": ["c"]}, {}),
        ({"type": "array", "items": STRING, "minItems": 1}, ["a", "b"], []),
        ({"type": "object", "additionalProperties": INTEGER}, {"a": 1}, {"a": "1"}),
        ({"properties": {"": STRING, "a:b": STRING}}, {"a:b": "c", "": "d"}, {"a": "c"}),
    ],
)
def test_these_are_enforced_in_its_own_syntax(gemma, schema, right, wrong):
    calls = Calls(gemma, {"properties": {"v": schema}}, is_strict=True)
    assert calls.takes({"v": right})
    assert wrong is ... or not calls.takes({"v": wrong})


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (STRING | {"format": "date"}, "2020-01-31", "soon"),
        ({"allOf": [STRING, {"maxLength": 1}]}, "a", "ab"),
        ({"type": "array", "prefixItems": [STRING], "items": False}, ["a"], [1]),
    ],
)
def test_the_rest_is_json_if_it_must_match(gemma, schema, right, wrong):
    parameters = {"properties": {"v": schema}}
    calls = Calls(gemma, parameters, must_call=True)
    assert calls.read(f"{{v:{json.dumps(right)}}}") == {"v": right}
    assert calls.read(f"{{v:{json.dumps(wrong)}}}") is None
    assert not calls.takes({"v": wrong})
    assert Calls(gemma, parameters).takes({"v": right})


def test_a_schema_that_cannot_be_taken_apart_is_json_as_a_whole(gemma):
    calls = Calls(gemma, {"allOf": [WEATHER, {"required": ["days"]}]}, is_strict=True)
    assert calls.read('{"city": "a: {", "days": 1}') == {"city": "a: {", "days": 1}
    assert calls.read('{"city": "a"}') is None


def test_whatever_the_grammar_allows_is_read_as_valid_arguments(gemma):
    more = {"any": {}, "day": STRING | {"format": "date"}, "list": {"type": "array"}}
    schema = MIXED | {"properties": MIXED["properties"] | more}
    calls = Calls(gemma, schema, is_strict=True)
    rng = np.random.default_rng(0)
    found = [calls.babble(rng) for _ in range(40)]
    for arguments in found:
        jsonschema.validate(arguments, schema)
    assert {key for arguments in found for key in arguments} == set(schema["properties"])
