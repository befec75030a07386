import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from benchmarks.programs import free_port
from briskgate.bench import figures
from briskgate.bench.client import Turn
from briskgate.bench.load import Run
from tests.support import scripted
from tests.support.fake_upstream import FakeUpstream, chunk
from tests.support.redis_server import accepts
from tests.support.server import ROOT
from tests.support.waiting import eventually

QUICK = ("--model", "m")


@pytest.fixture
def fakes():
    servers = [FakeUpstream("one"), FakeUpstream("two")]
    yield servers
    for server in servers:
        server.close()


def report(name="bench"):
    assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return json.loads(Path(f"{name}.json").read_text())


def test_its_counts_are_the_servers_own(briskgate, replica):
    server = replica()
    flags = "--users 3 --chats 5 --rounds 2 --max-tokens 20 --ramp 0.1"
    out, err = briskgate("bench", server.url, *flags.split())
    (found,) = report()["servers"]
    assert (found["figures"]["requests"], found["figures"]["failed"]) == (20, 0)
    tokens = sum(each["reply_tokens_mean"] * each["requests"] for each in found["rounds"])
    assert tokens == pytest.approx(server.metric("generation_tokens_total") - 2 * 4)  # the warm-ups
    assert server.metric("response_cache_requests_total", cache="hit") == 0
    assert all(f"{row} p{p}" in out for row in figures.TIMES.values() for p in (50, 95, 99))
    assert "20/20" in err

    briskgate("bench", server.url, "--cached", "--rate", 50, "--chats", 2, "--max-tokens", 5)
    assert report("bench-2")["servers"][0]["figures"]["requests"] == 12
    assert server.metric("response_cache_requests_total", cache="hit") >= 8


def test_guesses_are_shown_by_source_and_replies_give_some_only_if_allowed(briskgate, serve):
    server = serve("--model", scripted.write_model(Path.cwd(), runner="cpu"), scripted=True)
    out, _ = briskgate("bench", server.url, "--rounds", 1, "--chats", 3)
    assert "Guesses accepted: context" in out
    assert ": replies" not in out
    briskgate("bench", server.url, "--rounds", 2, "--chats", 3, "--remember")
    rounds = report("bench-2")["servers"][0]["rounds"]
    for count in ("proposed", "accepted"):
        total = server.metric(f"drafts_{count}_total", source="replies")
        assert 0 < sum(each[f"replies_{count}"] for each in rounds) <= total


def test_two_servers_take_turns_at_the_same_new_chats(briskgate, fakes, monkeypatch):
    Path("chats.jsonl").write_text('{"turns": ["first", "second"]}')
    monkeypatch.setenv("BRISKGATE_BENCH_KEY", "sk-secret")
    own = ["--body", '{"top_p": 0.5}', "--body", '{"temperature": null}', "--system", "S"]
    flags = ["--data", "chats.jsonl", "--chats", 1, "--rounds", 2, "--filler", 30, *own, *QUICK]
    out, _ = briskgate("bench", *(fake.url for fake in fakes), *flags)

    visits = sorted((at, fake.name) for fake in fakes for at, _, _ in fake.requests)
    assert [name for _, name in visits[::3]] == ["one", "two", "two", "one"]
    one, two = ([body for _, _, body in fake.requests] for fake in fakes)
    assert [m["role"] for m in one[2]["messages"]] == ["system", "user", "assistant", "user"]
    assert (one[2]["messages"][2]["content"], two[2]["messages"][2]["content"]) == ("one", "two")
    assert one[1]["messages"] == two[1]["messages"] != one[4]["messages"]
    assert len(one[1]["messages"][1]["content"].split()) == 33
    assert (one[1]["top_p"], one[1]["temperature"], "temperature" in two[1]) == (0.5, 0, False)
    keys = [fake.requests[0][1].get("Authorization") for fake in fakes]
    assert keys == ["Bearer sk-secret", None]
    assert "sk-secret" not in out + Path("bench.json").read_text()
    assert report()["ratios"]["reply_tokens_mean"] == 1
    assert "reports no usage" in out


