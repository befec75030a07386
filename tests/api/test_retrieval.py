"""Embeddings and reranking, on real models beside a chat model, and on upstreams."""

import base64
import json
import os
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
import transformers
from langchain_openai import OpenAIEmbeddings

from tests.support.encoders import EMBEDDER, RERANKER, write_encoder
from tests.support.server import UNCACHED, Server, bearer, text
from tests.support.waiting import eventually

TEXTS = [
    "Where is my parcel?",
    "Le café est fermé 🦉",
    "The sky is blue, as air scatters light. " * 9,
]
LONG = "many words " * 300


@pytest.fixture(scope="module")
def server(scripted_model, cache_dir, tmp_path_factory):
    flags = ["--model", EMBEDDER, "--model", RERANKER, "--model", scripted_model]
    flags += ["--api-key", "unused", "--api-key", "other:key", "--tokens-per-minute", "other:60"]
    with Server(tmp_path_factory.mktemp("server"), cache_dir, *flags, scripted=True) as server:
        server.http.headers.update(bearer("unused"))
        yield server.wait_until_ready()


def embed(server, given, headers=None, **fields):
    return server.http.post("/v1/embeddings", json={"input": given, **fields}, headers=headers)


def vectors(response):
    assert response.status_code == 200, response.text
    return np.array([each["embedding"] for each in response.json()["data"]])


def rerank(server, documents, query="Why is the sky blue?", **fields):
    return server.http.post("/v1/rerank", json={"query": query, "documents": documents, **fields})


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_vectors_are_those_of_transformers_in_every_form(server):
    batch = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS)["input_ids"]
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    with torch.no_grad():
        means = [model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in batch]
    reply = server.sdk.embeddings.create(model=EMBEDDER, input=TEXTS)  # it asks for base64
    found = np.array([each.embedding for each in reply.data])
    assert (found * torch.nn.functional.normalize(torch.stack(means)).numpy()).sum(1).min() > 0.999
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, batch))

    for given in (TEXTS, batch):
        assert (vectors(embed(server, given, UNCACHED)) == found).all()
    for given in (TEXTS[0], batch[0]):
        assert (vectors(embed(server, given, UNCACHED)) == found[:1]).all()
    shorter = found[:, :8] / np.linalg.norm(found[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(embed(server, TEXTS, dimensions=8)), shorter, atol=1e-6)
    assert embed(server, "[SEP]").json()["usage"]["prompt_tokens"] == 5  # it stays text


def test_langchain_works_once_it_sends_text(server):
    options = {"model": EMBEDDER, "base_url": f"{server.url}/v1", "api_key": "unused"}
    langchain = OpenAIEmbeddings(
        check_embedding_ctx_length=False, http_client=server.http, **options
    )
    assert (langchain.embed_documents(TEXTS) == vectors(embed(server, TEXTS))).all()
    for ids in ([9906, 50000], [9906, 1917]):  # OpenAI's, outside the vocabulary and within it
        assert "check_embedding_ctx_length=False" in refusal(embed(server, [ids]))["message"]


def test_scores_are_those_of_transformers(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    pairs = tokenizer(["Why is the sky blue?"] * 3, TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**pairs).logits[:, 0].numpy()
    reply = rerank(server, [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]).json()
    assert [each["index"] for each in reply["results"]] == np.argsort(-expected).tolist()
    for each in reply["results"]:
        score = each["relevance_score"]
        assert np.log(score / (1 - score)) == pytest.approx(expected[each["index"]], abs=0.1)
        assert each["document"] == {"text": TEXTS[each["index"]]}
    assert reply["usage"]["total_tokens"] == pairs["attention_mask"].sum()
    (best,) = rerank(server, TEXTS, top_n=1, return_documents=False).json()["results"]
    assert best == {"index": 2, "relevance_score": reply["results"][0]["relevance_score"]}
    as_tei = rerank(server, None, texts=TEXTS, return_text=True).json()
    assert as_tei[0] == {"index": 2, "score": best["relevance_score"], "text": TEXTS[2]}


def test_a_long_input_is_refused_unless_truncation_is_asked_for(server):
    error = refusal(embed(server, ["short", LONG]))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    assert "602 tokens" in error["message"]
    start = vectors(embed(server, "many words " * 127))
    for asked in ({"truncate": True}, {"truncation": "auto"}, {"truncate_prompt_tokens": -1}):
        assert (vectors(embed(server, f"{LONG} end", **asked)) == start).all()
    assert (vectors(embed(server, f"first {LONG}", truncate="START")) == start).all()
    assert embed(server, LONG, truncate_prompt_tokens=10).json()["usage"]["total_tokens"] == 10


def test_a_long_document_is_cut_and_marked_unless_that_is_refused(server):
    reply = rerank(server, ["a", LONG]).json()
    assert [each["index"] for each in reply["results"] if each.get("truncated")] == [1]
    assert "1 of the documents" in reply["meta"]["warnings"][0]
    assert "meta" not in rerank(server, ["a"]).json()
    assert refusal(rerank(server, ["a", LONG], truncate=False))["param"] == "documents[1]"
    assert rerank(server, [LONG], LONG, truncate=True).json()["usage"]["total_tokens"] == 512
    assert rerank(server, [LONG], "a", max_tokens_per_doc=6).json()["usage"]["total_tokens"] == 10


def test_bad_requests_name_their_cause(server, scripted_model):
    for given in ([], "", ["a", ""], [[]], [1.5], [[-1]], ["a", None], ["a"] * 2049, {"a": 1}):
        assert refusal(embed(server, given))["param"].startswith("input")
    assert "has 384" in refusal(embed(server, "a", dimensions=385))["message"]
    assert refusal(rerank(server, [{"image": "x"}]))["param"] == "documents[0]"
    for wrong in (
        embed(server, "a", model=str(scripted_model)),
        rerank(server, ["a"], model=EMBEDDER),
        server.chat("hi", model=RERANKER),
    ):
        assert refusal(wrong)["code"] == "wrong_model_kind"
    assert text(server.chat("hi")) == "hi"  # the only model that generates needs no name
    tasks = [model["task"] for model in server.http.get("/v1/models").json()["data"]]
    assert tasks == ["generate", "embed", "rerank"]


def test_vectors_are_cached_by_text_within_a_tenant(server):
    def computed(*texts, headers=None, **fields):
        before = server.metric("pooled_texts_total", source="computed")
        result = embed(server, list(texts), headers, **fields).headers["x-cache"]
        return result, server.metric("pooled_texts_total", source="computed") - before

    assert computed("one", "two", "one") == ("MISS", 2)
    assert computed("two", "three") == ("MISS", 1)
    assert computed("three", "one", encoding_format="base64", user="ana") == ("HIT", 0)
    assert computed("one", dimensions=4) == ("MISS", 1)
    assert computed("one", "new", headers=UNCACHED) == ("BYPASS", 2)
    assert computed("new") == ("MISS", 1)
    assert computed("one", headers=bearer("key")) == ("MISS", 1)
    server.http.delete("/v1/cache")
    assert computed("one") == ("MISS", 1)
    assert computed("one", headers=bearer("key")) == ("HIT", 0)

    assert embed(server, "word " * 100, bearer("key")).status_code == 200
    assert embed(server, "one", bearer("key")).status_code == 429


def test_concurrent_texts_share_steps_and_survive_their_worker(server):
    (worker,) = (each for each in server.workers() if each["model"] == EMBEDDER)
    texts = [f"text {number}" for number in range(12)]
    expected = vectors(embed(server, texts, UNCACHED))
    steps = server.metric("batch_size_count", model=EMBEDDER)
    os.kill(worker["pid"], signal.SIGSTOP)
    with ExitStack() as stack:
        calls = [
            stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port))) for _ in texts
        ]
        for call, each in zip(calls, texts, strict=True):
            call.request("POST", "/v1/embeddings", json.dumps({"input": each}), bearer("unused"))
        refusal(
            embed(server, LONG)
        )  # once it is tokenized, by when most others are with the worker
        os.kill(worker["pid"], signal.SIGCONT)
        found = [json.load(call.getresponse())["data"][0]["embedding"] for call in calls]
    assert (found == expected).all()
    assert server.metric("batch_size_count", model=EMBEDDER) - steps < len(texts)

    os.kill(worker["pid"], signal.SIGKILL)
    assert (vectors(embed(server, texts, UNCACHED)) == expected).all()


