import asyncio
import os
import signal

from tests.support.server import CHAT, UNCACHED, bearer, cached_tokens, text, user
from tests.support.waiting import eventually

PREFILL = "/v1/prefill"
SYSTEM_PROMPT = "You answer for the Alpine Hut booking desk."  # with its framing, not whole blocks


def test_the_real_request_computes_only_what_was_typed_since(replica):
    server, typed = replica("--workers", 2), "".join(f"{n} " for n in range(70))
    server.chat("earlier", conversation="c")
    done = server.http.post(PREFILL, json={"messages": user(typed), "conversation": "c"}).json()
    assert done["status"] == "completed"
    reply = server.chat(typed + "more", conversation="c")
    assert text(reply) == typed + "more"
    assert cached_tokens(reply) == done["usage"]["prompt_tokens"] - 2  # the closing controls
    assert len(server.sdk.conversations.items.list("c").data) == 4

    assert server.http.post(PREFILL, json={"messages": user("a"), "conversation": "new"}).is_success
    assert server.http.get("/v1/conversations/new").status_code == 404


async def test_prefills_wait_for_idleness_and_take_no_place_in_the_queue(serve_scripted):
    server = serve_scripted("--max-batch", 2, "--max-queue", 0, step_seconds=0.02)
    async with server.async_http() as http:
        async with http.stream("POST", CHAT, json={"messages": user("s" * 900), "stream": True}):
            bodies = [{"messages": user(f"{n} " * 10)} for n in range(70)]
            prefills = [asyncio.create_task(http.post(PREFILL, json=body)) for body in bodies]
            refusals = asyncio.as_completed(prefills)
            for _ in range(70 - 64):
                assert (await next(refusals)).json()["status"] == "incomplete"
            assert text(await http.post(CHAT, json={"messages": user("room")})) == "room"
            assert sum(task.done() for task in prefills) == 70 - 64
        statuses = [(await task).json()["status"] for task in prefills]
    assert statuses.count("completed") == 64


async def test_a_prefill_ends_when_its_client_leaves(serve_scripted):
    server = serve_scripted(step_seconds=0.1)
    async with server.async_http() as http:
        call = asyncio.create_task(http.post(PREFILL, json={"messages": user("p" * 1000)}))
        await asyncio.to_thread(eventually, lambda: server.workers()[0]["running"])
        call.cancel()
        await asyncio.wait([call])
    eventually(server.is_idle)
    assert server.workers()[0]["computed_tokens"] < 1000


def test_the_system_prompt_is_warm_and_is_all_that_tenants_share(replica):
    server = replica("--system-prompt", SYSTEM_PROMPT, "--api-key", "a:a", "--api-key", "b:b")
    server.http.headers.update(bearer("a") | UNCACHED)
    public, asked = len(SYSTEM_PROMPT) + 3, "the same long question " * 3
    assert [cached_tokens(server.chat(asked, bearer(key))) for key in "aba"] == [
        *(public, public, public + len(asked) + 1)
    ]
    assert text(server.chat("<recite>")) == f"{SYSTEM_PROMPT}|"
    own = [{"role": "system", "content": "Mine"}, *user("<recite>")]
    assert text(server.chat("", messages=own)) == "Mine|"

    (worker,) = server.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    eventually(lambda: [w for w in server.workers() if w["pid"] != worker["pid"] and w["steps"]])
    assert cached_tokens(server.chat("new")) == public


def test_a_system_prompt_that_fills_the_context_stops_the_start(replica):
    server = replica("--system-prompt", "x" * 1100, wait=False)
    assert server.process.wait(30) == 1
    assert server.logs("The system prompt cannot be used")
