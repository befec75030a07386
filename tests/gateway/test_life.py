"""A request's life, with no server: what each stage holds, and gives back however it ends."""

import asyncio
import gc
import weakref

import pytest

from briskgate.chat.messages import Message
from briskgate.errors import InvalidRequestError, OverloadedError, TooLateError
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.turn import Continuation
from briskgate.gateway.request import StopRules
from tests.support.manual import PROMPT_TOKENS, ManualBackend, call, manual_gateway, read

LIMIT = 60  # a token a second, so that the bucket does not refill while a test runs


@pytest.fixture
def main():
    return ManualBackend("main", fallback="spare")


@pytest.fixture
def spare():
    return ManualBackend("spare")


@pytest.fixture
async def gateway(tmp_path, main, spare):
    async with manual_gateway(tmp_path, main, spare, tokens_per_minute=LIMIT) as gateway:
        yield gateway


async def enter(gateway, call):
    async with gateway.generate(call):
        pass


async def tokens_taken(gateway):
    await asyncio.sleep(0)  # charges are settled in the background
    probe = call("probe")
    async with gateway.generate(probe) as reply:
        return LIMIT - reply.allowances[0].level - probe.request.guess_prompt_tokens()


@pytest.mark.parametrize("stage", ["load", "encode"])
async def test_a_client_that_leaves_early_starts_nothing_and_holds_nothing(gateway, main, stage):
    main.hang_at = stage
    request = asyncio.create_task(enter(gateway, call()))
    await main.is_hanging.wait()
    assert main.users == 1
    request.cancel()
    await asyncio.wait([request])
    assert (main.users, main.jobs) == (0, [])


@pytest.mark.parametrize("stage", ["load", "encode"])
async def test_a_deadline_covers_every_stage(gateway, main, stage):
    main.hang_at = stage
    with pytest.raises(TooLateError):
        await enter(gateway, call(stop=StopRules(deadline_ms=10)))
    assert main.users == 0


async def test_leaving_cancels_the_reply_and_charges_what_it_used(gateway, main):
    async with gateway.generate(call("x" * 160)) as reply:
        for _ in range(20):
            main.say("a")
    assert reply.outcome == main.pipelines[0].generation.outcome == "cancelled"
    assert await tokens_taken(gateway) == pytest.approx(PROMPT_TOKENS + 20, abs=3)


async def test_leaving_before_the_first_token_pays_for_the_prompt(gateway):
    await enter(gateway, call("x" * 160))
    assert await tokens_taken(gateway) == pytest.approx(PROMPT_TOKENS, abs=3)


async def test_leaving_while_the_prompt_is_tokenized_pays_the_guess(gateway, main):
    main.hang_at = "encode"
    request = asyncio.create_task(enter(gateway, call("x" * 100)))
    await main.is_hanging.wait()
    request.cancel()
    await asyncio.wait([request])
    main.hang_at = None
    assert await tokens_taken(gateway) == pytest.approx(30, abs=3)


async def test_a_refused_request_costs_no_tokens_and_does_not_fall_back(gateway, main, spare):
    main.error = InvalidRequestError("No.")
    with pytest.raises(InvalidRequestError):
        await enter(gateway, call("x" * 160))
    main.error = None
    assert spare.jobs == []
    assert await tokens_taken(gateway) == pytest.approx(0, abs=3)


async def test_a_busy_model_falls_back(gateway, main, spare):
    main.error = OverloadedError("Full.", code="queue_full")
    async with gateway.generate(call()) as reply:
        spare.say("ok", "end_token")
        assert (reply.model, await read(reply)) == ("spare", "ok")


async def test_a_turn_is_stored_as_its_reply_is_left_and_recalled_by_the_next(gateway, main):
    def turn(text):
        return call(text, Continuation([Item(Message.of("user", text))], "chat", is_chat=True))

    async with gateway.generate(turn("one")):
        main.say("two", "end_token")
    await enter(gateway, turn("three"))
    await enter(gateway, turn("four"))  # the turn before it was abandoned
    asked = [[message.content for message in job.request.chat.messages] for job in main.jobs]
    assert asked == [["one"], ["one", "two", "three"], ["one", "two", "four"]]


async def test_a_finished_request_is_freed_without_the_collector(gateway, main):
    gc.disable()
    try:
        async with gateway.generate(call()) as reply:
            main.say("hi", "end_token")
        left = weakref.ref(reply)
        del reply
        main.pipelines.clear()
        await asyncio.sleep(0.1)  # for the cache to take it
        assert left() is None
    finally:
        gc.enable()
