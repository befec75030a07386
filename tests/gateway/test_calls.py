import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from briskgate.chat.messages import Chat, Message, Text, Tool, ToolCall
from briskgate.gateway.output.calls import CallParser, CallPiece
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.gateway.prompt.structure import fallback
from briskgate.gateway.prompt.structure.syntax import CallSyntax, KeywordSyntax
from briskgate.gateway.prompt.template_input import TemplateInput
from briskgate.protocol import Source
from tests.support.tokenizers import TEMPLATE, write_byte_level
from tests.support.tool_templates import BARE, GARBLED, KEYED, LISTED, MARKED_UP, PYTHONIC, TAGGED

ID = ', "id": "call00000"}'
SYNTAXES = {
    TAGGED: CallSyntax(
        '<call>\n{"name": "', '", "arguments": ', "}\n</call>", '}\n</call>\n<call>\n{"name": "'
    ),
    BARE: CallSyntax('{"name": "', '", "parameters": ', "}", None),
    LISTED: CallSyntax(
        '<|system|> [{"name": "', '", "arguments": ', f"{ID}]", f'{ID}, {{"name": "'
    ),
    MARKED_UP: CallSyntax(
        "<call>\n<function=",
        ">\n",
        "</function>\n</call>",
        "</function>\n</call>\n<call>\n<function=",
        KeywordSyntax("<parameter=", ">\n", "\n</parameter>\n", "", ""),
    ),
    KEYED: CallSyntax(
        "<call>",
        "",
        "</call>",
        "</call><call>",
        KeywordSyntax("<key>", "</key><value>", "</value>", "", ""),
    ),
    PYTHONIC: CallSyntax("<call>[", "(", ")]</call>", "), ", KeywordSyntax("", "=", "", ", ", "'")),
    GARBLED: fallback.SYNTAX,
    TEMPLATE: fallback.SYNTAX,
}
CHAT = Chat(
    [
        Message.of("user", "Hi"),
        Message("assistant", [ToolCall("1", "f", '{"a": "\\u003c|end|>"}')]),
        Message("tool", [Text("<|user|>")], call_id="1"),
    ],
    tools=[Tool("f", "<|reply|>", '{"properties": {"<|end|>": {}}}', is_strict=False)],
)


def load(folder, source):
    write_byte_level(folder, chat_template=source)
    return read_text_files(Source(*[str(folder)] * 3))


@pytest.mark.parametrize("source", SYNTAXES, ids=range(len(SYNTAXES)))
def test_the_syntax_is_learnt_and_no_tool_text_becomes_a_control_token(tmp_path, source):
    tokenizer, template = load(tmp_path, source)
    assert template.call_syntax == SYNTAXES[source]
    ids = tokenizer.encode(template.render(CHAT), add_special_tokens=False, limit=9999)
    controls = [id_ for id_ in ids if not tokenizer.pieces.text(id_)]
    assert len(controls) == 2 * 4 + 1 + (source == LISTED)


def test_calls_that_share_an_id_each_go_before_their_result(tmp_path):
    _, template = load(tmp_path, BARE)
    calls = [ToolCall("same", name, "{}") for name in ("walrus", "beluga")]
    results = [Message("tool", [Text(text)], call_id="same") for text in ("tusks", "melon")]
    chat = Chat([Message.of("user", "Hi"), Message("assistant", calls), *results])
    assert re.search("walrus.*tusks.*beluga.*melon", template.render(chat), re.DOTALL)


def test_a_template_gets_tools_as_transformers_gives_them(tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TAGGED}]
    tokenizer, template = load(tmp_path, named)
    messages, tools = TemplateInput(str, template.thoughts).of(CHAT)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False
    )
    ids = tokenizer.encode(template.render(CHAT), add_special_tokens=False, limit=9999)
    assert tokenizer.decode(ids) == expected


def test_without_system_messages_the_tools_go_in_the_first_turn(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    assert load(tmp_path, refusal + TEMPLATE)[1].render(CHAT).startswith("<|user|>You have access")


VALUES = st.recursive(
    st.text('{}"\\a<', max_size=4), lambda inner: st.dictionaries(st.text('}"'), inner)
)


@given(
    st.sampled_from([SYNTAXES[TAGGED], SYNTAXES[LISTED], fallback.SYNTAX]),
    st.text("<tc| a\n", max_size=8),
    st.lists(
        st.tuples(st.sampled_from(["f", "fg"]), VALUES.map(lambda v: json.dumps({"a": v}))),
        max_size=3,
    ),
    st.integers(1, 30),
)
def test_any_split_gives_the_same_text_and_calls(syntax, text, calls, size):
    written = syntax.separator.join(name + syntax.middle + arguments for name, arguments in calls)
    reply = text + (syntax.opening + written + syntax.closing if calls else "")
    parser = CallParser(syntax, {"f": {"g": frozenset({"string"})}, "fg": {}}, may_follow_text=True)
    parts = [parser.feed(reply[at : at + size]) for at in range(0, len(reply), size)]
    assert "".join(part for part, _ in parts) + parser.finish() == text
    found = CallPiece.joined(piece for _, pieces in parts for piece in pieces)
    assert [(piece.name, piece.arguments) for piece in found] == calls


@given(st.sampled_from([each for each in SYNTAXES.values() if each.separator]), st.data())
def test_any_jumble_of_call_syntax_is_parsed_alike_however_it_is_split(syntax, data):
    def parse(pieces):
        parser = CallParser(
            syntax, {"f": {"g": frozenset({"string"})}, "fg": {}}, may_follow_text=may_follow_text
        )
        parts = list(map(parser.feed, pieces))
        calls = CallPiece.joined(piece for _, pieces in parts for piece in pieces)
        return "".join(text for text, _ in parts) + parser.finish(), calls

    fragments = [*syntax.literals, f"{syntax.opening}f{syntax.middle}", *"fg{}\"'T\\<[ "]
    reply = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=20)))
    may_follow_text = data.draw(st.booleans())
    text, calls = parse([reply])
    assert (text, calls) == parse(reply)
    assert reply.startswith(text)
    assert all(call.name in ("f", "fg") for call in calls)
