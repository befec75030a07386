"""Fallbacks across providers, the time to a first token, and weights."""

import json
import re
from collections import Counter

import pytest

from tests.support import scripted
from tests.support.providers.base import Plan
from tests.support.providers.clients import CLIENTS
from tests.support.server import CHAT, events, text, user

CALLS = [("weather", {"city": "Oslo"})]


def on(name, *upstreams, **keys):
    return {"model": name, "upstreams": [each.entry() for each in upstreams], **keys}


def down(heard):
    """It passes health checks, and so is asked each time."""
    return Plan("Up") if heard.is_check else Plan(error=503)


def test_fallbacks_are_tried_in_order_and_each_is_named(
    start_upstream, serve_models, scripted_model
):
    claude, gemini = start_upstream("anthropic"), start_upstream("gemini")
    local = {"model": str(scripted_model), "name": "local"}
    server = serve_models(on("a", claude, fallback=["b", "local"]), on("b", gemini), local)
    assert server.chat("Hi", model="a").headers["x-served-by"] == "a[0]"

    claude.script = down
    response = server.chat("Hi", model="a")
    assert (text(response), response.json()["model"]) == ("gemini", "b")
    assert response.headers["x-served-by"] == "b[0]"
    assert response.headers["x-passed-over"] == "a[0]=error, a[0]=error, a=no_upstream"
    logged = server.logged(response)
    assert (logged["model"], logged["upstream"], logged["fallback_from"]) == ("b", gemini.url, "a")
    assert server.metric("passed_over_total", model="a", upstream=claude.url, reason="error") == 2

    gemini.script = lambda _: Plan(error=429)
    response = server.chat("Hi", model="a")
    assert (text(response), response.headers["x-served-by"]) == ("Hi", "local")
    assert response.headers["x-passed-over"].endswith("b=upstream_busy")


@pytest.mark.parametrize("client_api", CLIENTS)
def test_a_signature_goes_to_no_other_provider(start_upstream, serve_models, client_api):
    """Each provider in turn takes a step of one tool loop, and then each takes another."""
    chain = [
        start_upstream(api) for api in ("anthropic", "anthropic", "responses", "gemini", "openai")
    ]
    names = list("abcde")
    models = [on(name, each) for name, each in zip(names, chain, strict=True)]
    server = serve_models(models[0] | {"fallback": names[1:]}, *models[1:])
    client = CLIENTS[client_api](server.url, "a", tools=["weather"], effort="low")

    for each in chain:
        each.script = down
    for step, chosen in enumerate(chain * 2):
        chosen.plans = [Plan(thought=f"Step {step}", calls=CALLS)]
        assert (client.give("-3") if step else client.ask("Hi")).calls == CALLS
        own = [f"Step {step - 5}"] if step >= 5 and chosen.api != "openai" else []
        assert chosen.heard[-1].signed == own
    for each in chain:
        sent = json.dumps([heard.body for heard in each.heard])
        others = (
            signer.sign(f"Step {at}") for at, signer in enumerate(chain * 2) if signer is not each
        )
        assert not [signature for signature in ("bg1_", *others) if signature in sent]
        assert not [
            refusal for refusal in each.refusals if re.search("signature|encrypted", refusal)
        ]


def test_a_budgets_turn_that_another_model_began_goes_on_without_thinking(
    start_upstream, serve_models
):
    gemini, claude = start_upstream("gemini"), start_upstream("anthropic")
    server = serve_models(on("a", gemini, fallback="b"), on("b", claude))
    client = CLIENTS["anthropic"](server.url, "a", tools=["weather"])
    client.fields["thinking"] = {"type": "enabled", "budget_tokens": 2000}
    gemini.plans = [Plan(thought="Hm", calls=CALLS)]
    gemini.script = down
    client.ask("Hi")
    assert client.give("-3").text == "anthropic"
    assert (claude.heard[-1].thinking, claude.refusals) == (None, [])


