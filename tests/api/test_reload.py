"""Settings that change while the server runs."""

import json
import os
import signal
import sys
import threading
from functools import partial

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
        keys = {"api_key_file": "keys", "admin_key": "ops:${ADMIN}"}
        self.settings = keys | settings if settings.pop("keyed", True) else settings
        self.config.write_text(json.dumps(self.settings))
        self.server = serve("--config", self.config, *flags, scripted=True, env={"ADMIN": "root"})
        self.server.http.headers.update(bearer("root"))

    def count(self, change):
        """Makes a change, and waits for the reload that follows."""
        reloads = self.server.metric("config_reloads_total")
        change()
        eventually(lambda: self.server.metric("config_reloads_total") > reloads, 120)

    def after(self, change):
        """Also returns what /status says of the reload."""
        self.count(change)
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
    assert server.logs("only after a restart: --host")
    assert text(live.chat("two", "One. Two. Three.", model="gpt")) == "One."
    assert live.chat("two").status_code == 429
    assert server.metric("tenant_cost_total", tenant="shop") > 0
    large = {"items": user("x" * 2**20)}
    assert server.http.post("/v1/conversations", json=large).status_code == 429

    assert live.after(lambda: server.process.send_signal(signal.SIGHUP))["state"] == "ok"
    assert [each["pid"] for each in server.workers()] == [worker["pid"]]


def test_keys_change_at_once_whatever_else_is_wrong_or_slow(live, fake, tmp_path):
    remote = {"model": "remote", "upstreams": [fake().url]}
    live = live(models=[remote], tokens_per_minute="shop:9999")
    server = live.server

    def works(*keys):
        return [live.chat(key, model="remote").status_code == 200 for key in keys]

    assert live.after(lambda: live.keys.write_text("mall:two\n"))["state"] == "ok"
    assert works("one", "two") == [False, True]
    eventually(lambda: "the tenant shop, which has no key" in server.log)

    for number, (change, cause) in enumerate(
        [
            ({"max_quue": 1}, "Did you mean max_queue?"),
            ({"redis_url": "${UNSET}"}, "the variable UNSET"),
            ({"models": [remote, "./absent"]}, "does not exist"),
        ]
    ):
        status = live.set(api_key=f"mall:new{number}", **change)
        assert (status["state"], cause in status["error"]) == ("failed", True)
        eventually(lambda cause=cause: cause in server.log)
        assert works(f"new{number - 1}", f"new{number}", "two") == [False, True, True]
    assert server.metric("config_last_reload_successful") == 0
    assert server.http.get("/status", headers=bearer("two")).json()["reload"]["error"] == "[hidden]"

    live.set(api_key="late:comer", tokens_per_dya="late:5")
    assert works("comer") == [False]  # it would have no limit

    (tmp_path / "hung").mkdir()
    hold = scripted.write_model(tmp_path / "hung") / "hold"
    hold.touch()
    live.config.write_text(json.dumps(live.settings | {"models": [remote, str(hold.parent)]}))
    (loading,) = eventually(server.children)
    live.keys.write_text("mall:three\n")
    eventually(lambda: works("two", "three") == [False, True])
    assert server.http.get("/status").json()["reload"]["state"] == "applying"
    assert live.after(hold.unlink)["state"] == "ok"
    assert [each["pid"] for each in server.workers()] == [loading.pid]


