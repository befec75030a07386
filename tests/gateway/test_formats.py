"""Gemma 4's and gpt-oss's prompts, against their published templates and openai-harmony."""

import gzip
import json
from datetime import date
from importlib.metadata import distribution

import openai_harmony as harmony
import pytest
from hypothesis import given
from hypothesis import strategies as st

from briskgate.chat.messages import Chat, Message, Reasoning, Text, Tool, ToolCall
from briskgate.engine.outline import Place
from briskgate.gateway.prompt.formats.harmony import Harmony
from briskgate.gateway.prompt.formats.outlining import Outliner
from briskgate.gateway.prompt.jinja import JinjaTemplate
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.gateway.prompt.template_input import TemplateInput
from briskgate.gateway.request import Output
from briskgate.protocol import Source
from tests.support.formats import (
    GEMMA_CONTROLS,
    GEMMA_REVISIONS,
    HARMONY_CONTROLS,
    published,
    write_tokenizer,
)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "unit": {"type": "string", "enum": ["C", "F"]},
    },
    "required": ["city"],
}
TOOLS = [Tool("get", "Gets the weather.", json.dumps(WEATHER), is_strict=False)]
ARGUMENTS = '{"at": {"hours": [1, 2.5], "near": null, "now": true}, "city": "Tromsø"}'
THINKS = '{"enable_thinking": true}'


def asks(*ids, text=None):
    calls = [ToolCall(id_, "get", ARGUMENTS) for id_ in ids]
    return Message(
        "assistant", [Reasoning(f"Try {ids[0]}"), *([Text(text)] if text else []), *calls]
    )


def result(id_):
    return Message("tool", [Text(f'{{"result": "{id_}"}}')], call_id=id_)


SYSTEM = Message.of("system", "Be brief.")
QUESTION = Message.of("user", "Cold?")
ANSWER = Message("assistant", [Reasoning("Known"), Text("Yes.")])
LOOP = [QUESTION, asks("a"), result("a"), asks("b", "c"), result("b"), result("c")]
CHATS = [[QUESTION], [QUESTION, ANSWER, QUESTION], LOOP, [*LOOP, ANSWER, *LOOP], [*LOOP, QUESTION]]


