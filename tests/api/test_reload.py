"""Settings that change while the server runs."""

import json
import signal

import pytest

from tests.support import scripted
from tests.support.server import CHAT, bearer, text, user
from tests.support.waiting import eventually


class Live:
    """A server, and the files that it follows."""

    def __init__(self, serve, folder, flags, settings):
        self.config = folder / "live.yaml"
        self.keys = folder / "keys"
        self.keys.write_text("shop:one\n")
        self.settings = {"api_key_file": "keys", "admin_key": "ops:${ADMIN}", **settings}
        self.config.write_text(json.dumps(self.settings))
        self.server = serve("--config", self.config, *flags, scripted=True, env={"ADMIN": "root"})
        self.server.http.headers.update(bearer("root"))

    def after(self, change):
        """Makes a change, and returns what /status says of the reload that follows."""
        reloads = self.server.metric("config_reloads_total")
        change()
        eventually(lambda: self.server.metric("config_reloads_total") > reloads, 120)
        return self.server.http.get("/status").json()["reload"]

    def set(self, **changes):
        return self.after(lambda: self.config.write_text(json.dumps(self.settings | changes)))

    def chat(self, key, message="hi", **fields):
        return self.server.chat(message, bearer(key), **fields)


@pytest.fixture
def live(serve, tmp_path):
    return lambda *flags, **settings: Live(serve, tmp_path, flags, settings)


def test_keys_limits_and_defaults_change_and_the_model_stays(live, scripted_model, store_flags):
    model = {"model": str(scripted_model), "name": "bot"}
    live = live(*store_flags, models=[model])
    server = live.server
    (worker,) = server.workers()
    assert live.chat("${ADMIN}").status_code == 401

    rotated = "\ufeff# rotated\r\nshop:two\r\n\r\n"
    assert live.after(lambda: live.keys.write_bytes(rotated.encode()))["state"] == "ok"
    assert (live.chat("one").status_code, text(live.chat("two"))) == (401, "hi")

    changed = model | {"aliases": ["gpt"], "early_stop": {"sentences": 1}, "price": {"output": 1e6}}
    status = live.set(
        models=[changed], requests_per_minute="shop:1", history_quota_mb=1, port=1, host="::"
    )
    assert status["needs_restart"] == ["host"]  # a flag sets the port
    assert "only after a restart: --host" in server.log
    assert text(live.chat("two", "One. Two. Three.", model="gpt")) == "One."
    assert live.chat("two").status_code == 429
    assert server.metric("tenant_cost_total", tenant="shop") > 0
    large = {"items": user("x" * 2**20)}
    assert server.http.post("/v1/conversations", json=large).status_code == 429

    assert live.after(lambda: server.process.send_signal(signal.SIGHUP))["state"] == "ok"
    assert [each["pid"] for each in server.workers()] == [worker["pid"]]


def test_a_bad_file_changes_nothing_and_is_reported(live, scripted_model):
    live = live(models=[str(scripted_model)])
    server = live.server
    live.keys.write_text("shop:one\n")
    for change, cause in (
        ({"max_quue": 1}, "Did you mean max_queue?"),
        ({"api_key": "${UNSET}"}, "the variable UNSET"),
        ({"api_key_file": None, "admin_key": None}, "would open the server"),
        ({"api_key": "new", "models": [str(scripted_model), "./absent"]}, "does not exist"),
    ):
        status = live.set(**change)
        assert status["state"] == "failed"
        assert cause in status["error"]
        assert cause in eventually(lambda cause=cause: cause in server.log and server.log)
        assert (text(live.chat("one")), live.chat("new").status_code) == ("hi", 401)
    assert server.metric("config_last_reload_successful") == 0
    assert server.metric("workers_ready") == 1
    assert server.http.get("/status", headers=bearer("one")).json()["reload"]["error"] == "[hidden]"

    assert live.set()["state"] == "ok"
    assert "holds no key" in live.after(lambda: live.keys.write_text("\n"))["error"]
    assert text(live.chat("one")) == "hi"


def test_models_and_upstreams_come_and_go_and_no_stream_is_dropped(live, fake, tmp_path):
    (tmp_path / "slow").mkdir()
    slow = {"model": str(scripted.write_model(tmp_path / "slow", step_seconds=0.02)), "name": "bot"}
    first, second = fake("first"), fake("second")
    (tmp_path / "upstream.key").write_text("sk-old-secret\n")
    remote = {"model": "remote", "upstreams": [first.url]}
    live = live(models=[slow, remote])
    server = live.server
    assert text(live.chat("one", model="remote")) == "first"

    said = "a" * 200
    body = {"model": "bot", "messages": user(said), "stream": True}
    with server.http.stream("POST", CHAT, json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        remote["upstreams"] = [{"url": second.url, "api_key_file": "upstream.key"}]
        live.settings["models"] = [remote]
        assert live.set()["state"] == "ok"
        assert live.chat("one", model="bot").status_code == 404
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == said
    eventually(lambda: not server.children())
    upstreams = [each.labels for each in server.samples() if each.name == "briskgate_upstream_up"]
    assert upstreams == [{"model": "remote", "upstream": second.url}]

    live.after(lambda: (tmp_path / "upstream.key").write_text("sk-new-secret"))
    assert text(live.chat("one")) == "second"
    assert second.requests[-1][1]["authorization"] == "Bearer sk-new-secret"
    live.set(models=[slow, remote])
    assert text(live.chat("one", model="bot")) == "hi"