def test_upstreams_serve_both_routes_and_a_lazy_local_model_stands_in(front, fake, tmp_path):
    def answer(body):
        if "documents" in body:
            return 200, {}, {"results": [{"index": 1, "relevance_score": 0.5}], "meta": {}}
        if "input" not in body:
            return 404, {}, {"error": {"message": "This model does not chat"}}
        packed = base64.b64encode(np.float32([1, 2]).tobytes()).decode()
        data = [
            {"index": index, "embedding": packed if each == "packed" else [len(each), 0.5]}
            for index, each in enumerate(body["input"])
        ]
        return 200, {}, {"data": data[::-1], "usage": {"prompt_tokens": 7}}

    upstream = fake()
    upstream.rule = answer
    write_encoder(tmp_path / "spare")
    spare = {"model": str(tmp_path / "spare"), "name": "spare", "lazy": True}
    checkpoint = {"model": spare["model"]}
    server = front(upstream.url, more=[spare], name="remote", fallback="spare", **checkpoint)
    for _ in range(4):
        assert server.chat("hi", model="remote").status_code == 404
    own = {"model": "remote", "dimensions": 2, "input_type": "query"}
    reply = embed(server, ["abc", "packed"], api_base="http://127.0.0.1:1", **own)
    assert vectors(reply).tolist() == [[3, 0.5], [1, 2]]
    assert reply.json()["usage"]["total_tokens"] == 7
    assert upstream.bodies[-1] == own | checkpoint | {"input": ["abc", "packed"]}
    embed(server, ["abcd"], **own)
    assert vectors(embed(server, ["abcd", "a"], **own)).tolist() == [[4, 0.5], [1, 0.5]]
    assert upstream.bodies[-1]["input"] == ["a"]

    (result,) = rerank(server, ["a", "b"], model="remote", top_n=1).json()["results"]
    assert result == {"index": 1, "relevance_score": 0.5, "document": {"text": "b"}}
    assert (upstream.paths[-1], upstream.bodies[-1]["top_n"]) == ("/v1/rerank", 1)

    upstream.cues.append((200, {}, {"data": []}))  # it is asked again
    assert embed(server, "again", **own).json()["model"] == "remote"
    upstream.cues.append((400, {}, {"error": {"message": "Too many tokens"}}))
    assert refusal(embed(server, "long", **own))["message"] == "Too many tokens"
    upstream.close()
    assert eventually(lambda: embed(server, "w7 w8", **own).json().get("model")) == "spare"
    assert rerank(server, ["a"], model="remote").status_code == 503
