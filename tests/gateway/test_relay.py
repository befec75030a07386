"""An upstream's events, however damaged, give a reply or an error that blames the upstream."""

import json
import os

import pytest

from briskgate.gateway.folding import merge, to_message
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.providers.openai import ChunkReader
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.request import Request, StopRules
from tests.support.fake_upstream import chunk
from tests.support.mutations import mutants

ENTRY = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
CHAT = {
    "index": 0,
    "delta": {"content": "Hi. ", "tool_calls": [CALL], "details": [{"index": 0, "text": "a"}]},
    "logprobs": {"content": [ENTRY | {"top_logprobs": [ENTRY]}]},
    "finish_reason": "tool_calls",
    "stop_reason": 7,
}
TEXT = {
    "text": "Hi",
    "logprobs": {"tokens": ["Hi"], "token_logprobs": [-0.5], "top_logprobs": [{"Hi": -0.5}]},
    "finish_reason": "length",
}
ROUNDS = 10 * int(os.environ.get("FUZZ_ROUNDS", 160))


def relayed(event):
    generation = Generation(1)
    request = Request(prompts=["hi"], stop=StopRules(sentences=3, repetition=True))
    relay = Relay(Pipeline(request, generation))
    reader = ChunkReader("issuer")
    try:
        relay.on_chunk(reader.read(event), 1)
    except AttemptError:
        return "upstream_failed"
    if relay.is_whole:
        relay.finish()
    for choice in merge(generation.deltas):
        to_message(choice.pieces)
    return generation.outcome


@pytest.mark.parametrize("choice", [CHAT, TEXT])
def test_no_mutation_of_an_event_raises_anything_else(choice):
    event = {"choices": [choice], "usage": USAGE, "error": None}
    assert relayed(json.dumps(event).encode()) == "completed"
    assert set(map(relayed, mutants(event, ROUNDS))) == {"completed", "upstream_failed", None}


def usage_after(*events, stop=None):
    generation = Generation(1, prompt_tokens=7)
    relay = Relay(Pipeline(Request(prompts=["hi"], stop=stop or StopRules()), generation))
    for each in events:
        relay.on_chunk(ChunkReader("").read(json.dumps(each).encode()), 1)
    usage = generation.usage
    return usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens


@pytest.mark.parametrize(
    ("total", "reasoning", "counted"),
    [
        (925, None, (20, 905, 900)),
        (925, 900, (20, 905, 900)),
        (25, 900, (20, 905, 900)),
        (None, 900, (20, 905, 900)),
        (28, 3, (20, 8, 3)),
        (25, 3, (20, 5, 3)),
    ],
)
def test_reasoning_is_counted_once_wherever_it_is_stated(total, reasoning, counted):
    usage = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    assert usage_after(chunk("a"), {"usage": usage}) == counted


def test_until_the_upstream_states_a_count_chunks_count_by_their_length():
    assert usage_after(*[chunk("a")] * 9) == (7, 9, 0)
    assert usage_after(chunk(reasoning_content="abc " * 50), chunk("abc " * 100)) == (7, 150, 50)
    call = {"index": 0, "function": {"name": "find", "arguments": "abc " * 100}}
    assert usage_after(chunk(tool_calls=[call])) == (7, 101, 0)
    assert usage_after(chunk("Hi. " * 100), stop=StopRules(sentences=1)) == (7, 100, 0)
    stated = {"usage": {"prompt_tokens": 20, "completion_tokens": 30}}
    assert usage_after(chunk("a") | stated, chunk("abc " * 10)) == (20, 40, 0)


def test_an_event_that_nests_without_end_is_the_upstreams_fault():
    assert relayed(b'{"error": ' + b"[" * 100_000) == "upstream_failed"
