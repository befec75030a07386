"""However a provider's events are damaged, every client gets a reply, or an error that blames the
upstream."""

import json
import os
import random

import pytest

from briskgate.api.anthropic.replies import MessageFormat
from briskgate.api.openai.chat import ChatFormat
from briskgate.api.openai.fields import StreamOptions
from briskgate.api.openai.response_events import ResponseFormat
from briskgate.chat.messages import Chat, Message
from briskgate.gateway.cache.responses import Source
from briskgate.gateway.folding import merge
from briskgate.gateway.generation import Generation
from briskgate.gateway.history.turn import Turn
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.providers import provider_for
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Request
from briskgate.settings import UpstreamEntry
from tests.support.mutations import mutated_values
from tests.support.providers import UPSTREAMS
from tests.support.providers.base import Heard, Plan

ROUNDS = 5 * int(os.environ.get("FUZZ_ROUNDS", 160))
PLAN = Plan("Let me see.", "Two cities.", [("weather", {"city": "Oslo"}), ("time", {})])
REQUEST = Request(prompts=[Chat([Message.of("user", "Hi")])])
FORMATS = [
    lambda reply: ChatFormat(reply, REQUEST, options=StreamOptions(include_usage=True)),
    lambda reply: ResponseFormat(reply, {}),
    lambda reply: MessageFormat(reply, REQUEST),
]


def outcome_of(provider, events):
    generation = Generation(1)
    relay = Relay(Pipeline(REQUEST, generation))
    reader = provider.reader(REQUEST, "issuer")
    try:
        for each in events:
            relay.on_chunk(reader.read(each), len(each))
    except AttemptError:
        return "upstream_failed"
    if not relay.is_whole:
        return "upstream_failed"
    relay.finish()
    reply = Reply("model", Source(generation, "miss", None), Turn(REQUEST), [], [])
    for make_wire in FORMATS:
        make_wire(reply).whole(merge(generation.deltas))
        wire = make_wire(reply)
        chunks = [chunk for delta in generation.deltas for chunk in wire.chunks([delta])]
        wire.events(chunks + wire.closing_chunks())
    return generation.outcome


@pytest.mark.parametrize("api", UPSTREAMS)
def test_no_damage_to_a_stream_raises_anything_else(start_upstream, api):
    heard = Heard({"include": ["reasoning.encrypted_content"]})
    sound = [each for each in start_upstream(api).events(PLAN, heard) if each != "[DONE]"]
    provider = provider_for(UpstreamEntry(url="http://127.0.0.1/v1", api=api), "model")
    encoded = [json.dumps(each).encode() for each in sound]
    assert outcome_of(provider, encoded) == "completed"

    rng = random.Random(0)
    outcomes = set()
    for seed in range(ROUNDS):
        events = list(encoded)
        at = rng.randrange(len(events))
        (events[at],) = mutated_values(sound[at], 1, seed)
        if rng.random() < 0.3:
            events[rng.randrange(len(events))] = rng.choice(events)
        outcomes.add(outcome_of(provider, events))
    assert outcomes == {"completed", "upstream_failed"}
