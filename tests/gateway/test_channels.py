"""Gemma 4 and gpt-oss think in a channel, whose markers are several tokens, some of them text."""

import re

import pytest

from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.output.reasoning import ThoughtParser
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.protocol import Generate, Sampling, Source, Thinking
from briskgate.runners.constraint import Grammars
from briskgate.runners.thinking import ThoughtGuard
from tests.support.tokenizers import write_byte_level

GEMMA = ("<|channel>thought\n", "\n<channel|>")
FINAL = "<|channel|>final<|message|>"
HARMONY = ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}")


@pytest.mark.parametrize(("markers", "no_thought"), [(GEMMA, ""), (HARMONY, FINAL)])
def test_a_channel_is_kept_from_the_answer_and_can_be_closed(tmp_path, markers, no_thought):
    opening, closing = markers
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.thinking %}"
        + (opening + "{{ m.thinking }}" + closing)
        + "{% endif %}{{ m.content }}<|end|>{% endfor %}"
    )
    inner = write_byte_level(tmp_path, chat_template=source)
    inner.add_special_tokens(re.findall("<.*?>", opening + closing))
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer, template = read_text_files(Source(*[str(tmp_path)] * 3))
    syntax = template.thoughts.syntax

    def read(tokens):
        spelled = frozenset(template.thoughts.marker_tokens)
        detokenizer = Detokenizer(tokenizer.pieces, at_start=False, spelled=spelled)
        parser = ThoughtParser(syntax, "possible")
        parts = [parser.feed(detokenizer.add(token)) for token in tokens]
        return tuple(map("".join, zip(*parts, parser.finish(), strict=True)))

    def ids(text):
        return inner.encode(text).ids

    assert read(ids(f"{opening}Hm, so.{closing}Yes.")) == ("Hm, so.", "Yes.")
    assert read(ids(f"{no_thought}Yes.")) == ("", "Yes.")

    thinking = Thinking(
        opening=syntax.opening,
        closing=syntax.closing,
        is_open=False,
        opening_token=None,
        ending=ids(closing),
        gap=[],
        budget=2,
    )
    request = Generate(id=0, prompt=[1], max_tokens=99, seed=0, sampling=Sampling(), end_tokens=[])
    guard = ThoughtGuard(request, thinking, None, Grammars(tmp_path).tokenizer)
    tokens = ids(f"{syntax.opening}Hm")
    assert all(map(guard.take, tokens))
    while guard.is_active:
        tokens.append(int(guard.allowed(inner.get_vocab_size()).argmax()))
        guard.take(tokens[-1])
    assert read(tokens + ids("Yes.")) == ("Hm", "Yes.")
