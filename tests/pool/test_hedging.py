"""A second upstream joins in when the first is slow, and a conversation stays where it is."""

import threading

from briskgate.gateway.models.remote.hedging import BURST, Hedging
from tests.support.fake_upstream import after, chunk, event
from tests.support.server import text, user
from tests.support.waiting import eventually


def test_the_first_to_speak_wins_and_the_other_is_closed(front, fake):
    is_closed = threading.Event()

    def stalling():
        try:
            while True:
                yield from (b": wait\n\n" for _ in after(0.02))
        finally:
            is_closed.set()

    near = fake("near")
    far = fake("far", 0.3)
    server = front(near.url, far.url, hedge_after_ms=100)
    near.cues = [(200, {}, stalling())]
    assert text(server.chat("hi")) == "far"
    assert is_closed.wait(30)
    assert (server.metric("hedges_sent_total"), server.metric("hedges_won_total")) == (1, 1)
    assert server.metric("upstream_requests_total", outcome="lost") == 1
    assert server.metric("generation_tokens_total") == 1


def test_a_hedge_that_is_refused_spoils_nothing_and_none_goes_to_one_that_rests(front, fake):
    near = fake("near")
    far = fake("far", 0.6)
    server = front(near.url, far.url, hedge_after_ms=50)
    far.distance = 0
    far.cues = [(400, {}, {}), (429, {"Retry-After": "100"}, {})]
    near.rule = lambda _: (200, {}, after(0.2))
    assert [text(server.chat("hi")) for _ in range(3)] == ["late"] * 3
    assert (len(far.requests), server.metric("hedges_won_total")) == (2, 0)


def test_a_stream_that_has_spoken_is_not_hedged(front, fake):
    def pausing():
        yield event(chunk("a"))
        yield from after(1.2, "b")

    near = fake("near")
    server = front(near.url, fake("far", 0.3).url, hedge_after_ms=1000)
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


def test_a_conversation_stays_on_one_of_upstreams_that_are_as_fast(front, fake):
    server = front(*(fake(name, 0.05).url for name in "abc"))
    homes = set()
    for number in range(12):
        messages = user(f"Chat {number}")
        for _ in range(3):
            said = text(server.chat("", messages=messages))
            messages += [{"role": "assistant", "content": said}, *user("More")]
        homes.add(tuple({each["content"] for each in messages[1::2]}))
    assert len(homes) > 1
    assert sum(len(each) == 1 for each in homes) >= len(homes) - 1  # a busy machine can move one
    eventually(lambda: server.metric("num_requests_running") == 0)
