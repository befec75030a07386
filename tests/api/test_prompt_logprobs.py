"""`echo` with `logprobs`, which evaluation tools use to score a text."""

import numpy as np
import pytest

from briskgate.runners.sampling import log_softmax
from tests.support.server import UNCACHED, Server, events
from tests.support.tiny_models import random_tokens, reference_logits, write_model

SCORE = {"echo": True, "logprobs": 1, "max_tokens": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("scored"))


@pytest.fixture(scope="module", params=[("--activations", "int16"), ("--quantization", "none")])
def server(request, model, cache_dir, tmp_path_factory):
    flags = ("--model", model, "--step-tokens", 300, *request.param)
    with Server(tmp_path_factory.mktemp("server"), cache_dir, *flags) as server:
        yield server.wait_until_ready()


def test_they_are_those_of_transformers_from_a_cold_or_a_warm_cache(server, model):
    prompts = [random_tokens(250, 1), random_tokens(170, 2), random_tokens(1, 3)]
    for _ in range(2):
        reply = server.complete(prompts, UNCACHED, **SCORE).json()
        assert reply["usage"]["completion_tokens"] == 0
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            expected = log_softmax(reference_logits(model, prompt))[:-1]
            first, *found = choice["logprobs"]["token_logprobs"]
            assert (first, choice["finish_reason"]) == (None, "length")
            np.testing.assert_allclose(found, expected[range(len(found)), prompt[1:]], atol=0.02)
            best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
            np.testing.assert_allclose(best, expected.max(axis=1), atol=0.02)


def test_the_replys_own_follow_them_streamed_whole_or_cached(server):
    fields = SCORE | {"max_tokens": 2, "logit_bias": {"40": 100}}
    (whole,), (cached,) = (server.complete("héllo", **fields).json()["choices"] for _ in range(2))
    assert whole == cached
    assert whole["text"] == "hélloDD"
    assert whole["logprobs"]["text_offset"] == [0, 1, 1, 2, 3, 4, 5, 6]
    chunks, _ = events(server.complete("héllo", UNCACHED, stream=True, **fields))
    streamed = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["tokens"]]
    assert streamed == whole["logprobs"]["tokens"]

    ended = server.complete("hi", **fields | {"logit_bias": {"0": 100}}).json()["choices"][0]
    assert (ended["text"], ended["logprobs"]["tokens"]) == ("hi", ["h", "i", "<|end|>"])
