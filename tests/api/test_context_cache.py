"""Stored KV. The scripted model recites its KV, so a wrong block shows in the reply."""

import asyncio
import json

import pytest

from tests.support import scripted
from tests.support.server import CHAT, REGENERATE, bearer, cached_tokens, text, user
from tests.support.tokenizers import TEMPLATE, write_byte_level
from tests.support.waiting import eventually

STORY = "".join(f"{n:03} " for n in range(80))
MESSAGES = user(STORY) + user("<recite>")
BLOCKS = 20  # full ones in that prompt


def recite(server, headers=None, **fields):
    """Returns how many blocks it did not compute."""
    reply = server.chat(
        "", REGENERATE | (headers or {}), messages=MESSAGES, max_tokens=330, **fields
    )
    assert text(reply) == f"{STORY}|"
    return cached_tokens(reply) / 16


def blocks(server, event):
    return server.metric("context_cache_blocks_total", event=event)


def stored_blocks(redis_server):
    """In the order of their chain."""
    return redis_server.call("ZRANGE", "briskgate:{context}:v1:#expiry", 0, -1)[::-1]


@pytest.fixture
def on_redis(replica, redis_server):
    return lambda *flags: replica("--cache-redis-url", redis_server.url, *flags)


@pytest.fixture
def on_disk(replica, tmp_path):
    return lambda *flags: replica("--data-dir", tmp_path / "kept", *flags)


def block_files(tmp_path):
    return [each for each in tmp_path.glob("kept/context-v1/*") if not each.name.startswith("#")]


def test_with_no_redis_blocks_outlast_a_restart_for_their_own_tenant(on_disk, tmp_path):
    keys = ("--api-key", "a:a", "--api-key", "b:b")
    with on_disk(*keys) as server:
        assert recite(server, bearer("a")) == 0
    assert (tmp_path / "kept/context-v1").stat().st_mode & 0o077 == 0
    server = on_disk(*keys, "--admin-key", "root")
    assert [recite(server, bearer(key)) for key in "ba"] == [0, BLOCKS]
    server.http.headers.update(bearer("root"))
    assert server.metric("prompt_tokens_total", source="disk") == BLOCKS * 16


def test_a_damaged_file_is_computed_again(on_disk, tmp_path):
    with on_disk() as server:
        recite(server)
    fifth = sorted(block_files(tmp_path), key=lambda each: -each.stat().st_mtime_ns)[4]
    fifth.write_bytes(fifth.read_bytes()[::-1])
    server = on_disk()
    assert (recite(server), blocks(server, "corrupt")) == (4, 1)


def test_nothing_is_written_for_no_store(on_disk, tmp_path):
    with on_disk() as server:
        recite(server, {"Cache-Control": "no-store"})
        body = {"messages": user(STORY[::-1])}
        prefill = server.http.post("/v1/prefill", json=body, headers={"Cache-Control": "no-store"})
        assert prefill.json()["status"] == "completed"
    assert not block_files(tmp_path)


@pytest.mark.parametrize("path", ["/v1/cache", "/v1/users/ann"])
def test_a_purge_or_an_erasure_leaves_no_file_even_of_a_save_under_way(on_disk, tmp_path, path):
    with on_disk() as server:
        recite(server, user="ann")
        eventually(lambda: block_files(tmp_path))
        server.chat(STORY[::-1], REGENERATE, user="ann")
        assert server.http.delete(path).status_code == 200
    assert not block_files(tmp_path)


def test_files_from_before_a_move_to_redis_are_kept_until_a_purge(on_disk, redis_server, tmp_path):
    with on_disk() as server:
        recite(server)
    server = on_disk("--cache-redis-url", redis_server.url, "--context-cache-mb", 0)
    assert len(block_files(tmp_path)) == 2 * BLOCKS
    server.http.delete("/v1/cache")
    assert not block_files(tmp_path)


def test_a_folder_that_cannot_be_written_fails_no_request(on_disk, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/context-v1").write_text("in the way")
    server = on_disk()
    assert [recite(server), int(recite(server))] == [0, BLOCKS]
    eventually(lambda: server.log.count("The context cache refused a call") == 1)


def test_a_fresh_replica_restores_what_another_computed(on_redis):
    one, other = on_redis(), on_redis()
    assert recite(one) == 0
    eventually(lambda: blocks(one, "saved") == 2 * BLOCKS)  # the reply's too
    assert recite(other, n=3) == BLOCKS
    assert blocks(other, "restored") == BLOCKS
    assert blocks(other, "saved") == 0


def test_blocks_are_saved_before_a_stop_and_kept_from_other_tenants(on_redis):
    keys = ("--api-key", "a:a", "--api-key", "b:b")
    with on_redis(*keys) as server:
        recite(server, bearer("a"))
    server = on_redis(*keys)
    assert [recite(server, bearer(key)) for key in "ba"] == [0, BLOCKS]


@pytest.mark.parametrize("damage", ["missing", "flipped", "short", "swapped"])
def test_a_bad_block_is_recomputed_and_repaired(on_redis, redis_server, damage):
    with on_redis() as server:
        recite(server)
    chain = stored_blocks(redis_server)
    redis_server.call(
        *{
            "missing": ("DEL", chain[7]),
            "flipped": ("SETRANGE", chain[7], 8, "!"),
            "short": ("SET", chain[7], "abc"),
            "swapped": ("COPY", chain[8], chain[7], "REPLACE"),
        }[damage]
    )
    with on_redis() as server:
        assert recite(server) == 7
        assert blocks(server, "corrupt") == (damage != "missing")
    assert recite(on_redis()) == BLOCKS


def test_another_model_under_the_same_name_misses(serve, redis_server, tmp_path):
    def restored():
        with serve("--model", tmp_path, "--redis-url", redis_server.url, scripted=True) as server:
            return recite(server)

    scripted.write_model(tmp_path)
    assert [restored(), restored()] == [0, BLOCKS]
    (tmp_path / "config.json").write_text(json.dumps({"step_seconds": 1e-6}))  # its "weights"
    assert restored() == 0
    write_byte_level(tmp_path, scripted.WORDS, chat_template=TEMPLATE + "{# edited #}")
    assert restored() == 0


def test_the_budget_and_the_ttl_hold_and_a_purge_empties_it(on_redis, redis_server):
    server = on_redis("--context-cache-mb", 10 * 132 / 2**20, "--context-cache-ttl", 500)
    server.chat("other " * 20, REGENERATE)
    recite(server)
    server.close()
    assert len(chain := stored_blocks(redis_server)) == 10
    assert all(0 < redis_server.call("TTL", key) <= 500 for key in chain)
    with on_redis() as server:
        assert recite(server) == 10
    assert on_redis().http.delete("/v1/cache").json()["context_blocks"] == 2 * BLOCKS
    assert stored_blocks(redis_server) == []


async def test_many_restores_at_once_with_some_cancelled(on_redis):
    async def ask(http, n):
        body = {"messages": user(f"{n} {STORY}") + user("<recite>"), "max_tokens": 20}
        return await http.post(CHAT, json=body, headers=REGENERATE)

    with on_redis() as server:
        async with server.async_http() as http:
            await asyncio.gather(*(ask(http, n) for n in range(24)))
    server = on_redis()
    async with server.async_http() as http:
        calls = [asyncio.create_task(ask(http, n)) for n in range(24)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        for call in calls[::2]:
            call.cancel()
        await asyncio.wait(calls)
    for n in range(1, 24, 2):
        assert text(calls[n].result()) == f"{n} {STORY}"[:20]
        assert cached_tokens(calls[n].result()) == BLOCKS * 16
    eventually(server.is_idle)
