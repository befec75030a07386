"""What users stored with a release opens whole."""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import pytest

from briskgate.configuration import configure
from tests.release.stored import RELEASES, TUNING, describe_configuration, first_logprobs
from tests.support.server import bearer, text


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of its folder, as the current one."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.chdir(folder)
    return folder


def read_json(name):
    return json.loads(Path(name).read_text("utf-8"))


def without_later_fields(found, recorded):
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {k: without_later_fields(found[k], recorded[k]) for k in recorded if k in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return list(map(without_later_fields, found, recorded))
    return found


def redis_commands():
    """0.1.0 stored only hashes, and recorded them as such."""
    recorded = read_json("history-redis.json")
    if isinstance(recorded, list):
        return recorded
    return [["HSET", key, *chain(*fields.items())] for key, fields in recorded.items()]


@pytest.mark.parametrize("store", ["sqlite", "redis", "backup"])
def test_history_and_usage_read_back_whole_and_go_on(release, store, replica, briskgate, request):
    flags = ("--data-dir", release)
    if store != "sqlite":
        redis_server = request.getfixturevalue("redis_server")
        flags = ("--redis-url", redis_server.url)
    os.chdir(release)  # which the command's fixture has left
    if store == "redis":
        for command in redis_commands():
            redis_server.call(*command)
    elif store == "backup":
        if not Path("history.backup").exists():  # 0.1.0 had no such command
            briskgate("backup", "history.backup", "--data-dir", release)
        briskgate("restore", "history.backup", *flags)
    server = replica(*flags, "--api-key", "shop:k", "--api-key", "other:o")
    server.http.headers.update(bearer("k"))
    answers = read_json(f"history-{'redis' if store == 'redis' else 'sqlite'}-answers.json")
    for path, recorded in answers.items():
        assert without_later_fields(server.http.get(path).json(), recorded) == recorded
        theirs = server.http.get(path, headers=bearer("o"))
        assert theirs.status_code == 404 or theirs.json()["data"] == []

    stored = [each for each in answers.values() if each.get("object") == "conversation"]
    listed = server.http.get("/v1/conversations").json()["data"]
    assert stored
    assert all(each in listed for each in stored)
    key, value = next(pair for each in stored for pair in each["metadata"].items())
    assert server.http.get("/v1/conversations", params={f"metadata[{key}]": value}).json()["data"]

    def recite(name, *before):
        (previous,) = (a for a in answers.values() if a.get("metadata") == {"name": name})
        items = [*(make(previous) for make in before), {"role": "user", "content": "<recite>"}]
        sdk = server.sdk.with_options(api_key="k")
        return sdk.responses.create(input=items, previous_response_id=previous["id"]).output_text

    def result(response):
        call_id = response["output"][0]["call_id"]
        return {"type": "function_call_output", "call_id": call_id, "output": "rain"}

    recital = text(server.chat("<recite>", conversation="chat/1"))
    assert recital == "Be brief.|é 🦉|é 🦉|cut short|cut|added|"
    assert len(server.http.get("/v1/conversations/chat/1/items").json()["data"]) == 6 + 2
    assert recite("right") == "root|root|right|right|"
    # How a model without a tool template is shown calls is not part of the promise.
    recital = text(server.chat("<recite>", conversation="tools"))
    assert re.search(r'\|So .*"a": 1.*sunny.*thanks\|thanks\|inside\|inside\|$', recital, re.S)
    assert re.search(r'\|.*\bf\b.*"a": 1.*rain', recite("call", result), re.S)

    hers = len(answers.get("/v1/conversations?user=ana", {}).get("data", []))
    erased = server.http.delete("/v1/users/ana").json()
    assert (erased["conversations"], erased["responses"]) == (hers, hers)


def test_history_of_a_later_release_is_refused_and_not_overwritten(release, replica):
    with closing(sqlite3.connect("history.sqlite3")) as database, database:
        later = "CAST(json_set(CAST(value AS TEXT), '$.format', 99) AS BLOB)"
        database.execute(f"UPDATE fields SET value = {later} WHERE field = 'head'")
    server = replica("--data-dir", release, "--api-key", "shop:k")
    for _ in range(2):
        refused = server.chat("hi", bearer("k"), conversation="chat/1")
        assert refused.json()["error"]["code"] == "newer_format"


def test_a_config_file_means_what_it_meant(release):
    recorded = read_json("config-answers.json")
    found = describe_configuration(configure({"config": "config.yaml"}))
    assert without_later_fields(found, recorded) == recorded


def test_a_tuned_adapter_and_a_pruned_folder_answer_as_they_did(release, serve):
    found = first_logprobs(serve("--config", release / "config.yaml"))
    for model, logprobs in read_json("logprobs.json").items():
        likeliest = dict(list(logprobs.items())[:5])
        assert {t: found[model][t] for t in likeliest} == pytest.approx(likeliest, abs=0.1)


def test_an_interrupted_tuning_resumes(briskgate, release):
    printed = briskgate("tune", "base", *TUNING, "--out", "interrupted")
    assert "Resuming after step 5 of 12" in printed.err
    assert Path("interrupted/adapter_model.safetensors").exists()
