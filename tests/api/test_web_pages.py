"""What other sites can do to a server without keys. test_playground.py has a real browser."""

import pytest

from tests.support.fake_upstream import FakeUpstream
from tests.support.server import bearer

OTHER = "https://other.example"
SITE = "http://chat.example"
BROWSER = {"User-Agent": "Mozilla/5.0"}
PLAIN = {"Content-Type": "text/plain"}
JSON = {"Content-Type": "application/json"}
NODE = {"User-Agent": "node", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}
PROXIED = {"X-Forwarded-For": "192.0.2.1"}


def create(server, headers):
    headers = {name: value.format(port=server.port) for name, value in headers.items()}
    return server.http.post("/v1/conversations", content=b"{}", headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": OTHER} | PLAIN,
        {"Origin": OTHER} | JSON,
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": "http://localhost:1", "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Origin": OTHER} | PROXIED | PLAIN,
        {"Origin": OTHER, "Host": "chat.example"} | PROXIED | JSON,
        {"Origin": OTHER, "X-Forwarded-Host": "chat.example"} | PROXIED | JSON,
        {"Host": "rebound.example:{port}"} | BROWSER,
        {"Host": "rebound.example:{port}", "Accept-Language": "*"},
        {"Host": "localhost.example:{port}", "X-Forwarded-Host": "localhost"} | BROWSER,
        {"Host": "rebound.example:{port}", "Origin": "http://rebound.example:{port}"},
    ],
    ids=str,
)
def test_another_sites_page_is_refused(scripted_server, headers):
    response = create(scripted_server, headers)
    assert response.status_code == 403
    assert "--cors-origin" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        PLAIN,
        {"Host": "gateway.example:{port}"},
        {"Host": "gateway.example:{port}"} | NODE,
        {"Origin": "http://127.0.0.1:{port}"},
        {"Host": "localhost:{port}", "Origin": "http://localhost:{port}"},
        {"Host": "[::1]:{port}", "Origin": "http://[::1]:{port}"},
        {"Host": "app.localhost:{port}"} | BROWSER,
        {"Origin": OTHER, "Sec-Fetch-Site": "same-origin"},
        {"Origin": SITE, "Host": "chat.example"},
        {"Origin": f"{SITE}:8080", "Host": "chat.example"},
        {"Origin": f"{SITE}:8080", "Host": "chat.example:8080"},
        {"Origin": SITE, "X-Forwarded-Host": "chat.example"},
        {"Origin": SITE} | PROXIED | JSON,
    ],
    ids=str,
)
def test_programs_our_own_page_and_sites_behind_proxies_are_served(scripted_server, headers):
    assert create(scripted_server, headers).status_code == 200


def test_a_link_opens_the_playground_and_an_image_reaches_nothing(scripted_server):
    def get(path, destination):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        return scripted_server.http.get(path, headers=headers).status_code

    assert [get("/", "document"), get("/debug/profile", "image")] == [200, 403]


def test_cors_origin_allows_both(replica):
    server = replica("--cors-origin", OTHER, "--cors-origin", "http://named.example:{port}")
    assert create(server, {"Origin": OTHER, "Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert create(server, {"Host": "named.example:{port}"} | BROWSER).status_code == 200
    assert create(server, {"Origin": SITE}).status_code == 403


def test_with_keys_pages_are_let_in_and_only_admins_see_upstreams(serve, tmp_path):
    upstream = FakeUpstream()
    config = tmp_path / "config.yaml"
    config.write_text(f"models: [{{model: m, upstreams: ['{upstream.url}']}}]")
    server = serve("--config", config, "--api-key", "k", "--admin-key", "root")
    assert create(server, {"Origin": OTHER} | bearer("k")).status_code == 200
    statuses = [server.http.get("/status", headers=bearer(key)) for key in ("k", "root")]
    assert [str(upstream.server_port) + "/v1" in each.text for each in statuses] == [False, True]
    upstream.close()
