"""Keys by their digests, tokens of an issuer, and the audit lines."""

import hashlib
import http.server
import json
import signal
import threading
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from briskgate.configuration import configure
from briskgate.errors import StartupError
from tests.support.server import bearer, text
from tests.support.waiting import eventually

KEYS = {
    "old": (rsa.generate_private_key(65537, 2048), "RS256"),
    "new": (ec.generate_private_key(ec.SECP256R1()), "ES256"),
}


class Issuer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), IssuerHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/realm/"
        self.published = ["old"]
        self.is_down = False
        self.flags = ["--oidc-issuer", self.url, "--oidc-audience", "chat"]
        self.flags += ["--oidc-tenant-claim", "org", "--api-key", "shop:backend"]

    def token(self, sub="ana", kid="old", signer=None, **changes):
        claims = {"iss": self.url, "aud": "chat", "sub": sub, "org": "shop"}
        claims |= {"exp": time.time() + 600} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return bearer(jwt.encode(claims, *signer or KEYS[kid], headers={"kid": kid}))


class IssuerHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), True) | {"kid": kid}
            for kid, (key, algorithm) in KEYS.items()
            if kid in issuer.published
        ]
        pages = {
            "/realm/.well-known/openid-configuration": {
                "issuer": issuer.url,
                "jwks_uri": f"{issuer.url}keys",
            },
            "/realm/keys": {"keys": keys},
        }
        self.send_response(503 if issuer.is_down else 200)
        self.end_headers()
        self.wfile.write(json.dumps(pages[self.path]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        threading.Thread(target=issuer.serve_forever, args=[0.05], daemon=True).start()
        yield issuer
        issuer.shutdown()


def audit_lines(server, action):
    lines = [json.loads(line) for line in server.log.splitlines() if '"briskgate.audit"' in line]
    return [line for line in lines if line["action"] == action]


def status(server, headers):
    return server.http.get("/v1/models", headers=headers).status_code


def test_a_key_by_its_digest_with_a_label_and_an_expiry(front, fake, briskgate, tmp_path):
    key, line = briskgate("key", "shop", "--label", "web", "--expires", "2999-01-01").out.split(
        "\n"
    )[:2]
    digest = hashlib.sha256(key.encode()).hexdigest()
    assert line == f"shop:sha256:{digest} label=web expires=2999-01-01"
    file = tmp_path / "keys"
    bare = hashlib.sha256(b"bare").hexdigest()
    file.write_text(
        f"{line}\nsha256:{bare.upper()}\nshop:gone expires=2020-01-01T10:00+02:00 label=x\n"
    )
    flags = ["--api-key-file", file, "--admin-key", "ops:root label=me", "--log-level", "error"]
    server = front(fake().url, flags=flags)
    offered = [key, "bare", digest, f"sha256:{digest}", bare, "gone"]
    assert [status(server, bearer(each)) for each in offered] == [200, 200, 401, 401, 401, 401]

    server.http.delete("/v1/cache?tenant=shop", headers=bearer("root"))
    server.http.delete("/v1/users/ana", headers=bearer(key))
    server.http.get("/debug/profile", headers=bearer(key))
    file.write_text(f"{line}\n")
    server.process.send_signal(signal.SIGHUP)
    wanted = {
        "reload": {"keys_removed": [f"default:{bare[:8]}", "shop:x"]},
        "refuse_key": {"tenant": "shop", "key": "x", "reason": "The API key has expired."},
        "purge": {"key": "me", "of_tenant": "shop", "outcome": "done", "from": "127.0.0.1"},
        "erase": {"tenant": "shop", "key": "web", "of_user": "ana", "conversations": 0},
        "profile": {"key": "web", "outcome": "forbidden"},
    }
    eventually(lambda: audit_lines(server, "reload"))
    for action, fields in wanted.items():
        assert any(fields.items() <= line.items() for line in audit_lines(server, action)), action
    assert key not in server.log


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"api_key": ["a:sha256:12"]}, "64 hex digits"),
        ({"api_key": ["a:k expires=soon"]}, "an expiry looks like"),
        ({"api_key": ["a:k expire=2027-01-01"]}, "Only label=NAME and expires=DATE"),
        ({"api_key": ["a:k", f"b:sha256:{hashlib.sha256(b'k').hexdigest()}"]}, "the same key"),
        ({"oidc_issuer": "https://id.example"}, "without --oidc-audience"),
        ({"oidc_tenant_claim": "org"}, "without --oidc-issuer"),
        ({"oidc_issuer": "http://id.example", "oidc_audience": "a"}, "start with https"),
    ],
)
def test_settings_that_would_let_the_wrong_callers_in(flags, problem):
    with pytest.raises(StartupError, match=problem):
        configure(flags)


