"""Guessing as a client and an operator see it."""

import json

import pytest

from tests.support import scripted
from tests.support.server import UNCACHED, bearer, events, text, user
from tests.support.tiny_models import edit_config, write_model
from tests.support.waiting import eventually

SAYING = "Quick wolves jump by my barn, fetching six dogs."
UNREAD = {"Cache-Control": "no-cache"}
KEYS = ("--api-key", "shop:s", "--api-key", "bank:b", "--admin-key", "ops:root")


@pytest.fixture(scope="module")
def echo_model(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("echo"), runner="cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


def prediction(content):
    return {"type": "content", "content": content}


def counts(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def remembers(server, key, headers=UNCACHED):
    """Whether earlier replies give guesses for 60 seeded random tokens, which follow the echo."""
    before = server.metric("drafts_accepted_total", source="replies")
    fields = {"temperature": 1, "seed": 1, "min_tokens": 60, "max_tokens": 60}
    assert server.chat("", headers | bearer(key), **fields).is_success
    return server.metric("drafts_accepted_total", source="replies") > before + 15


def test_a_prediction_is_counted_in_the_usage_however_the_reply_is_delivered(serve, echo_model):
    server = serve("--model", echo_model, scripted=True)
    guess = SAYING.replace("barn", "1234")
    whole = server.sdk.chat.completions.create(
        model=str(echo_model), messages=user(SAYING), prediction=prediction(guess)
    )
    accepted, rejected = counts(whole.usage.model_dump())
    assert whole.choices[0].message.content == SAYING
    assert accepted + rejected == len(guess)
    assert 4 <= rejected <= 7
    assert server.metric("drafts_accepted_total", source="prediction") > 10

    parts = [{"type": "text", "text": part} for part in (guess[:9], guess[9:])]
    stream = {"prediction": prediction(parts), "stream": True}
    for headers, cache in ((UNCACHED, "BYPASS"), ({}, "HIT")):
        response = server.chat(SAYING, headers, stream_options={"include_usage": True}, **stream)
        assert response.headers["x-cache"] == cache
        assert counts(events(response)[0][-1]["usage"]) == (accepted, rejected)

    twice = server.chat(SAYING, n=2, prediction=prediction(guess))
    assert counts(twice.json()["usage"]) == (2 * accepted, 2 * rejected)
    stopped = server.chat(SAYING, stop="jump", prediction=prediction(SAYING))
    assert (text(stopped), counts(stopped.json()["usage"])[0]) == ("Quick wolves ", 17)
    details = server.chat(SAYING).json()["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": 0}

    for odd in ("", "<|end|>", "x" * 3_000_000):
        assert text(server.chat(SAYING, prediction=prediction(odd))) == SAYING
    for bad in ("text", {"content": "a"}, prediction(5), prediction([{"type": "image_url"}])):
        refusal = server.chat(SAYING, prediction=bad)
        assert (refusal.status_code, "prediction" in refusal.json()["error"]["param"]) == (
            400,
            True,
        )


def test_a_prediction_that_is_not_used_counts_nothing(scripted_server):
    response = scripted_server.chat(SAYING, prediction=prediction(SAYING))
    assert (text(response), counts(response.json()["usage"])) == (SAYING, (0, 0))


def test_the_index_is_a_tenants_own_and_is_emptied_by_a_purge_or_a_deletion(serve, echo_model):
    server = serve("--model", echo_model, *KEYS, scripted=True)
    shop = bearer("s")
    assert [remembers(server, "s"), remembers(server, "s", UNREAD)] == [False, False]
    assert [remembers(server, "s"), remembers(server, "b", UNREAD)] == [True, False]

    def conversation():
        return server.http.post(
            "/v1/conversations", json={"items": user("Hi")}, headers=shop
        ).json()

    def item():
        path = f"/v1/conversations/{conversation()['id']}/items"
        return f"{path}/{server.http.get(path, headers=shop).json()['first_id']}"

    asking = {"input": "Hi", "max_output_tokens": 16}
    response = server.http.post("/v1/responses", json=asking, headers=shop).json()
    for path in (
        "/v1/cache",
        f"/v1/conversations/{conversation()['id']}",
        item(),
        f"/v1/responses/{response['id']}",
    ):
        assert remembers(server, "s"), path
        assert server.http.delete(path, headers=shop).is_success
        assert not remembers(server, "s", UNREAD), path
    assert remembers(server, "b")
    assert server.http.delete("/v1/cache", headers=bearer("root")).is_success
    assert not remembers(server, "b")


def test_a_purge_reaches_the_index_of_another_replica(serve, echo_model, redis_server):
    flags = ("--model", echo_model, "--redis-url", redis_server.url, *KEYS)
    one, other = (serve(*flags, scripted=True) for _ in range(2))
    for key in "sb":
        remembers(other, key, UNREAD)
        assert remembers(other, key)
    assert one.http.delete("/v1/cache", headers=bearer("s")).is_success
    eventually(lambda: not remembers(other, "s"))
    assert remembers(other, "b")


def test_a_draft_model_is_loaded_counted_and_replaced_with_its_worker(serve, model, tmp_path):
    draft = write_model(tmp_path / "draft", num_hidden_layers=1, vocab_size=320)
    server = serve("--model", model, "--draft-model", f"{draft}:8bit", "--kv-cache-mb", 8)
    (worker,) = server.workers()
    own = worker["draft"]
    assert (worker["draft_model"], own["quantization"]) == (str(draft), "8bit")
    assert (own["kv_blocks"], own["kv_bytes"] * 2) == (worker["kv_blocks"], worker["kv_bytes"])
    memory = worker["weight_bytes"] + 8 * 2**20 + own["weight_bytes"] + own["kv_bytes"]
    assert server.metric("model_memory_bytes") == memory

    expected = text(server.chat("Hello", UNCACHED, max_tokens=30))
    server.children()[0].kill()
    assert text(server.chat("Hello", UNCACHED, max_tokens=30)) == expected
    assert server.workers()[0]["draft"] == own


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("spoil", "flags", "reason"),
    [
        (swap_two_tokens, [], "another vocabulary: token"),
        (lambda folder: edit_config(folder, hidden_act="mish"), [], "the activation 'mish'"),
        (lambda folder: (folder / "config.json").unlink(), [], "The draft model"),
        (str, ["--quantization", "none"], "needs the CPU kernels"),
        (str, ["--no-speculation"], "speculation is off"),
        (str, ["--kv-cache-mb", 8, "--memory-budget-mb", 12], "with the draft model's"),
    ],
)
def test_a_draft_that_cannot_work_stops_the_start(serve, model, tmp_path, spoil, flags, reason):
    spoil(draft := write_model(tmp_path / "draft"))
    server = serve("--model", model, "--draft-model", draft, *flags, wait=False)
    assert server.process.wait(300) != 0
    assert server.logs(reason)
    assert "Traceback" not in server.log


def test_a_small_sibling_is_suggested_once(serve, tmp_path):
    model = write_model(tmp_path / "Qwen3-8B")
    server = serve("--model", model, "--lazy", "--idle-timeout", 0.1)
    for _ in range(2):
        assert server.chat("Hello", UNCACHED, max_tokens=1).is_success
        eventually(lambda: not server.workers())
    assert server.log.count("--draft-model Qwen/Qwen3-0.6B") == 1
