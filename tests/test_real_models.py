"""The whole product, on real models, through the official SDK."""

import asyncio
import json
import shutil

import openai
import psutil
import pytest

from briskgate.runners.download import find_model
from briskgate.settings.schema import DEFAULT_MODEL
from tests.support.real_model import real_model, require_default_model
from tests.support.server import BRISKGATE, UNCACHED, Server, cached_tokens, text, user

QUESTION = user("What is the capital of France?")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("gpt2")
    flags = ("--model", "openai-community/gpt2", "--workers", 2)
    with Server(folder, cache_dir, *flags, command=BRISKGATE) as server:
        yield server.wait_until_ready()


def ask(server, messages, **fields):
    create = server.sdk.chat.completions.create
    return create(model=real_model(), messages=messages, extra_headers=UNCACHED, **fields)


def test_the_sdk_streams_a_chat(smol):
    chunks = list(ask(smol, QUESTION, stream=True, max_tokens=60))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_status_reports_what_was_loaded(smol):
    (worker,) = smol.workers()
    assert (worker["model"], worker["state"], worker["runner"]) == (DEFAULT_MODEL, "ready", "cpu")
    assert (worker["dtype"], worker["quantization"]) == ("float32", "8bit")
    weight_bytes = worker["weight_bytes"] - worker["weight_types"]["shortlist"]
    assert worker["weight_types"]["int8"] > 0.99 * weight_bytes
    assert "8bit is the fastest accurate form" in worker["reason"]
    assert worker["reason"] in smol.log
    assert 134.5e6 < weight_bytes < 134.5e6 * 1.07  # a byte a parameter, and the scales


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux lists a process's mapped files")
def test_no_process_loads_torch_and_workers_share_their_weights(gpt2):
    def mapped(pid):
        return {region.path for region in psutil.Process(pid).memory_maps()}

    gateway, workers = mapped(gpt2.process.pid), [mapped(w["pid"]) for w in gpt2.workers()]
    assert not any("llvmlite" in path for path in gateway)
    assert not any("libtorch" in path for path in gateway.union(*workers))
    assert sum(path.endswith(".packed") for path in set.intersection(*workers)) == 1


def test_the_torch_runner_serves_a_chat_and_reuses_its_prefix(serve):
    require_default_model()
    server = serve("--quantization", "none", "--device", "cpu")
    first, again = (ask(server, QUESTION, max_tokens=12) for _ in range(2))
    assert "Paris" in first.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    (worker,) = server.workers()
    assert (worker["runner"], worker["weight_types"]) == ("torch", {"float32": 134_515_008 * 4})


def test_the_next_turn_computes_only_what_is_new(smol):
    history = user("Name three rivers in Europe.")
    first = ask(smol, history, max_tokens=20)
    history += [{"role": "assistant", "content": first.choices[0].message.content}, *user("More?")]
    before = smol.workers()[0]["computed_tokens"]
    usage = ask(smol, history, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    computed = smol.workers()[0]["computed_tokens"] - before
    assert computed == usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


async def test_logprobs_are_bit_identical_however_a_request_is_run(real, serve):
    fields = {"seed": 3, "temperature": 0.9, "max_tokens": 16, "logprobs": True, "top_logprobs": 5}
    story = user("Tell me a story about a lighthouse keeper and the winter of the great storm.")
    cold = ask(real, story, **fields)
    async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
        create = client.chat.completions.create
        *_, crowded = await asyncio.gather(
            *(
                create(model="", messages=user("Count. " * n), temperature=1, max_tokens=20)
                for n in (1, 9, 90)
            ),
            create(model="", messages=story, **fields),
        )
    chunked = ask(
        serve("--model", real_model(), "--threads", 1, "--step-tokens", 7), story, **fields
    )
    assert crowded.usage.prompt_tokens_details.cached_tokens == cold.usage.prompt_tokens - 1
    assert cold.choices == crowded.choices == chunked.choices


def test_choices_differ_from_each_other_and_repeat_under_a_seed(real):
    def texts(**fields):
        reply = ask(real, user("Invent a name."), temperature=1.5, max_tokens=8, **fields)
        return [choice.message.content for choice in reply.choices]

    three = texts(n=3, seed=1)
    assert len(set(three)) == 3
    assert texts(seed=1) == three[:1]
    assert texts(n=3) != texts(n=3)


def test_omitted_fields_come_from_the_generation_config(serve, tmp_path):
    folder = shutil.copytree(find_model(real_model()), tmp_path / "model")
    config = {"do_sample": True, "temperature": 1.9, "top_k": 40, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(config))
    server = serve("--model", folder)

    def choices(**fields):
        return server.chat("Invent a name.", max_tokens=12, seed=1, **fields).json()["choices"]

    assert choices() == choices(temperature=1.9, top_k=40)
    assert choices() != choices(top_k=0)
    assert choices() != choices(temperature=0)


def test_a_model_without_a_template_chats_and_stops_at_the_next_turn(gpt2):
    turns = [*user("Hi"), {"role": "assistant", "content": "Hello"}] * 3 + user("Hi")
    (choice,) = gpt2.chat("", messages=turns, max_tokens=30).json()["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == (" Hello", "stop_sequence")
    assert gpt2.logs("has no chat template")


def test_gpt2_at_the_end_of_its_context(gpt2):
    refused = gpt2.complete(" the" * 1100, stream=True)
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    cut = gpt2.complete(" the" * 1020, max_tokens=20).json()
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["total_tokens"]) == ("length", 1024)


def test_a_conversation_moves_to_a_fresh_replica_bit_for_bit(real, serve, redis_server):
    fields = {"max_tokens": 12, "logprobs": True, "top_logprobs": 5}
    told = (
        "My name is Ines, I live in Porto, and I repair old clocks for a living. Please say hello."
    )
    flags = ("--model", real_model(), "--redis-url", redis_server.url)
    with serve(*flags) as first:
        greeting = text(first.chat(told, conversation="c", max_tokens=12))
    moved = serve(*flags, command=BRISKGATE).chat("Who am I?", conversation="c", **fields)
    history = [*user(told), {"role": "assistant", "content": greeting}, *user("Who am I?")]
    assert cached_tokens(moved) >= (64 if real_model() == DEFAULT_MODEL else 16)
    assert moved.json()["choices"] == real.chat("", messages=history, **fields).json()["choices"]
