"""A second upstream joins in when the first is slow, and a conversation stays where it is."""

import threading

from briskgate.gateway.models.remote.hedging import BURST, Hedging
from briskgate.gateway.models.remote.upstream import TIMINGS, Upstream, choose
from briskgate.settings import ModelEntry
from tests.support.fake_upstream import after, chunk, event
from tests.support.server import text


def test_the_first_to_speak_wins_and_the_other_is_closed(front, fake):
    is_closed = threading.Event()

    def stalling():
        try:
            while True:
                yield from (b": wait\n\n" for _ in after(0.02))
        finally:
            is_closed.set()

    near = fake("near")
    far = fake("far")
    server = front(near.url, spare=far.url, hedge_after_ms=100)
    near.cues = [(200, {}, stalling())]
    assert text(server.chat("hi")) == "far"
    assert is_closed.wait(30)
    assert (server.metric("hedges_sent_total"), server.metric("hedges_won_total")) == (1, 1)
    assert server.metric("upstream_requests_total", outcome="lost") == 1
    assert server.metric("generation_tokens_total") == 1


def test_a_hedge_that_is_refused_spoils_nothing_and_none_goes_to_one_that_rests(front, fake):
    near = fake("near")
    far = fake("far")
    server = front(near.url, spare=far.url, hedge_after_ms=50)
    far.cues = [(400, {}, {}), (429, {"Retry-After": "100"}, {})]
    near.rule = lambda _: (200, {}, after(1))
    assert [text(server.chat("hi")) for _ in range(3)] == ["late"] * 3
    assert (len(far.requests), server.metric("hedges_won_total")) == (2, 0)


def test_a_stream_that_has_spoken_is_not_hedged(front, fake):
    def pausing():
        yield event(chunk("a"))
        yield from after(2.5, "b")

    near = fake("near")
    server = front(near.url, spare=fake("far").url, hedge_after_ms=2000)
    near.cues = [(200, {}, pausing())]
    assert (text(server.chat("hi")), server.metric("hedges_sent_total")) == ("ab", 0)


def test_hedges_are_a_tenth_of_requests_beyond_a_burst():
    hedging = Hedging(1)
    taken = 0
    for _ in range(1000):
        hedging.admit()
        taken += hedging.take()
    assert 100 <= taken <= 100 + BURST


def test_auto_waits_for_the_recent_p95_unless_that_is_a_stall():
    hedging = Hedging("auto")
    assert hedging.admit() is None
    for n in range(1, 101):
        hedging.note_first_token(n / 1000)
    assert hedging.admit() == 0.095
    for _ in range(7):
        hedging.note_first_token(2)
    assert hedging.admit() < 0.2


def test_a_conversation_stays_on_one_of_upstreams_that_are_as_fast():
    model = ModelEntry(model="m", upstreams=[f"http://{name}/v1" for name in "abcd"])
    upstreams = [Upstream(each, model) for each in model.upstreams]

    def homes(*timings):
        for upstream, seconds in zip(upstreams, timings, strict=True):
            for _ in range(TIMINGS):
                upstream.note_first_token(seconds)
        return [choose(upstreams, f"chat {number}") for number in range(30)]

    before = homes(0.10, 0.12, 0.14, 0.5)
    assert set(before) == set(upstreams[:3])
    assert homes(0.14, 0.12, 0.10, 0.5) == before
    after_one_slowed = homes(0.5, 0.12, 0.10, 0.5)
    assert {old for old, new in zip(before, after_one_slowed, strict=True) if old != new} == {
        upstreams[0]
    }
