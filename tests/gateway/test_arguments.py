"""What a grammar lets a model write as arguments, and what is read from it."""

import json

import jsonschema
import numpy as np
import pytest

from briskgate.chat.messages import Tool
from briskgate.errors import InvalidRequestError
from briskgate.gateway.output.calls import new_parser
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.gateway.prompt.structure.grammar import build_structure
from briskgate.gateway.request import Output
from briskgate.protocol import Source
from briskgate.runners.constraint import Grammars
from tests.support.tokenizers import write_byte_level
from tests.support.tool_templates import KEYED, MARKED_UP, PYTHONIC, TAGGED

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
WEATHER = {
    "properties": {"city": STRING, "unit": {"enum": ["C", "F"]}, "days": INTEGER},
    "required": ["city"],
}
TREE = {
    "properties": {"root": {"$ref": "#/$defs/node"}},
    "$defs": {
        "node": {
            "type": "object",
            "properties": {
                "a": INTEGER,
                "kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
            },
        }
    },
}
MIXED = {
    "properties": {
        "s": STRING,
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "kind": {"enum": ["a b", 7, None]},
        "either": {"anyOf": [STRING, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 1, "maximum": 99},
        "pair": {"type": "object", "properties": {"x": INTEGER, "y": STRING}, "required": ["y"]},
    },
    "required": ["code", "n"],
}


class Model:
    def __init__(self, folder, template, schema, *, is_strict=False):
        write_byte_level(folder, ["</value>"], chat_template=template)
        tokenizer, chat_template = read_text_files(Source(*[str(folder)] * 3))
        self.syntax = chat_template.call_syntax
        tools = [Tool("f", "", json.dumps({"type": "object"} | schema), is_strict)]
        output = Output(callable=["f"], must_call=True, is_parallel=False)
        self._structure = build_structure(output, tools, self.syntax, tokenizer)
        self._grammars = Grammars(folder)
        self._matcher = self._grammars.compile(self._structure.grammar.lark)
        self._tokenizer = tokenizer

    def read(self, arguments):
        """None if the grammar forbids them."""
        syntax = self.syntax
        reply = f"{syntax.opening}f{syntax.middle}{arguments}{syntax.closing}"
        tokens = self._tokenizer.encode(reply, add_special_tokens=False, limit=len(reply))
        matcher = self._matcher.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return None
        return self._parse(reply)

    def babble(self, rng):
        """The arguments of a random walk through the grammar, which leans towards ending."""
        matcher = self._matcher.deep_copy()
        spell = self._grammars.tokenizer.decode_bytes
        ends = "".join(self.syntax.literals).encode() + b"\"'}]"
        reply = b""
        while not matcher.is_stopped():
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = np.flatnonzero(bits).tolist()
            closing = self.syntax.keywords and self.syntax.keywords.value_closing
            tokens = self._grammars.tokenizer.tokenize_str(closing) if closing else []
            if not (
                tokens and rng.random() < 0.2 and matcher.validate_tokens(tokens) == len(tokens)
            ):
                weights = np.array([20 if spell([each]) in ends else 1 for each in allowed])
                tokens = [int(rng.choice(allowed, p=weights / weights.sum()))]
            assert matcher.consume_tokens(tokens)
            reply += spell(tokens)
        return self._parse(reply.decode())

    def _parse(self, reply):
        _, (call,) = new_parser(self._structure).feed(reply)
        return json.loads(call.arguments)


def test_arguments_come_in_any_order_each_at_most_once(tmp_path):
    model = Model(tmp_path, TAGGED, WEATHER)
    for allowed in (
        '{"days": 3, "unit": "C", "city": "Oslo"}',
        '{"city": "Oslo", "days": 3, "unit": "F"}',
    ):
        assert model.read(allowed) == json.loads(allowed)
    for forbidden in (
        '{"days": 3}',
        '{"city": "a", "days": 3, "days": 4}',
        '{"city": "a", "x": 1}',
    ):
        assert model.read(forbidden) is None


def test_so_do_those_of_nested_and_of_open_objects(tmp_path):
    model = Model(tmp_path, TAGGED, TREE)
    assert model.read('{"root": {"kids": [{}, {"kids": [], "a": 2}], "a": 1}}')
    assert model.read('{"root": {"kids": [{}, {}, {}]}}') is None
    model = Model(tmp_path, TAGGED, WEATHER | {"additionalProperties": INTEGER})
    assert model.read('{"x": 1, "days": 3, "city": "a", "cit": 2}')
    assert model.read('{"city": "a", "city": 1}') is None


def test_a_schema_that_cannot_be_taken_apart_is_still_enforced(tmp_path):
    schema = {"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a", "minimum": 5}}}
    model = Model(tmp_path, TAGGED, schema)
    assert (model.read('{"a": 1, "b": 5}'), model.read('{"b": 4}')) == ({"a": 1, "b": 5}, None)
    assert Model(tmp_path, PYTHONIC, schema).read("b=5, a=1") == {"a": 1, "b": 5}
    with pytest.raises(InvalidRequestError, match="plain object"):
        Model(tmp_path, PYTHONIC, schema, is_strict=True)


def test_tags_are_read_as_the_types_of_their_schema(tmp_path):
    def tags(**values):
        return "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())

    model = Model(tmp_path, MARKED_UP, MIXED)
    code = 'if a < "b":\n</param\n'
    written = tags(n=12, s=code, flag=True, either="null", code='"ab"', kind=7, pair='{"y": ""}')
    expected = {"n": 12, "s": code, "flag": True, "either": None, "code": "ab", "kind": 7}
    assert model.read(written) == expected | {"pair": {"y": ""}}
    assert model.read(tags(s=12, either=12, n=1, code='"ab"'))["either"] == "12"
    assert model.read(tags(n="many", code='"ab"')) is None


def test_python_calls_are_read_as_json(tmp_path):
    written = r"""s='it\'s "x"\n), ', code="ab", flag=False, either=None, kind='a b', n=5"""
    expected = {"s": 'it\'s "x"\n), ', "flag": False, "either": None, "kind": "a b", "n": 5}
    assert Model(tmp_path, PYTHONIC, MIXED).read(written) == expected | {"code": "ab"}


@pytest.mark.parametrize("template", [TAGGED, MARKED_UP, KEYED, PYTHONIC], ids=range(4))
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(tmp_path, template):
    model = Model(tmp_path, template, MIXED, is_strict=True)
    rng = np.random.default_rng(0)
    found = [model.babble(rng) for _ in range(25)]
    for arguments in found:
        jsonschema.validate(arguments, MIXED)
    assert len({tuple(arguments) for arguments in found}) > 10


@pytest.mark.parametrize("extra", [{"nullable": True}, {"x-order": 1}, {"$id": "urn:weather"}])
def test_a_keyword_that_limits_nothing_changes_nothing(tmp_path, extra):
    model = Model(tmp_path, TAGGED, WEATHER | extra)
    assert model.read('{"days": 3, "unit": "C", "city": "Oslo"}')


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/$defs/w", "$defs": {"w": WEATHER}}, WEATHER | {"minProperties": 1}],
    ids=["reference", "more than a list"],
)
def test_keyword_arguments_keep_their_types_and_what_is_required(tmp_path, schema):
    model = Model(tmp_path, PYTHONIC, schema)
    assert model.read('days=3, city="Oslo"') == {"days": 3, "city": "Oslo"}
    assert model.read("days=3") is None