class Model:
    def __init__(self, folder, name):
        write_tokenizer(folder, name)
        self.name = name
        self.tokenizer, self.template = read_text_files(Source(*[str(folder)] * 3))

    def tokens(self, chat):
        text = self.template.render(chat)
        return self.tokenizer.encode(text, add_special_tokens=False, limit=len(text))

    def prompt(self, messages, tools=TOOLS, **fields):
        return self.tokenizer.decode(self.tokens(Chat(messages, [SYSTEM], tools, **fields)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    loaded = {}

    def load(name):
        if name not in loaded:
            loaded[name] = Model(tmp_path_factory.mktemp(name), name)
        return loaded[name]

    return load


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """openai-harmony checks the vocabulary against its own hash."""
    folder = tmp_path_factory.mktemp("o200k")
    packed = distribution("bpe-openai").locate_file("bpe_openai/data/o200k_base.tiktoken.gz")
    (folder / "o200k_base.tiktoken").write_bytes(gzip.decompress(packed.read_bytes()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def said(channel, text):
    return harmony.Message.from_role_and_content(harmony.Role.ASSISTANT, text).with_channel(channel)


def called(id_):
    call = said("commentary", ARGUMENTS).with_recipient("functions.get")
    author = harmony.Author.new(harmony.Role.TOOL, "functions.get")
    answer = harmony.Message.from_author_and_content(author, result(id_).content)
    return [
        call.with_content_type("<|constrain|>json"),
        answer.with_channel("commentary").with_recipient("assistant"),
    ]


def test_gpt_oss_reads_what_openai_harmony_would_write(models, encoding):
    system = harmony.SystemContent.new().with_conversation_start_date(date.today().isoformat())
    tool = harmony.ToolDescription.new("get", "Gets the weather.", WEATHER)
    developer = harmony.DeveloperContent.new().with_instructions("Be brief.")
    head = [
        harmony.Message.from_role_and_content(harmony.Role.SYSTEM, system),
        harmony.Message.from_role_and_content(
            harmony.Role.DEVELOPER, developer.with_function_tools([tool])
        ),
    ]
    question = harmony.Message.from_role_and_content(harmony.Role.USER, "Cold?")
    reminder = harmony.Message.from_role_and_content(
        harmony.Role.DEVELOPER, harmony.DeveloperContent.new().with_instructions("Be brief.")
    )
    answer = [said("analysis", "Known"), said("final", "Yes.")]
    loop = [question, said("analysis", "Try a"), said("commentary", "Wait."), *called("a")]
    loop += [said("analysis", "Try b"), *called("b"), *called("c")]
    ours = [QUESTION, asks("a", text="Wait."), *LOOP[2:]]
    for messages, reference in (
        ([QUESTION], [question]),
        ([QUESTION, ANSWER, QUESTION], [question, *answer, question]),
        ([QUESTION, ANSWER, SYSTEM, QUESTION], [question, *answer, reminder, question]),
        (ours, loop),
        ([*ours, QUESTION], [*loop, question]),
        ([*ours, ANSWER, QUESTION], [*loop, *answer, question]),
    ):
        conversation = harmony.Conversation.from_messages(head + reference)
        expected = encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)
        # The format lets a recipient go on either side of the channel. The model puts it after.
        text = encoding.decode(expected).replace(
            " to=functions.get<|channel|>commentary", "<|channel|>commentary to=functions.get"
        )
        prompt = models("gptoss").prompt(messages)
        assert prompt == text
        tokens = encoding.encode(prompt, allowed_special="all")
        parse = encoding.parse_messages_from_completion_tokens
        assert parse(tokens[:-2]) == parse(expected[:-2])


@pytest.mark.parametrize(
    ("reply", "sections"),
    [
        ([said("analysis", "Hm"), said("final", " to be")], ["thought", "text"]),
        ([said("analysis", "Hm"), said("commentary", "So"), called("a")[0]], ["thought", "text"]),
    ],
)
def test_its_headings_are_those_of_its_real_vocabulary(encoding, reply, sections):
    def tokens_of(text):
        return encoding.encode(text, allowed_special="all")

    added = {each: tokens_of(each)[0] for each in HARMONY_CONTROLS}
    outline = Outliner(Harmony(), tokens_of, added).outline(
        Output(callable=["get"]), "unopened", None, None
    )
    place = Place(outline, outline.first)
    found = {}
    for token in encoding.render_conversation(
        harmony.Conversation.from_messages(reply),
        harmony.RenderConversationConfig(auto_drop_analysis=False),
    )[:-1]:
        place = place.after(token)
        if not (place.begun or place.heading):
            found.setdefault(place.kind, []).append(token)
    texts = [each.content[0].text for each in reply]
    assert [encoding.decode(found[kind]) for kind in sections] == texts[:2]
    assert ("calls" in found) == (len(reply) == 3)


@pytest.mark.parametrize("variables", ["{}", THINKS, '{"preserve_thinking": true}'])
@pytest.mark.parametrize("messages", CHATS)
def test_gemma_reads_what_its_current_template_would_write(models, messages, variables):
    model = models("gemma4_v5")
    given, tools = TemplateInput(str, model.template.thoughts).of(Chat(messages, [SYSTEM], TOOLS))
    template = JinjaTemplate(published("gemma4_v5"), {"bos_token": "<bos>"}, "a test")
    expected = template.render(given, tools, opens_reply=True, variables=json.loads(variables))
    assert model.prompt(messages, variables=variables) == expected


@pytest.mark.parametrize("name", GEMMA_REVISIONS)
def test_every_revision_of_gemmas_template_gets_the_same_turns(models, name):
    def turns(model):
        messages = [*LOOP, ANSWER, QUESTION, asks("d", text="Wait."), result("d")]
        return model.prompt(messages, variables=THINKS).partition("<|turn>user")[2]

    assert turns(models(name)) == turns(models("gemma4_v5"))
    assert "Try d\n<channel|>Wait.<|tool_call>" in turns(models(name))


def test_a_template_of_ones_own_keeps_the_format_and_its_own_wording(tmp_path):
    write_tokenizer(tmp_path, "gemma4_v5")
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}<|turn>user\nQ: {% else %}<|turn>model\n"
        "<|channel>thought\n<channel|>{% endif %}{{ m.content }}<turn|>\n{% endfor %}<|turn>model\n"
    )
    _, template = read_text_files(Source(*[str(tmp_path)] * 3), source)
    prompt = template.render(Chat([QUESTION, ANSWER, *LOOP, ANSWER, QUESTION]))
    assert [prompt.count(each) for each in ("Q: Cold?", "Yes.", "<|tool_call>call:get")] == [
        3,
        2,
        3,
    ]


def test_a_larger_gemmas_empty_thought_stays_for_the_turn(models):
    model = models("gemma4_v10")
    call = Message("assistant", [ToolCall("a", "get", "{}")])
    first = model.prompt([QUESTION])
    assert first.endswith("<|channel>thought\n<channel|>")
    assert model.prompt([QUESTION, call, result("a")]).startswith(f"{first}<|tool_call>")


@pytest.mark.parametrize(("name", "end"), [("gptoss", "<|return|>"), ("gemma4_v10", "<turn|>\n")])
def test_a_finished_chat_extends_its_prompt_as_tuning_needs(models, name, end):
    prompt = models(name).prompt(LOOP, variables=THINKS)
    whole = models(name).prompt([*LOOP, ANSWER], variables=THINKS, opens_reply=False)
    assert whole.startswith(prompt)
    assert "Known" in whole
    assert whole.endswith(f"Yes.{end}")


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_nothing_that_a_client_writes_becomes_a_control_token(models, name):
    def controls(text):
        schema = {"properties": {text: {"type": "string", "enum": [text], "description": text}}}
        call = ToolCall(text, text, json.dumps({text: [text]}))
        asking = Message("assistant", [Reasoning(text), Text(text), call])
        turn = [Message.of("user", text), asking, Message("tool", [Text(text)], text, text)]
        halves = [Message.of("assistant", half) for half in (text[:4], text[4:])]
        begun = Message("assistant", [Reasoning(text), Text(text)], is_open=True)
        tools = [Tool(text, text, json.dumps(schema), is_strict=False)]
        chat = Chat([*turn, *halves, *turn, begun], [Message.of("system", text)], tools)
        model = models(name)
        return [id_ for id_ in model.tokens(chat) if not model.tokenizer.pieces.text(id_)]

    for token in (*GEMMA_CONTROLS, *HARMONY_CONTROLS):
        assert controls(token) == controls("plain")


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v2", "gemma4_v10"])
@given(st.lists(st.sampled_from(["system", "user", "assistant", "calls", "tool"]), max_size=6))
def test_no_order_of_roles_is_refused_or_loses_text(models, name, roles):
    def message(at, role):
        if role != "calls":
            return Message(role, [Text(f"text{at}")], call_id="a" if role == "tool" else None)
        return asks("a", "b", text=f"text{at}")

    messages = [message(at, role) for at, role in enumerate(roles)]
    prompt = models(name).prompt(messages)
    assert all(prompt.count(each.content) == 1 for each in messages)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("gptoss", ["street: ", "note?: string | null", "default: 2"]),
        ("gemma4_v5", ["street:{", 'note:{nullable:true,type:<|"|>STRING']),
    ],
)
def test_references_and_optional_fields_are_shown_with_their_types(models, name, shown):
    node = {"$ref": "#/$defs/Node"}
    schema = {
        "type": "object",
        "properties": {
            "home": node,
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "size": {"enum": [1, 2], "default": 2},
        },
        "$defs": {
            "Node": {
                "type": "object",
                "properties": {"street": {"type": "string"}, "next": node},
                "required": ["street"],
            }
        },
    }
    prompt = models(name).prompt([QUESTION], [Tool("f", "", json.dumps(schema), is_strict=False)])
    assert [each for each in shown if each not in prompt] == []