def test_a_key_that_is_no_longer_listed_is_dead_and_the_server_stays_closed(live, fake, tmp_path):
    live = live(models=[{"model": "remote", "upstreams": [fake().url]}])
    server = live.server
    server.http.headers.clear()
    models = f"models: {json.dumps(live.settings['models'])}\n"
    admins = tmp_path / "admins"

    def working(change):
        live.count(change)
        keys = ("one", "root", "ops", "sk-", "sk-admin", "None", "")
        return {key for key in keys if server.chat("hi", {"x-api-key": key}).status_code == 200}

    def config(text):
        return working(lambda: live.config.write_text(text + models))

    assert config("admin_key: ops:${ADMIN}\nadmin_key_file: admins\n") == {"root"}
    assert working(lambda: admins.write_text("ops:sk-admin\n")) == {"root", "sk-admin"}
    assert config("# admin_key: ops:${ADMIN}\nadmin_key_file: admins\n\tnot YAML\n") == {"sk-admin"}
    assert config("admin_key_file: admins\n") == {"sk-admin"}
    for cut in ("ops", "ops\n", "ops:sk-", "# ops:sk-admin\n"):
        assert working(lambda cut=cut: admins.write_text(cut)) == set()
    assert config("admin_key:\n  - # ops:sk-admin\n") == set()
    assert working(lambda: live.config.write_text(models + "admin_key: ops:root\n")) == {"root"}
    assert working(lambda: live.config.write_text(models + "admin_key: ops")) == set()
    assert config("admin_key: ops:root\n") == {"root"}
    assert config(f"draft_model: {'x' * 300}\n") == set()  # too long for the system to look up
    assert config("") == set()
    assert working(lambda: live.config.write_text(models + "admin_key: ops")) == set()
    assert config("api_key_file: keys\n") == {"one"}
    assert working(lambda: live.keys.write_text("shop:one\nshop:root\nnot a key\n")) == {"one"}
    assert working(live.keys.unlink) == set()


def test_keys_from_a_pipe_outlast_a_reload_and_do_not_hold_it_up(live, fake, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=["mall:piped\n"], daemon=True).start()
    remote = {"model": "remote", "upstreams": [fake().url]}
    live = live(models=[remote], api_key_file=["keys", "pipe"])
    live.keys.write_text("shop:two\n")
    keys = ("one", "two", "piped")
    eventually(lambda: [live.chat(key).status_code for key in keys] == [401, 200, 200])


def test_an_open_server_closes_at_a_first_key_that_waits_for_its_limits(live, fake):
    live = live(models=[{"model": "remote", "upstreams": [fake().url]}], keyed=False)
    assert live.chat("any").status_code == 200
    live.server.http.headers.clear()
    settings = live.settings | {"api_key": "shop:one", "tokens_per_dya": "shop:5"}
    live.count(lambda: live.config.write_text(json.dumps(settings)))
    assert [live.chat(key).status_code for key in ("any", "one")] == [401, 401]


def test_no_model_or_limit_is_lost_to_a_file_that_is_not_whole(live, fake):
    def model(name):
        return f"  - model: {name}\n    upstreams: [{fake().url}]\n"

    start = f"version: 1\nmodels:\n{model('a')}"
    whole = f"{start}{model('b')}tokens_per_day: 10\n"
    live = live("--admin-key", "root", models=[{"model": "a", "upstreams": [fake().url]}])
    server = live.server

    def state(change, cause=None):
        """One write can cause two reloads, since it first empties the file."""
        live.after(change)

        def has_that_cause():
            error = server.http.get("/status").json()["reload"]["error"]
            return cause in (error or "") if cause else error is None

        eventually(has_that_cause)
        names = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
        return names, server.chat("hi " * 20, model="a").status_code

    assert state(lambda: live.config.write_text(whole)) == (["a", "b"], 200)
    for written, cause in (
        ("\n", "sets nothing"),
        (whole[:-2], "ends within a line"),
        (start.replace("version: 1", "max_queue: 1"), "has lost its last lines"),
        ("max_queue: 2\n", "no longer names any model"),
    ):
        assert state(partial(live.config.write_text, written), cause) == (["a", "b"], 429)

    if sys.platform == "linux":
        with live.config.open("wb", buffering=0) as file:
            first = partial(file.write, f"models:\n{model('c')}".encode())
            assert state(first, "still being written") == (["a", "b"], 429)
            rest = f"{model('a')}tokens_per_day: 10\n".encode()
            assert state(lambda: (file.write(rest), file.close())) == (["c", "a"], 429)

    shorter = live.config.read_text().replace("tokens_per_day: 10\n", "")
    assert state(lambda: live.config.write_text(shorter), "has lost its last lines")[1] == 429
    assert state(lambda: server.process.send_signal(signal.SIGHUP))[1] == 200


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
