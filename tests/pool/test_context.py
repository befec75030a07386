"""Turns are dropped only on an upstream's word, and the client is told how many."""

import json

import pytest

from briskgate.gateway.models.remote.errors import read_status
from briskgate.gateway.models.remote.listing import read_listing
from tests.support.fake_upstream import FakeUpstream, after, chunk, event
from tests.support.server import CHAT, UNCACHED, Server, events, text, user

CONTEXT = 4096
LONGEST = "This model's maximum context length is {context} tokens. However, "
WORDINGS = {
    "vllm": LONGEST + "you requested {total} tokens ({prompt} in the messages, {reply} in the "
    "completion). Please reduce the length of the messages or completion.",
    "vllm 0.11": "'max_tokens' or 'max_completion_tokens' is too large: {reply}. This model's "
    "maximum context length is {context} tokens and your request has {prompt} input tokens.",
    "sglang": "The input ({prompt} tokens) is longer than the model's context length ({context} "
    "tokens).",
    "sglang total": "Requested token count exceeds the model's maximum context length of {context} "
    "tokens. You requested a total of {total} tokens: {prompt} tokens from the input messages and "
    "{reply} tokens for the completion.",
    "llama.cpp": "request ({prompt} tokens) exceeds the available context size ({context} tokens)",
    "openai": "Input tokens exceed the configured limit of {context} tokens. Your messages "
    "resulted in {prompt} tokens. Please reduce the length of the messages.",
    "openrouter": "This endpoint's maximum context length is {context} tokens. However, you "
    "requested about {total} tokens ({prompt} of text input, {reply} in the output).",
    "anthropic": "prompt is too long: {prompt} tokens > {context} maximum",
    "gemini": "The input token count ({prompt}) exceeds the maximum number of tokens allowed "
    "({context}).",
}
UNCOUNTED = {
    "at least": LONGEST + "you requested {reply} output tokens and your prompt contains at least "
    "{floor} input tokens, for a total of at least {over} tokens.",
    "no numbers": "Your input exceeds the context window of this model.",
}


class Counting(FakeUpstream):
    """Counts a word as a token, however long it is, and refuses what is over its context."""

    def __init__(self, listed=None, owner="vllm", context=CONTEXT):
        super().__init__()
        self.context = context
        self.wording = WORDINGS["vllm"]
        self.reply = "ok"
        self.rule = self._answer
        if listed:
            self.models = {"data": [{"id": "m", "owned_by": owner, "max_model_len": listed}]}

    def _answer(self, body):
        prompt = sum(len(each["content"].split()) for each in body["messages"])
        reply = body.get("max_tokens", 0)
        if prompt + max(reply, 1) > self.context:
            numbers = {"total": prompt + reply, "floor": self.context - reply + 1}
            message = self.wording.format(
                context=self.context, over=self.context + 1, prompt=prompt, reply=reply, **numbers
            )
            return 400, {}, {"error": {"message": message}}
        words = self.reply.split()[: self.context - prompt]
        reason = "stop" if words == self.reply.split() else "length"
        usage = {"prompt_tokens": prompt, "completion_tokens": len(words)}
        return 200, {}, [chunk(" ".join(words), reason), {"choices": [], "usage": usage}]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, cache_dir):
    upstreams = {
        "million": Counting(10**6, context=10**6),
        "unlisted million": Counting(context=10**6),
        "stated": Counting(),
        "listed": Counting(CONTEXT),
        "unlisted": Counting(),
        "capped": Counting(10**6, context=10**6),
        "ollama": Counting(context=10**6),  # it refuses nothing
    }
    upstreams["ollama"].models = {"data": [{"id": "m:latest", "owned_by": "library"}]}
    upstreams["ollama"].loaded = {"models": [{"name": "m:latest", "context_length": CONTEXT}]}
    models = [
        {"model": "m", "name": name, "upstreams": [each.url]}
        | ({"max_context": CONTEXT} if name in ("stated", "capped") else {})
        for name, each in upstreams.items()
    ]
    both = [upstreams["listed"].url, {"url": upstreams["million"].url, "weight": 0}]
    models.append({"model": "m", "name": "both", "upstreams": both})
    folder = tmp_path_factory.mktemp("context")
    (folder / "config.yaml").write_text(json.dumps({"models": models}))
    with Server(folder, cache_dir, "--config", folder / "config.yaml") as server:
        yield server.wait_until_ready(), upstreams
    for each in upstreams.values():
        each.close()


