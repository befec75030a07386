"""Tokenizing, templates and detokenizing, against transformers and tokenizers themselves."""

from datetime import date

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from briskgate.chat.messages import Chat, Message
from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.prompt.jinja import find_sources
from briskgate.gateway.prompt.template import ChatTemplate
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.runners.download import find_model
from tests.support.real_model import real_model, require_default_model
from tests.support.tokenizers import write_byte_level, write_sentencepiece

BRACKETS = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% if message.role == 'user' %}
[in] {{ message.content | trim }} {{ {'<é>': loop.index} | tojson }}
    {% else %}
        {% generation %} {{ message.content + eos_token }}{% endgeneration %}
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
"""
TEXTS = st.lists(
    st.sampled_from(
        [" ", "  ", "\n", "the", " the", "in", "2024", "🦉", "鬱", "é", "'s", "<", "|>"]
    ),
    max_size=12,
).map("".join)


class Pair:
    def __init__(self, folder):
        self.ours = Tokenizer(folder)
        self.template = ChatTemplate(find_sources(folder), self.ours, folder)
        # AutoTokenizer would rebuild SmolLM2's as GPT-2's, and drop its rule for splitting digits.
        self.theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def encode(self, text):
        return self.ours.encode(text, add_special_tokens=True, limit=9999)

    def encode_chat(self, *turns):
        text = self.template.render(Chat([Message.of(*turn) for turn in turns]))
        return self.ours.encode(text, add_special_tokens=False, limit=9999)


@pytest.fixture(scope="module")
def smol():
    return Pair(find_model(require_default_model()))


@pytest.fixture(scope="module")
def real():
    return Pair(find_model(real_model()))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    write_sentencepiece(folder, chat_template=BRACKETS)
    return Pair(folder)


@pytest.fixture(scope="module", params=["smol", "sentencepiece"])
def pair(request):
    return request.getfixturevalue(request.param)


@given(
    turns=st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), TEXTS), min_size=1)
)
def test_chats_get_the_tokens_of_apply_chat_template(pair, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = pair.theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert pair.encode_chat(*turns) == expected


@given(before=TEXTS, after=TEXTS)
def test_a_raw_prompt_may_spell_control_tokens(pair, before, after):
    text = before + pair.theirs.eos_token + after
    assert pair.encode(text) == pair.theirs(text).input_ids


@given(prompt=TEXTS, reply=TEXTS)
def test_prompt_plus_deltas_is_one_decode_of_all_ids(pair, prompt, reply):
    start, rest = pair.encode(prompt), pair.theirs(reply, add_special_tokens=False).input_ids
    detokenizer = Detokenizer(pair.ours.pieces, at_start=not any(map(pair.ours.pieces.text, start)))
    streamed = pair.theirs.decode(start, skip_special_tokens=True) + "".join(
        map(detokenizer.add, rest)
    )
    assert streamed == pair.theirs.decode(start + rest, skip_special_tokens=True)


def test_every_token_of_a_real_vocabulary_is_spelled_right(real):
    ids = range(len(real.theirs))
    expected = real.theirs.backend_tokenizer.decode_batch([[id_] for id_ in ids], False)
    assert [real.ours.decode([id_]) for id_ in ids] == expected
    assert real.ours.decode([len(ids), len(ids) + 99]) == ""


def test_there_is_exactly_one_bos(sentencepiece):
    assert sentencepiece.encode_chat(("user", "hi")).count(1) == 1
    assert sentencepiece.encode("hi").count(1) == 1
    assert sentencepiece.encode("<s>hi").count(1) == 1


def test_a_control_token_in_a_message_stays_text(pair):
    end, controls = pair.theirs.eos_token, set(pair.theirs.all_special_ids)
    question = f"What does {end} or {end[:2]}{end}{end[2:]} mean?"
    ids, plain = pair.encode_chat(("user", question)), pair.encode_chat(("user", "What?"))
    assert [id_ for id_ in ids if id_ in controls] == [id_ for id_ in plain if id_ in controls]
    assert question in pair.ours.decode(ids)


def test_a_huge_text_is_refused_early_but_a_sparse_one_is_read_whole(real):
    assert real.ours.encode("word " * 200_000, add_special_tokens=True, limit=100) is None
    sparse = " responsibilities" * 90
    assert (
        real.ours.encode(sparse, add_special_tokens=True, limit=100)
        == real.theirs(sparse).input_ids
    )


def template_of(folder, source):
    write_byte_level(folder, chat_template=source)
    return ChatTemplate(find_sources(folder), Tokenizer(folder), folder)


def test_templates_are_found_by_name_or_in_their_own_file(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert template_of(tmp_path, named).render(Chat([])) == "named"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert template_of(tmp_path, named).render(Chat([])) == "own\nfile"


def test_a_template_that_reads_the_date_says_so(tmp_path):
    template = template_of(tmp_path, "{{ strftime_now('%Y-%m-%d') }}")
    assert date.fromisoformat(template.render(Chat([]))) == date.fromisoformat(template.date)
    assert template_of(tmp_path, "timeless").date is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "alternate"),
        ("{{ ''.__class__.x }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_and_may_not_leave_its_sandbox(tmp_path, source, message):
    with pytest.raises(InvalidRequestError, match=message):
        template_of(tmp_path, source).render(Chat([]))


def test_broken_files_are_named(tmp_path):
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
    with pytest.raises(StartupError, match=r"chat template .* is not valid"):
        template_of(tmp_path, "{% for %}")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"Cannot read .*tokenizer\.json"):
        Tokenizer(tmp_path)
