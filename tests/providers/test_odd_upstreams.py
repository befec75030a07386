"""Chat upstreams that stream calls, or end a reply, in ways of their own."""

import json
import time

import pytest

from tests.support.fake_upstream import chunk, event
from tests.support.providers.clients import CLIENTS, Client

CALLS = [("weather", {"city": "Oslo"}), ("time", {"city": "Köln"})]


@pytest.fixture
def upstream(fake):
    return fake()


@pytest.fixture
def connect(front, upstream):
    server = front(upstream.url)
    return lambda api: CLIENTS[api](server.url, "remote", tools=["weather", "time"])


def paced(*chunks, end=b""):
    """Chunks that arrive together are merged, which would hide their order."""

    def body():
        for each in chunks:
            yield event(each)
            time.sleep(0.01)
        yield end

    return 200, {}, body()


def alternating(label):
    """`label` gives what each piece of a call has in place of its name."""
    openings = [{"id": f"c{at}", "function": {"name": name}} for at, (name, _) in enumerate(CALLS)]
    yield from (chunk(tool_calls=[label(at) | each]) for at, each in enumerate(openings))
    for start in (0, 8, 16):
        for at, (_, arguments) in enumerate(CALLS):
            piece = json.dumps(arguments)[start : start + 8]
            yield chunk(tool_calls=[label(at) | {"function": {"arguments": piece}}])
    yield chunk(finish_reason="tool_calls")


@pytest.mark.parametrize("label", [lambda at: {"index": at}, lambda at: {"id": f"c{at}"}])
def test_calls_whose_pieces_alternate_each_come_whole(connect, upstream, label):
    upstream.rule = lambda _: paced(*alternating(label))
    clients = {api: connect(api) for api in CLIENTS}
    for client in clients.values():
        assert client.ask("Well?").calls == CALLS
    items = [each.output_index for each in clients["responses"].events[2:-1]]
    blocks = [each.index for each in clients["anthropic"].events if hasattr(each, "index")]
    assert (items, blocks) == (sorted(items), sorted(blocks))


def test_done_ends_a_reply_that_has_no_finish_reason_and_a_break_does_not(connect, upstream):
    for api in CLIENTS:
        upstream.cues = [paced(chunk("Hi"), end=b"data: [DONE]\n\n"), paced(chunk("Hi"))]
        assert connect(api).ask("Well?")[:4] == ("Hi", "", [], "")
        with pytest.raises(Client.sdk_errors, match="ended early"):
            connect(api).ask("Well?")


def test_an_id_that_recurs_in_every_turn_is_made_unique(connect, upstream):
    call = {"index": 0, "id": "call_0", "function": {"name": "time", "arguments": "{}"}}
    upstream.rule = lambda _: (200, {}, [chunk(None, "tool_calls", tool_calls=[call])])
    for api in CLIENTS:
        client = connect(api)
        client.ask("Well?")
        for result in ("one", "two", "three"):
            client.give(result)
        _, *turns = upstream.bodies[-1]["messages"]
        ids = [each["tool_calls"][0]["id"] for each in turns[::2]]
        assert [each["tool_call_id"] for each in turns[1::2]] == ids
        assert len(set(ids)) == 3


def test_a_limit_beyond_the_context_is_lowered_before_it_is_sent(front, upstream):
    upstream.models = {"data": [{"id": "remote", "max_model_len": 8192}]}
    assert front(upstream.url).chat("Hi", max_tokens=32000).is_success
    (body,) = upstream.bodies
    assert 8000 < body["max_tokens"] < 8192