def chat_of(turns, words, word="a"):
    """It ends with a question."""
    messages = [{"role": "system", "content": "S"}]
    for number in range(turns):
        messages += [
            *user(f"{number} " + f"{word} " * words),
            {"role": "assistant", "content": "k"},
        ]
    return [*messages, *user("Last")]


def ask(server, model, messages, **fields):
    return server.chat("", UNCACHED, model=model, messages=messages, **fields)


def dropped(reply):
    assert reply.status_code == 200, reply.text
    return int(reply.headers["x-dropped-turns"])


@pytest.mark.parametrize("name", WORDINGS)
def test_a_refusal_gives_the_context_and_the_prompts_length(name):
    message = WORDINGS[name].format(context=4096, prompt=5000, reply=100, total=5100)
    refusal = read_status(400, {}, json.dumps({"error": {"message": message}}).encode())
    assert (refusal.overflow, refusal.code) == ((4096, 5000), "context_length_exceeded")


def test_llama_cpps_numbers_are_read_from_its_fields_and_through_ollama():
    error = {"type": "exceed_context_size_error", "n_prompt_tokens": 351, "n_ctx": 256}
    refusal = read_status(500, {}, json.dumps({"error": error}).encode())
    assert (refusal.overflow, refusal.is_requests_fault) == ((256, 351), True)
    inner = error | {"message": WORDINGS["llama.cpp"].format(prompt=351, context=256)}
    wrapped = {"error": {"message": json.dumps({"error": inner})}}
    assert read_status(400, {}, json.dumps(wrapped).encode()).overflow == (256, 351)
    other = {"error": {"message": "max_tokens is too large: 9. This model supports at most 5."}}
    assert read_status(400, {}, json.dumps(other).encode()).overflow is None


