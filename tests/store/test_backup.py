import gzip
import io
import random
import time

import pytest

from briskgate.errors import StartupError
from briskgate.store.backup_file import BackupWriter, End, Header, History, Usage, read_backup
from tests.support.server import text


def test_a_running_servers_history_and_usage_move_to_redis_and_back(
    replica, redis_server, briskgate, tmp_path
):
    first = ("--data-dir", tmp_path / "first")
    on_redis = ("--redis-url", redis_server.url)
    last = ("--data-dir", tmp_path / "last")
    server = replica(*first, "--conversation-ttl", 5000)
    server.chat("one", conversation="chat", user="ana")
    response = server.sdk.responses.create(input="two")
    usage = server.http.get("/v1/usage").json()
    items = server.http.get("/v1/conversations/chat/items").json()

    assert "2 histories and 1 rows" in briskgate("backup", "a.backup", *first).out
    assert (tmp_path / "a.backup").stat().st_mode & 0o077 == 0
    briskgate("restore", "a.backup", *on_redis)
    for key in redis_server.call("KEYS", "briskgate:history:*"):
        assert 4000 < redis_server.call("TTL", key) <= 5000
    briskgate("backup", "b.backup", *on_redis)
    briskgate("restore", "b.backup", *last)

    for store, restored in [(each, replica(*each, wait=False)) for each in (on_redis, last)]:
        restored.wait_until_ready()
        assert restored.http.get("/v1/usage").json() == usage
        assert restored.http.get("/v1/conversations/chat/items").json() == items
        assert restored.sdk.responses.retrieve(response.id).output_text == "two"
        assert restored.http.get("/v1/conversations?user=ana").json()["last_id"] == "chat"
        assert text(restored.chat("<recite>", conversation="chat")) == "one|one|"

        def turns(restored=restored):
            return len(restored.http.get("/v1/conversations/chat/items").json()["data"]) // 2

        restored.sdk.responses.delete(response.id)
        with pytest.raises(SystemExit, match="already has 1 of this backup's histories and 1 of"):
            briskgate("restore", "a.backup", *store)
        assert restored.http.get(f"/v1/responses/{response.id}").status_code == 404
        briskgate("restore", "a.backup", "--keep-existing", *store)
        assert (turns(), restored.sdk.responses.retrieve(response.id).output_text) == (2, "two")
        briskgate("restore", "a.backup", "--overwrite", *store)
        assert turns() == 1

    with pytest.raises(SystemExit, match=r"a\.backup exists"):
        briskgate("backup", "a.backup", *first)
    with pytest.raises(SystemExit, match="holds no history"):
        briskgate("backup", "c.backup", "--data-dir", "misspelt")


def write_backup(records, version=1):
    writer = BackupWriter(file := io.BytesIO(), Header(version, "", 0))
    for record in records:
        writer.add(record)
    writer.finish()
    writer.close()
    return file.getvalue()


def read(data):
    file = io.BytesIO(data)
    file.name = "file"
    return list(read_backup(file))


def test_no_cut_or_changed_byte_gives_other_records():
    records = [History(f"t:{n}", None, {"head": random.Random(n).randbytes(40)}) for n in range(5)]
    whole = write_backup(records)
    assert read(whole) == records
    for at in range(len(whole)):
        with pytest.raises(StartupError):
            read(whole[:at])
        try:
            found = read(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        except StartupError:
            continue
        assert found == records  # it was a byte of gzip's own header
    with pytest.raises(StartupError, match="not a backup"):
        read(gzip.compress(b"other"))
    with pytest.raises(StartupError, match="has format 3"):
        read(write_backup([End(0)], version=3))


def test_a_cut_file_changes_nothing_and_the_expired_stay_out(briskgate, store_flags, tmp_path):
    records = [
        History(f"t:{n}", None, {"head": random.Random(n).randbytes(99)}) for n in range(1200)
    ]
    whole = write_backup([*records, History("t:old", time.time() - 1, {"head": b"1"})])
    (tmp_path / "cut").write_bytes(whole[:-4])
    (tmp_path / "whole").write_bytes(whole)
    with pytest.raises(SystemExit, match="cut short or damaged"):
        briskgate("restore", "cut", *store_flags)
    assert "Wrote 0 histories" in briskgate("backup", "empty", *store_flags).out
    assert "1 that have expired" in briskgate("restore", "whole", *store_flags).out
    briskgate("backup", "again", *store_flags)
    again = read((tmp_path / "again").read_bytes())
    assert sorted(again, key=str) == sorted(records, key=str)


def test_only_the_store_that_a_backup_came_from_overwrites_it(briskgate, store_flags, tmp_path):
    def fill(store, *keys, requests=0):
        usage = [Usage("2026-01-01", "t", "m", {"requests": requests})] if requests else []
        histories = [History(key, None, {"head": b"1"}) for key in keys]
        (tmp_path / "contents").write_bytes(write_backup([*usage, *histories]))
        briskgate("restore", "contents", "--overwrite", *store)

    def assert_refused(store, words="another store, or has lost its data"):
        before = (tmp_path / "good").read_bytes()
        with pytest.raises(SystemExit, match=words):
            briskgate("backup", "good", "--overwrite", *store)
        assert (tmp_path / "good").read_bytes() == before
        assert not list(tmp_path.glob("*.partial"))

    other = (*store_flags, "--redis-prefix", "mistyped:", "--data-dir", tmp_path / "other")
    fill(store_flags, "t:a", "t:b")
    briskgate("backup", "good", *store_flags)
    assert_refused(("--data-dir", "missing"), "holds no history")
    fill(other)
    assert "The store is empty" in briskgate("backup", "new", *other).err
    assert_refused(other, "lacks 2 of the 2 histories")
    fill(store_flags, requests=5)
    assert "2 histories" in briskgate("backup", "good", "--overwrite", *store_flags).out
    fill(other, requests=9)
    assert_refused(other)
    fill(other, "t:a", requests=1)  # as a store that was wiped, and has answered since
    assert_refused(other, "1 of the 1 rows of usage")
    fill(other, requests=6)  # as one that has deleted a conversation
    assert "1 histories" in briskgate("backup", "good", "--overwrite", *other).out
