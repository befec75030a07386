import asyncio
import os
import time

import pytest

from briskgate.store import block_files
from briskgate.store.block_files import BlockFiles
from briskgate.store.contracts import StoreError


def stored_bytes(folder):
    return sum(each.stat().st_size for each in folder.iterdir() if each.name != "#total")


async def test_several_writers_keep_to_one_budget_and_drop_the_least_used(tmp_path):
    stores = [BlockFiles(tmp_path, 1000, 60) for _ in range(3)]
    await stores[0].put_many({"kept": bytes(100), "dropped": bytes(100)})
    for turn in range(20):
        assert await stores[0].touch(["kept", "absent"]) == [1]
        puts = [each.put_many({f"{turn}:{n}": bytes(100)}) for n, each in enumerate(stores)]
        await asyncio.gather(*puts)
        assert stored_bytes(tmp_path) <= 1000
    assert await stores[1].get_many(["kept", "dropped", "19:2"]) == [bytes(100), None, bytes(100)]


async def test_what_has_expired_is_a_miss_and_is_swept(tmp_path):
    store = BlockFiles(tmp_path, 1000, 60)
    await store.put_many({"old": b"1", "new": b"2"})
    os.utime(tmp_path / "old", (time.time() - 61,) * 2)
    assert await store.get_many(["old", "new"]) == [None, b"2"]
    assert await store.touch(["old", "new"]) == [0]
    await store.drop([])
    assert stored_bytes(tmp_path) == 1


async def test_a_key_names_no_path_and_a_purge_takes_only_what_matches(tmp_path):
    store = BlockFiles(tmp_path / "blocks", 1000, 60)
    await store.put_many({"../a:1": b"1", "#total": b"2", "ab:1": b"3"})
    assert [each.name for each in tmp_path.iterdir()] == ["blocks"]
    assert await store.purge("../a:*") == 1
    assert await store.get_many(["../a:1", "#total", "ab:1"]) == [None, b"2", b"3"]


async def test_it_leaves_the_last_of_the_disk_to_history(tmp_path, monkeypatch):
    monkeypatch.setattr(block_files, "SPARE_DISK_BYTES", 2**60)
    with pytest.raises(StoreError, match="nearly full"):
        await BlockFiles(tmp_path, 1000, 60).put_many({"a": b"1"})