def test_an_overflow_goes_to_a_fallback_that_has_the_room(
    start_upstream, serve_models, scripted_model
):
    small, smaller, large = (start_upstream("anthropic", size) for size in (2000, 500, 5000))
    local = {
        "model": str(scripted_model),
        "name": "a",
        "fallback": ["smaller", "small", "large"],
    }
    server = serve_models(local, on("smaller", smaller), on("small", small), on("large", large))
    response = server.chat("word " * 2000, model="a")
    assert response.headers["x-served-by"] == "large[0]"
    assert (
        response.headers["x-passed-over"]
        == "a=context_length_exceeded, small=context_length_exceeded"
    )
    assert not smaller.paths
    error = server.chat("word " * 5000, model="a").json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_a_default_that_a_fallback_lacks_is_no_400(start_upstream, serve_models, scripted_model):
    claude = start_upstream("anthropic")
    defaults = {"early_stop": {"reasoning_tokens": 8}, "sampling": {"min_p": 0.1}}
    local = {"model": str(scripted_model), "name": "a", "fallback": "b", **defaults}
    server = serve_models(local, on("b", claude, **defaults))
    long = "word " * 2000
    assert text(server.chat(long, model="a")) == "anthropic"
    response = server.chat(long, model="a", early_stop={"reasoning_tokens": 4})
    assert "early_stop.reasoning_tokens" in response.headers["x-dropped-fields"]
    # What the client itself asks for, and the fallback cannot give, leaves the first error.
    assert server.chat(long, model="a", seed=1).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_late_first_token_moves_the_request_on(start_upstream, serve_models, stream):
    first, second, last = (start_upstream(api) for api in ("openai", "anthropic", "gemini"))
    timeout = {"first_token_timeout_ms": 300}
    entries = [first.entry(weight=1), second.entry(weight=0)]
    server = serve_models(
        {"model": "a", "upstreams": entries, "fallback": "b", **timeout}, on("b", last, **timeout)
    )
    first.plans = [Plan("never", wait=5)]
    second.plans = [Plan("never", wait=5)]
    last.plans = [Plan("late", wait=0.6)]  # with nowhere left to go, it is waited for
    response = server.chat("Hi", model="a", stream=stream)
    assert response.headers["x-served-by"] == "b[0]"
    assert response.headers["x-passed-over"] == "a[0]=timeout, a[1]=timeout, a=no_upstream"
    assert events(response)[1] if stream else text(response) == "late"


def test_a_thought_counts_as_a_first_token(start_upstream, serve_models):
    first, last = start_upstream("openai"), start_upstream("gemini")
    server = serve_models(on("a", first, fallback="b", first_token_timeout_ms=2500), on("b", last))
    first.plans = [Plan("Done.", "A slow thought.", pace=1)]  # it thinks at 1 s, and speaks at 3
    assert text(server.chat("Hi", model="a")) == "Done."


def test_a_local_model_that_is_late_falls_back(start_upstream, serve_models, tmp_path):
    slow = scripted.write_model(tmp_path, step_seconds=1.0)
    local = {"model": str(slow), "name": "a", "fallback": "b", "first_token_timeout_ms": 200}
    server = serve_models(local, on("b", start_upstream("responses")))
    response = server.chat("Hi", model="a")
    assert (text(response), response.headers["x-passed-over"]) == (
        "responses",
        "a=first_token_timeout",
    )


def test_weights_split_chats_and_each_stays_where_it_began(start_upstream, serve_models):
    main, canary = start_upstream("openai"), start_upstream("anthropic")
    server = serve_models(
        {"model": "m", "upstreams": [main.entry(weight=4), canary.entry(weight=1)]}
    )
    firsts = [text(server.chat(f"Question {number}")) for number in range(150)]
    assert 10 <= Counter(firsts)["anthropic"] <= 55  # 30, give or take over four deviations
    for number, first in enumerate(firsts[:30]):
        messages = [
            *user(f"Question {number}"),
            {"role": "assistant", "content": first},
            *user("More"),
        ]
        assert text(server.http.post(CHAT, json={"messages": messages})) == first
    canary.script = down
    assert {text(server.chat(f"Question {number}")) for number in range(20)} == {"openai"}


def test_a_default_or_a_dropped_field_rules_no_upstream_out(start_upstream, serve_models):
    chat, gemini = start_upstream("openai"), start_upstream("gemini")
    entries = [chat.entry(weight=1), gemini.entry(weight=0, drop=["top_k", "colour"])]
    server = serve_models({"model": "m", "upstreams": entries, "sampling": {"min_p": 0.05}})
    chat.checks_types = False
    chat.script = down
    response = server.chat("Hi", top_k=5, colour="red")
    assert (text(response), response.headers["x-dropped-fields"]) == (
        "gemini",
        "colour, min_p, top_k",
    )
    assert "generationConfig" not in gemini.heard[-1].body
    assert server.chat("Hi", min_p=0.5).status_code == 503


def test_a_revoked_key_fails_over_though_it_is_not_to_be_retried(fake, front):
    revoked, sound = fake("revoked"), fake("sound")
    revoked.rule = lambda _: (401, {"x-should-retry": "false"}, {"error": {"message": "No"}})
    server = front(revoked.url, fallback="b", more=[{"model": "b", "upstreams": [sound.url]}])
    assert text(server.chat("Hi", model="remote")) == "sound"


def test_a_stream_whose_headers_went_early_says_who_answered(gateway, upstreams):
    upstreams["gemini"].plans = [Plan("Late", wait=1.3)]
    response = gateway.chat("Hi", model="gemini", stream=True)
    assert response.headers.get("x-served-by") or ": x-served-by: gemini[0]\n\n" in response.text