def test_failures_are_counted_by_cause_and_not_timed(briskgate, fakes):
    fine = 200, {}, [chunk("a"), chunk("b", "stop")]
    fakes[0].cues += [
        fine,
        (429, {}, {"error": {"message": "Slow\x1b down"}}),
        (200, {}, [chunk("cut")]),
        (200, {}, [chunk("a"), {"error": {"message": "It broke"}}]),
        fine,
        fine,
    ]
    out, err = briskgate("bench", fakes[0].url, "--chats", 4, "--rounds", 1, *QUICK)
    (found,) = report()["servers"]
    assert list(found["failures"]) == [
        "429: Slow  down",
        "a stream that ended with no finish_reason",
        "an error event: It broke",
    ]
    assert [found["figures"][k] for k in ("requests", "failed", "reply_tokens_mean")] == [5, 3, 2]
    assert "1 failed with 429" in out
    assert "8/8" in err


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([f"127.0.0.1:{free_port()}"], "Cannot reach"),
        (["ftp://127.0.0.1"], "is not a URL"),
        (["127.0.0.1:port"], "is not a URL"),
        (["--users", 9, "--chats", 2], "need at least as many"),
        (["--model", "a", "--model", "b"], "given 2 times"),
        (["--data", "missing.csv"], "Cannot read missing.csv"),
    ],
    ids=range(6),
)
def test_a_run_that_cannot_work_says_why(briskgate, arguments, problem):
    with pytest.raises(SystemExit, match=problem):
        briskgate("bench", *arguments)
    assert not list(Path().iterdir())


def test_a_report_never_replaces_the_data(briskgate, fakes):
    Path("chats.json").write_text('{"prompt": "a"}')
    with pytest.raises(SystemExit, match="would delete chats"):
        briskgate("bench", fakes[0].url, "--data", "chats.json", "--out", "chats", "--overwrite")


def test_a_private_server_does_not_outlive_a_killed_command(scripted_model, tmp_path):
    program = f"""if True:
        import os
        from briskgate.bench.server import private_server
        flags = "--model", {str(scripted_model)!r}
        with private_server(*flags, program=["tests.support.scripted"]) as server:
            print(server.url, flush=True)
            os.kill(os.getpid(), 9)"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    url = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    ).stdout
    eventually(lambda: not accepts(urlsplit(url.strip()).port))


def test_the_figures_of_known_times():
    turns = [Turn("", 10, 5, [n / 1e3, (n + 2) / 1e3, (n + 8) / 1e3], 1.0) for n in range(101)]
    found = figures.summarize(Run("m", [*turns, Turn(seconds=99, failure="x")], seconds=20))
    expected = {
        "tokens_per_second": 50.5,
        "first_token_p50_ms": 50,
        "first_token_p95_ms": 95,
        "first_token_p99_ms": 99,
        "inter_token_p50_ms": 4,
        "longest_stall_p50_ms": 6,
        "reply_p99_ms": 1000,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    ours, theirs = ([{"x": x} for x in each] for each in ([2, 30, 8], [1, 10, 80]))
    assert figures.ratios(ours, theirs) == {"x": 2}


def test_it_says_when_a_fallback_answered(briskgate, serve, fakes, tmp_path):
    models = [
        {"model": "large", "upstreams": [fakes[0].url], "fallback": "small"},
        {"model": "small", "upstreams": [fakes[1].url]},
    ]
    fakes[0].rule = lambda _: (503, {}, {"error": {"message": "down"}})
    (tmp_path / "two.yaml").write_text(json.dumps({"models": models}))
    server = serve("--config", tmp_path / "two.yaml")
    out, _ = briskgate("bench", server.url, "--model", "large", "--users", 1, "--chats", 1)
    (found,) = report()["servers"]
    count = found["figures"]["requests"]
    assert found["answered_by_others"] == {"small": count}
    assert f"{count} were answered by small." in out
