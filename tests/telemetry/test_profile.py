import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import httpx
import pytest

from briskgate.protocol import Profile
from briskgate.telemetry import flame_graph
from tests.support.server import UNCACHED, bearer, text
from tests.support.waiting import eventually

SVG = "{http://www.w3.org/2000/svg}"


def under_load(server, sample):
    with ThreadPoolExecutor() as threads:
        sampling = threads.submit(sample)
        while not sampling.done():
            assert text(server.chat("x" * 50, UNCACHED)) == "x" * 50
    return sampling.result()


def profile(server, timeout=60, **query):
    return server.http.get("/debug/profile", params=query, timeout=timeout)


def test_the_gateway_is_drawn_as_it_serves(scripted_server):
    reply = under_load(scripted_server, lambda: profile(scripted_server, seconds=1))
    assert reply.headers["content-type"] == "image/svg+xml"
    titles = [each.text for each in ElementTree.fromstring(reply.text).iter(f"{SVG}title")]
    assert any(each.startswith("_deliver (briskgate/pool/process.py)") for each in titles)


def test_a_workers_time_is_found_where_it_is_spent(serve_scripted):
    server = serve_scripted(step_seconds=0.02)
    query = {"seconds": 3, "worker": server.workers()[0]["pid"], "format": "folded"}
    lines = under_load(server, lambda: profile(server, **query)).text.splitlines()
    heaviest = max(lines, key=lambda line: int(line.rpartition(" ")[2]))
    assert "forward (tests/support/scripted.py);sleep" in heaviest


@pytest.mark.parametrize("target", [{}, {"worker": 0}])
def test_one_profile_runs_at_a_time_and_ends_when_its_client_leaves(scripted_server, target):
    def status():
        return profile(scripted_server, seconds=0.01, **target).status_code

    def start():
        while profile(scripted_server, timeout=1, seconds=100, **target).status_code == 409:
            pass

    with ThreadPoolExecutor() as threads:
        leaving = threads.submit(start)
        eventually(lambda: status() == 409)
        assert isinstance(leaving.exception(), httpx.ReadTimeout)
    eventually(lambda: status() == 200)


def test_a_worker_that_dies_fails_its_profile(serve_scripted):
    server = serve_scripted()
    with ThreadPoolExecutor() as threads:
        rivals = [threads.submit(profile, server, seconds=100, worker=0) for _ in range(2)]
        eventually(lambda: any(each.done() for each in rivals))
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert sorted(each.result(30).status_code for each in rivals) == [409, 503]


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"seconds": 121}, 400, "seconds"),
        ({"seconds": "nan"}, 400, "seconds"),
        ({"secs": 1}, 400, "secs"),
        ({"worker": 7}, 404, "Ready: 0 (pid"),
    ],
)
def test_a_bad_query_is_named(scripted_server, query, status, words):
    reply = profile(scripted_server, **query)
    assert (reply.status_code, words in reply.text) == (status, True)


def test_the_command_needs_an_admin_key_and_overwrites_nothing(serve_scripted, tmp_path):
    server = serve_scripted("--api-key", "user", "--admin-key", "ops:root")
    assert server.http.get("/debug/profile", headers=bearer("user")).status_code == 403

    def run(**env):
        command = [sys.executable, "-m", "briskgate", "profile", "--url", server.url]
        options = {"cwd": tmp_path, "env": os.environ | env, "capture_output": True, "text": True}
        return subprocess.run([*command, "--seconds", "0.1"], **options).stderr

    assert "Pass it with --admin-key" in run()
    assert "Wrote profile.svg" in run(BRISKGATE_ADMIN_KEY="ops:root")
    assert ElementTree.parse(tmp_path / "profile.svg").getroot().tag == f"{SVG}svg"
    assert "profile.svg exists" in run(BRISKGATE_ADMIN_KEY="ops:root")


def test_boxes_are_as_wide_as_their_time_and_names_stay_text():
    stacks = [(["<main>", "a&b"], 1.0), (["<main>", "c"], 3.0)]
    drawn = ElementTree.fromstring(flame_graph.svg(Profile(stacks), "all"))
    boxes = {box[2].text: (float(box[1].get("x")), float(box[1].get("width"))) for box in drawn}
    assert boxes == {"all": (0, 1400), "<main>": (0, 1400), "c": (0, 1050), "a&b": (1050, 350)}
    assert len(ElementTree.fromstring(flame_graph.svg(Profile([]), "none"))) == 1