def test_tokens_through_a_rotation_and_an_outage(front, fake, issuer):
    issuer.is_down = True
    server = front(fake().url, flags=issuer.flags)
    assert (status(server, issuer.token()), status(server, bearer("backend"))) == (503, 200)
    issuer.is_down = False
    assert status(server, issuer.token()) == 200
    stranger = rsa.generate_private_key(65537, 2048)
    for wrong in [
        {"iss": issuer.url.rstrip("/")},
        {"aud": "other"},
        {"exp": time.time() - 1},
        {"exp": None},
        {"nbf": time.time() + 500},
        {"sub": ""},
        {"org": "a:b"},
        {"org": None},
        {"signer": (stranger, "RS256")},
        {"signer": KEYS["new"]},
        {"signer": ("s" * 32, "HS256")},
        {"signer": (None, "none")},
    ]:
        assert status(server, issuer.token(**wrong)) == 401, wrong
    assert [status(server, each) for each in ({}, bearer("a.b.c"))] == [401, 401]

    issuer.published = ["new"]
    assert status(server, issuer.token(kid="new")) == 200
    assert status(server, issuer.token()) == 401
    issuer.is_down = True
    assert (status(server, issuer.token()), status(server, issuer.token(kid="new"))) == (503, 200)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_subject_reaches_only_their_own(processes, front, fake, issuer):
    upstream = fake()
    server = front(upstream.url, flags=[*issuer.flags, "--processes", processes])
    ana, bo, backend = issuer.token(), issuer.token("bo"), bearer("backend")
    call = server.http.request
    assert text(server.chat("secret", ana, conversation="c", user="bo")) == "fake"
    said = {"max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
    assert upstream.bodies[-1]["user"] == "ana"
    call("POST", "/v1/messages", json=said | {"metadata": {"user_id": "ana"}}, headers=bo)
    assert "ana" not in json.dumps(upstream.bodies[-1])
    server.chat("nobody's", backend, conversation="unowned")
    response = call("POST", "/v1/responses", json={"input": "secret"}, headers=ana).json()
    item = call("GET", "/v1/conversations/c/items", headers=ana).json()["data"][0]["id"]
    reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
    sent = len(upstream.requests)
    chat = {"messages": [{"role": "user", "content": "hi"}], "conversation": "c"}
    for method, path, body in [
        ("GET", "/v1/conversations/c", None),
        ("GET", "/v1/conversations/unowned", None),
        ("POST", "/v1/conversations/c", {"metadata": {}}),
        ("GET", "/v1/conversations/c/items", None),
        ("POST", "/v1/conversations/c/items", {"items": chat["messages"]}),
        ("GET", f"/v1/conversations/c/items/{item}", None),
        ("DELETE", f"/v1/conversations/c/items/{item}", None),
        ("DELETE", "/v1/conversations/c", None),
        ("GET", "/v1/conversations?after=c", None),
        ("POST", "/v1/chat/completions", chat),
        ("POST", "/v1/prefill", chat),
        ("POST", "/v1/responses", {"input": "hi", "conversation": "c"}),
        ("POST", "/v1/responses", {"input": reference}),
        ("GET", f"/v1/responses/{response['id']}", None),
        ("GET", f"/v1/responses/{response['id']}/input_items", None),
        ("DELETE", f"/v1/responses/{response['id']}", None),
    ]:
        assert call(method, path, json=body, headers=bo).status_code == 404, (method, path)
    body = {"input": "hi", "previous_response_id": response["id"]}
    assert call("POST", "/v1/responses", json=body, headers=bo).status_code == 400
    assert len(upstream.requests) == sent
    assert call("POST", "/v1/responses", json=body, headers=ana).status_code == 200
    for method, path in [
        ("DELETE", "/v1/users/ana"),
        ("DELETE", "/v1/cache"),
        ("GET", "/v1/usage"),
        ("POST", "/apply-template"),
    ]:
        assert call(method, path, headers=bo).status_code == 403, path

    def listed(headers, query=""):
        return [
            c["id"]
            for c in call("GET", f"/v1/conversations{query}", headers=headers).json()["data"]
        ]

    assert [listed(ana), listed(bo), listed(bo, "?user=ana")] == [["c"], [], []]
    assert listed(backend, "?user=ana") == ["c"]
    rows = call("GET", "/v1/usage?group_by=user", headers=backend).json()["data"]
    assert {row["user"]: row["requests"] for row in rows} == {None: 1, "ana": 3, "bo": 1}
    assert call("DELETE", "/v1/users/ana", headers=ana).json()["conversations"] == 1