@pytest.mark.parametrize(
    ("listed", "server", "context"),
    [
        ({"id": "m", "owned_by": "vllm", "max_model_len": 8}, "vllm", 8),
        ({"id": "m", "context_length": 8}, "", 8),
        ({"id": "x.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 8}}, "llamacpp", 8),
        ({"id": "x.gguf", "owned_by": "llamacpp", "meta": {"n_ctx_train": 8}}, "llamacpp", None),
        ({"id": "m:latest", "owned_by": "library"}, "ollama", None),
        ({"id": "m", "owned_by": "system", "max_model_len": "many"}, "system", None),
    ],
)
def test_a_listing_gives_the_context_that_is_served(listed, server, context):
    assert read_listing(json.dumps({"data": [listed]}).encode(), "m")[:2] == (server, context)


@pytest.mark.parametrize("model", ["million", "unlisted million"])
def test_a_long_context_gets_all_of_a_chat_whether_it_is_sent_or_stored(shared, model):
    server, upstreams = shared
    messages = chat_of(8, 30_000, "wordiness")  # 2.4 MB
    assert dropped(ask(server, model, messages, conversation=model)) == 0
    assert upstreams[model].bodies[-1]["messages"] == messages
    assert dropped(ask(server, model, user("More"), conversation=model)) == 0
    assert upstreams[model].bodies[-1]["messages"][: len(messages)] == messages


@pytest.mark.parametrize("model", ["stated", "listed"])
def test_a_chat_that_fits_stays_whole_though_its_bytes_suggest_otherwise(shared, model):
    server, upstreams = shared
    messages = chat_of(10, 250, "abundantly")
    assert dropped(ask(server, model, messages)) == 0
    assert upstreams[model].bodies[-1]["messages"] == messages


@pytest.mark.parametrize("model", ["stated", "unlisted"])
@pytest.mark.parametrize("name", ["vllm", "sglang", *UNCOUNTED])
def test_a_chat_that_is_refused_loses_its_oldest_turns(shared, model, name):
    server, upstreams = shared
    upstream = upstreams[model]
    upstream.wording = (WORDINGS | UNCOUNTED)[name]
    messages = chat_of(20, 250)  # at four bytes to a token, this would fit
    reply = ask(server, model, messages, stream=True, max_tokens=100)
    assert 4 <= dropped(reply) <= 15
    sent = upstream.bodies[-1]
    assert sent["messages"] == [messages[0], *messages[1 + 2 * dropped(reply) :]]
    assert (sent["max_tokens"], events(reply)[1]) == (100, True)

    for refused in (
        ask(server, model, messages, truncation="disabled"),
        ask(server, model, [*messages, *user("a " * CONTEXT)]),
    ):
        assert refused.status_code == 400
        assert refused.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("name", "limit"), [("vllm", CONTEXT - 1010), ("at least", None)])
def test_a_reply_limit_that_cannot_fit_gives_way_before_any_turn(shared, name, limit):
    server, upstreams = shared
    upstream = upstreams["unlisted"]
    upstream.wording = (WORDINGS | UNCOUNTED)[name]
    assert dropped(ask(server, "unlisted", chat_of(4, 250), max_tokens=32_000)) == 0
    assert upstream.bodies[-1].get("max_tokens") == limit


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_growing_chat_keeps_room_for_its_replies_and_is_seldom_cut(shared, is_stored):
    server, upstreams = shared
    upstream = upstreams["listed"]
    upstream.reply = "a " * 500
    calls = len(upstream.requests)
    messages = []
    counts = []
    for number in range(16):
        messages += user(f"Question {number} {is_stored}")
        if is_stored:
            reply = ask(server, "listed", messages[-1:], conversation="growing")
        else:
            reply = ask(server, "listed", messages)
        assert reply.json()["choices"][0]["finish_reason"] == "stop"
        assert upstream.bodies[-1]["messages"] == messages[2 * dropped(reply) :]
        messages.append({"role": "assistant", "content": text(reply)})
        counts.append(dropped(reply))
    upstream.reply = "ok"
    assert (counts[:7], len(upstream.requests) - calls) == ([0] * 7, 16)
    assert 2 <= len(set(counts)) <= 4


def test_a_stored_cut_holds_for_its_model_alone(shared):
    server, upstreams = shared
    upstream = upstreams["unlisted"]
    upstream.wording = WORDINGS["vllm"]
    cut = dropped(ask(server, "unlisted", chat_of(20, 250), conversation="moving"))
    calls = len(upstream.requests)
    assert dropped(ask(server, "unlisted", user("More"), conversation="moving")) == cut > 0
    assert len(upstream.requests) == calls + 1
    assert dropped(ask(server, "unlisted million", user("More"), conversation="moving")) == 0


def test_an_upstream_with_a_larger_context_takes_what_another_refuses(shared):
    server, upstreams = shared
    calls = len(upstreams["listed"].requests)
    assert dropped(ask(server, "both", chat_of(20, 250))) == 0
    assert len(upstreams["listed"].requests) > calls


def test_a_context_set_below_the_upstreams_is_kept_to(shared):
    server, _ = shared
    assert dropped(ask(server, "capped", chat_of(20, 250, "abc"))) > 0


def test_what_ollama_would_cut_in_silence_is_reported_or_refused(shared):
    server, upstreams = shared
    assert dropped(ask(server, "ollama", chat_of(12, 250, "abc"))) == 0
    messages = chat_of(20, 250, "abc")
    turns = dropped(ask(server, "ollama", messages))
    assert turns >= 4
    assert upstreams["ollama"].bodies[-1]["messages"] == [messages[0], *messages[1 + 2 * turns :]]
    for refused in (
        ask(server, "ollama", messages, truncation="disabled"),
        ask(server, "ollama", user("abc " * CONTEXT)),
    ):
        assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_no_turn_is_dropped_once_the_client_has_been_told_of_none(shared):
    server, upstreams = shared

    def late():
        yield from (b"" for _ in after(2))
        yield event({"error": {"message": UNCOUNTED["no numbers"], "code": 400}})

    upstreams["unlisted"].cues = [(200, {}, late())]
    body = {"model": "unlisted", "messages": chat_of(2, 5), "stream": True}
    reply = server.http.post(CHAT, json=body)
    assert events(reply)[0][-1]["error"]["code"] == "context_length_exceeded"
