"""No reply or vector of one model passes for another's, and no tenant meets another's prefix."""

import json

from briskgate.gateway.models.remote.listing import read_listing
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.settings import ModelEntry
from tests.support.fake_upstream import chunk
from tests.support.server import bearer, text
from tests.support.waiting import eventually


def answering(upstream, vector):
    def answer(body):
        if "input" not in body:
            return 200, {}, [chunk(upstream.name, "stop")]
        data = [{"index": index, "embedding": vector} for index in range(len(body["input"]))]
        return 200, {}, {"data": data}

    upstream.rule = answer
    return upstream


def embed(server, *texts, model="remote", **fields):
    return server.http.post("/v1/embeddings", json={"model": model, "input": texts, **fields})


def vectors(reply):
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def test_every_setting_of_an_upstream_is_in_its_fingerprint(monkeypatch):
    monkeypatch.setenv("KEY", "k")
    changes = {
        "url": "http://127.0.0.1:2/v1",
        "model": "other",
        "api_key_env": "KEY",
        "headers": {"x-deployment": "b"},
        "query": {"api-version": "2"},
        "drop": ["seed"],
    }

    def fingerprint(**changed):
        entry = ModelEntry(model="m", upstreams=[{"url": "http://127.0.0.1:1/v1", **changed}])
        return Upstream(entry.upstreams[0], entry).fingerprint

    changed = {fingerprint(**{name: value}) for name, value in changes.items()}
    assert len(changed - {fingerprint()}) == len(changes)
    assert fingerprint() == fingerprint()


def test_a_listing_tells_other_weights_from_a_later_call():
    def weights(**fields):
        return read_listing(json.dumps({"data": [fields]}).encode(), "m").weights

    vllm = {"id": "m", "owned_by": "vllm", "root": "a", "created": 1}
    assert weights(**vllm) == weights(**vllm | {"created": 2}) != weights(**vllm | {"root": "b"})
    ollama = {"id": "m:latest", "owned_by": "library"}
    assert weights(**ollama, created=1) != weights(**ollama, created=2)


def test_a_new_address_or_new_weights_leave_no_old_reply_or_vector(front, fake, tmp_path):
    old = answering(fake("old"), [1, 0])
    new = answering(fake("new"), [0, 1])
    flags = ("--data-dir", tmp_path / "data")
    server = front(old.url, flags=flags)
    assert text(server.chat("hi", temperature=0)) == "old"
    assert vectors(embed(server, "a")) == [[1, 0]]

    config = tmp_path / "front.yaml"
    config.write_text(config.read_text().replace(old.url, new.url))
    eventually(lambda: text(server.chat("hi")) == "new")
    assert text(server.chat("hi", temperature=0)) == "new"
    assert vectors(embed(server, "a", "b")) == [[0, 1], [0, 1]]
    server.close()

    third = answering(fake("third"), [1, 1])
    third.models = {"data": [{"id": "remote", "root": "first weights"}]}
    server = front(third.url, flags=flags)
    assert text(server.chat("hi", temperature=0)) == "third"
    assert vectors(embed(server, "a")) == [[1, 1]]
    third.name = "retrained"
    answering(third, [1, 2]).models = {"data": [{"id": "remote", "root": "second weights"}]}
    eventually(lambda: text(server.chat("hi", temperature=0)) == "retrained")
    assert vectors(embed(server, "a")) == [[1, 2]]


def test_embeddings_never_come_from_another_model(front, fake):
    first = answering(fake(), [1, 0])
    same = answering(fake(), [2, 0.01])
    other = answering(fake("other"), [0, 1])

    def mixed(name, second):
        upstreams = [first.url, {"url": second.url, "model": "its own name"}]
        return {"model": "m", "name": name, "upstreams": upstreams}

    spare = {"model": "remote", "name": "spare", "upstreams": [other.url]}
    known = {"model": "known", "task": "embed", "fallback": "spare", "upstreams": [first.url]}
    more = [spare, known, mixed("alike", same), mixed("unlike", other)]
    server = front(first.url, fallback="spare", more=more)
    roots = {each["id"]: each["root"] for each in server.http.get("/v1/models").json()["data"]}
    assert roots["remote"] == roots["spare"] != roots["known"]  # for a gateway in front
    assert server.logs("known will not fall back on spare")
    for number in range(12):
        assert vectors(embed(server, f"{number}", model="unlike")) == [[1, 0]]
    assert server.logs(f"{other.url} gets no embeddings")
    assert embed(server, "a", model="alike").is_success
    assert embed(server, "a", dimensions=1).json()["error"]["param"] == "dimensions"

    first.close()
    assert vectors(embed(server, "b", model="alike"))[0][0] == 2
    for model in ("remote", "known", "unlike"):
        assert embed(server, "b", model=model).json()["error"]["code"] == "no_upstream"
    assert text(server.chat("hi", model="remote")) == "other"


def test_each_tenant_has_its_own_salt_where_the_upstream_takes_one(front, fake):
    vllm = fake()
    vllm.models = {"data": [{"id": "remote", "owned_by": "vllm"}]}
    strict = fake()
    more = [
        {"model": "strict", "upstreams": [strict.url]},
        {
            "model": "remote",
            "name": "open",
            "upstreams": [{"url": vllm.url, "drop": ["cache_salt"]}],
        },
    ]
    server = front(vllm.url, more=more, flags=("--api-key", "a:key-a", "--api-key", "b:key-b"))

    def salt(key, upstream=vllm, model="remote", **fields):
        reply = server.chat("hi", bearer(key), model=model, **fields)
        assert (reply.status_code, reply.headers.get("x-dropped-fields")) == (200, None)
        return upstream.bodies[-1].get("cache_salt")

    own = salt("key-a")
    assert own == salt("key-a")
    assert len({None, own, salt("key-b"), salt("key-b", cache_salt=own)}) == 4
    other = salt("key-b")
    server.http.delete("/v1/users/ana", headers=bearer("key-a")).raise_for_status()
    assert salt("key-a") not in (None, own)
    assert salt("key-b") == other
    assert salt("key-a", strict, "strict") is salt("key-a", model="open") is None
    vllm.cues = [(400, {}, {"message": "Parameter 'cache_salt' is not supported with engine V0."})]
    assert salt("key-a") is None
