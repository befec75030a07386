import json

import pytest

from briskgate.chat.messages import Message, ToolCall
from briskgate.corpus.record import Record
from briskgate.optimize.examples import Encoder
from briskgate.protocol import Source
from tests.support.tokenizers import TEMPLATE, write_byte_level

STEADY = TEMPLATE.replace("<|reply|>", "<|assistant|>").replace("<|end|>", "<|end|>\n")
TURNS = [
    ("system", "S"),
    ("user", "a"),
    ("assistant", "B <|end|>"),
    ("user", "c"),
    ("assistant", "D"),
]
CHAT = Record(1, [Message.of(*turn) for turn in TURNS])


def encoder(folder, template):
    write_byte_level(folder, chat_template=template)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 80}))
    return Encoder(Source(*[str(folder)] * 3))


def marked(encoder, record, **options):
    """Each example's text, and that of its scored tokens."""
    return [
        tuple(map(encoder.tokenizer.decode, (tokens, [tokens[at] for at in scored])))
        for tokens, scored in encoder.encode(record, **options)
    ]


def test_only_the_answers_and_their_ends_are_scored(tmp_path):
    steady = encoder(tmp_path, STEADY)
    ((text, scored),) = marked(steady, CHAT)
    assert text.endswith("<|user|>c<|end|>\n<|assistant|>D<|end|>")
    assert scored == "B <|end|><|end|>D<|end|>"
    (example,) = steady.encode(CHAT, with_ends=False)
    assert steady.scored_bytes(example) == len(example.scored) == len("B <|end|>D")
    assert marked(steady, Record(1, CHAT.messages, unwanted=frozenset([2])))[0][1] == "D<|end|>"


@pytest.mark.parametrize(
    ("template", "last"),
    [(TEMPLATE, "<|user|>c<|end|><|reply|>D<|end|>"), (None, "\nUser: c\nAssistant: D<|end|>")],
)
def test_each_answer_follows_the_prompt_that_serving_would_give(template, last, tmp_path):
    found = marked(encoder(tmp_path, template), CHAT)
    assert [scored.strip() for _, scored in found] == ["B <|end|><|end|>", "D<|end|>"]
    assert found[1][0].endswith(last)


@pytest.mark.parametrize("template", [STEADY, None])
def test_a_call_is_learnt_as_the_gateway_parses_it(template, tmp_path):
    call = Message("assistant", [ToolCall("1", "f", "{}")])
    ((_, scored),) = marked(encoder(tmp_path, template), Record(1, [Message.of("user", "a"), call]))
    assert scored.strip().startswith('<tool_call>[{"name": "f"')


def test_a_record_that_is_too_long_is_left_out_by_its_line(tmp_path, capsys):
    examples = encoder(tmp_path, STEADY).encode_all([CHAT, Record(7, text="x" * 81)], "the data")
    assert len(examples) == 1
    assert "longer than 80 tokens: line 7" in capsys.readouterr().err
