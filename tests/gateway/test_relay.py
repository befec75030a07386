"""An upstream's events, however damaged, give a reply or an error that blames the upstream."""

import json
import os

import pytest

from briskgate.gateway.generation import Generation
from briskgate.gateway.models.remote.chunks import read_chunk
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.request import Request, StopRules
from tests.support.mutations import mutants

ENTRY = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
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
    try:
        relay.on_chunk(read_chunk(event))
        relay.on_chunk(read_chunk(event))
    except RefusalError:
        return "upstream_failed"
    if relay.is_whole:
        relay.finish()
    generation.completion()
    return generation.outcome


@pytest.mark.parametrize("choice", [CHAT, TEXT])
def test_no_mutation_of_an_event_raises_anything_else(choice):
    event = {"choices": [choice], "usage": USAGE, "error": None}
    assert relayed(json.dumps(event).encode()) == "completed"
    assert set(map(relayed, mutants(event, ROUNDS))) == {"completed", "upstream_failed", None}


def test_an_event_that_nests_without_end_is_the_upstreams_fault():
    assert relayed(b'{"error": ' + b"[" * 100_000) == "upstream_failed"
