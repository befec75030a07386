"""`briskgate serve` as a real process on a real socket."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
from openai.types.responses import ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from benchmarks.programs import free_port
from briskgate.pool import process
from tests.support.forked import ForkedCommand
from tests.support.redis_server import accepts
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
UNCACHED = {"Cache-Control": "no-cache, no-store"}
REGENERATE = {"Cache-Control": "no-cache"}  # which still stores its KV
BRISKGATE = [sys.executable, "-m", "briskgate"]
SCRIPTED = [sys.executable, "-m", "tests.support.scripted"]
# There is no TLS here, and loading the certificates would take longer than most tests.
CLIENT = {"timeout": 120, "trust_env": False, "verify": False}


def user(text):
    return [{"role": "user", "content": text}]


def text(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def cached_tokens(response):
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def events(response):
    """The JSON events of an SSE body, and whether it ended with [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    blocks = [block for block in blocks if not block.startswith(":")]  # comments
    assert all(block.startswith("data: ") for block in blocks)
    done = blocks[-1] == "data: [DONE]"
    return [json.loads(block[6:]) for block in blocks[: -1 if done else None]], done


def named_events(response):
    found = []
    for block in response.text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
        RESPONSE_EVENT.validate_python(found[-1])
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def timings(response):
    parts = (each.split(";dur=") for each in response.headers["server-timing"].split(", "))
    return {name: float(milliseconds) for name, milliseconds in parts}


class Server:
    """It is forked, unless `command` gives what to run in place of `briskgate`."""

    def __init__(self, folder, cache_dir, *flags, scripted=False, env=None, command=None):
        folder.mkdir(exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = folder / "log"
        own = ["--port", self.port, "--data-dir", folder / "data", "--cache-dir", cache_dir]
        flags = [str(flag).replace("{port}", str(self.port)) for flag in flags]
        arguments = ["serve", *map(str, own), *flags]
        clean = {k: v for k, v in os.environ.items() if not k.startswith("BRISKGATE_")}
        clean["BRISKGATE_DEVICE"] = "cpu"  # also on a machine that has a GPU
        clean["BRISKGATE_PROCESSES"] = os.environ.get("TEST_PROCESSES", "1")
        place = {"cwd": ROOT if scripted else folder, "env": clean | (env or {})}
        with self._log.open("w") as log:
            if command:
                self.process = subprocess.Popen(
                    [*command, *arguments], stdout=log, stderr=log, start_new_session=True, **place
                )
            else:
                worker = SCRIPTED if scripted else process.COMMAND
                self.process = ForkedCommand(arguments, log=self._log, worker=worker, **place)
        self.http = httpx.Client(base_url=self.url, **CLIENT)

    @functools.cached_property
    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return self._log.read_text()

    def logs(self, words):
        """A thread writes the log, so a line can come after the reply that it is about."""
        return eventually(lambda: words in self.log)

    def logged(self, response):
        """The log's line for this request."""
        mark = f'"request_id":"{response.headers["x-request-id"]}","method"'
        lines = eventually(lambda: [line for line in self.log.splitlines() if mark in line])
        return json.loads(lines[-1])

    def wait_until_ready(self):
        eventually(lambda: "is ready at" in self.log or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log
        return self

    def close(self):
        self.http.close()
        if "sdk" in vars(self):
            self.sdk.close()
        self.process.terminate()
        self.process.wait(30)

    def children(self):
        if isinstance(self.process, ForkedCommand):
            return self.process.children()
        return psutil.Process(self.process.pid).children()

    def is_listening(self):
        return accepts(self.port)

    def async_http(self):
        return httpx.AsyncClient(base_url=self.url, **CLIENT)

    def chat(self, text, headers=None, **fields):
        return self.http.post(CHAT, json={"messages": user(text), **fields}, headers=headers)

    def complete(self, prompt, headers=None, **fields):
        return self.http.post(COMPLETIONS, json={"prompt": prompt, **fields}, headers=headers)

    def workers(self):
        return self.http.get("/status").json()["workers"]

    def is_idle(self):
        return not any(w["running"] or w["waiting"] or w["kv_blocks_used"] for w in self.workers())

    def samples(self, pattern=r"\w+"):
        """Only those whose name matches are parsed, since parsing is most of a poll's cost."""
        lines = re.findall(rf"^{pattern}[ {{].*\n", self.http.get("/metrics").text, re.MULTILINE)
        families = text_string_to_metric_families("".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """A series that has not appeared yet counts as 0, but a name that no server has fails."""
        found = self.samples(f"briskgate_{name}")
        family = re.sub("_(bucket|count|sum)$", "", name)
        assert found or f"`{family}`" in (ROOT / "docs/metrics.md").read_text(), name
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())
