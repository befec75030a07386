"""One request's view of a generation, and the pipeline that feeds it."""

import sys

import pytest

from briskgate.configuration import configure
from briskgate.errors import GenerationError
from briskgate.gateway.assembly import build_gateway
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.request import StopRules
from briskgate.pool import process
from tests.support import scripted
from tests.support.manual import ManualBackend, call, manual_gateway, read
from tests.support.server import ROOT


@pytest.fixture
def model():
    return ManualBackend("main")


@pytest.fixture
async def gateway(tmp_path, model):
    async with manual_gateway(tmp_path, model) as gateway:
        yield gateway


async def test_a_slow_reader_gets_its_deltas_merged(gateway, model):
    async with gateway.generate(call()) as reply:
        for piece in "abc":
            model.say(piece)
        model.say("", "end_token")
        ((delta,),) = [deltas async for deltas in reply.stream()]
    assert (delta.text, delta.stop_reason, reply.outcome) == ("abc", "end_token", "completed")


async def test_a_shared_generation_outlives_the_request_that_started_it(gateway, model):
    async with gateway.generate(call()) as first:
        model.say("a")
        async with gateway.generate(call()) as second:
            first.__exit__()
            model.say("b", "end_token")
            assert await read(second) == "ab"
    assert (first.outcome, second.source.result, len(model.jobs)) == ("cancelled", "shared", 1)
    assert first.answer().items[0].id != second.answer().items[0].id


async def test_a_failure_comes_after_the_text_before_it_and_is_not_cached(gateway, model):
    async with gateway.generate(call()) as reply:
        model.say("a")
        model.pipelines[0].fail(GenerationError("Lost."))
        stream = reply.stream()
        assert (await anext(stream))[0].text == "a"
        with pytest.raises(GenerationError):
            await anext(stream)
    async with gateway.generate(call()) as again:
        assert again.source.result == "miss"


async def test_it_ends_once_whatever_its_source_sends_afterwards(gateway, model):
    async with gateway.generate(call(stop=StopRules(sequences=["b"]))) as reply:
        for piece in "abc":
            model.say(piece)
        model.pipelines[0].fail(GenerationError("Too late to matter."))
        assert await read(reply) == "a"
    assert (reply.outcome, reply.usage.completion_tokens) == ("completed", 2)


async def test_an_exception_while_decoding_fails_that_request_alone(
    scripted_model, tmp_path, monkeypatch
):
    def add(self, token):
        if (text := real_add(self, token)) == "!":
            raise ZeroDivisionError
        return text

    real_add = Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", add)
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-m", scripted.__name__])
    monkeypatch.chdir(ROOT)
    gateway = build_gateway(configure({"model": str(scripted_model), "data_dir": tmp_path}))
    await gateway.start()
    try:
        (worker,) = gateway.catalog.backends[0].workers
        one, other = (call(text)._replace(model=None) for text in ("a" * 30, "a!a"))
        async with gateway.generate(one) as good, gateway.generate(other) as bad:
            with pytest.raises(GenerationError, match="Internal error"):
                await read(bad)
            assert await read(good) == "a" * 30
        assert gateway.catalog.backends[0].workers == [worker]
        assert worker.state == "ready"
    finally:
        await gateway.close()
