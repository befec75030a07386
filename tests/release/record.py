"""Writes the folder of fixtures for the release that is checked out:

    PYTHONPATH=app python -m tests.release.record

A release's folder is never changed afterwards.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import briskgate
from briskgate.cli import main
from briskgate.configuration import configure
from briskgate.optimize.training import Trainer
from tests.release import surface
from tests.release.stored import CONFIG, TUNING, TUNING_DATA, describe_configuration, first_logprobs
from tests.support import scripted
from tests.support.fake_upstream import FakeUpstream
from tests.support.redis_server import RedisServer
from tests.support.server import CHAT, ROOT, Server, bearer, user
from tests.support.tiny_models import write_model

OUT = Path(__file__).with_name(briskgate.__version__)


def write_json(name, value):
    (OUT / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def write_history(http):
    """Returns what each stored thing reads back as, by its path."""

    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    system = [{"role": "system", "content": "Be brief."}]
    post(CHAT, conversation="chat/1", messages=system + user("é 🦉"))
    post(CHAT, conversation="chat/1", messages=user("cut short"), max_tokens=3)
    post("/v1/conversations/chat/1", metadata={"topic": "owls"})
    added = post("/v1/conversations/chat/1/items", items=user("deleted") + user("added"))
    http.delete(f"/v1/conversations/chat/1/items/{added['first_id']}")

    tools = [{"type": "function", "function": surface.TOOL}]
    called = post(CHAT, conversation="tools", messages=user(f"So {surface.CALL}"), tools=tools)
    call_id = called["choices"][0]["message"]["tool_calls"][0]["id"]
    result = {"role": "tool", "tool_call_id": call_id, "content": "sunny"}
    post(CHAT, conversation="tools", messages=[result, *user("thanks")])

    root = post("/v1/responses", input="root", metadata={"name": "root"})
    responses = [root] + [
        post("/v1/responses", input=name, previous_response_id=root["id"], metadata={"name": name})
        for name in ("left", "right")
    ]
    responses.append(
        post("/v1/responses", input=surface.CALL, tools=[surface.TOOL], metadata={"name": "call"})
    )
    responses.append(post("/v1/responses", input="inside", conversation="tools"))

    paths = [
        f"/v1/conversations/{id_}{end}" for id_ in ("chat/1", "tools") for end in ("", "/items")
    ]
    paths += [f"/v1/responses/{r['id']}{end}" for r in responses for end in ("", "/input_items")]
    return {path: http.get(path).raise_for_status().json() for path in paths}


def record_history(serve, work, redis_server):
    config = {"models": [{"model": str(work / "scripted"), "name": "echo"}]}
    (work / "echo.yaml").write_text(json.dumps(config))
    flags = ("--config", work / "echo.yaml", "--conversation-ttl", 0, "--api-key", "shop:k")
    stores = {"sqlite": ("--data-dir", work / "data"), "redis": ("--redis-url", redis_server.url)}
    for kind, store in stores.items():
        with serve(*flags, *store, scripted=True) as server:
            server.http.headers.update(bearer("k"))
            write_json(f"history-{kind}-answers.json", write_history(server.http))
    shutil.copy(work / "data/history.sqlite3", OUT)
    hashes = {}
    for key in sorted(redis_server.call("KEYS", "briskgate:history:*")):
        fields = redis_server.call("HGETALL", key)
        hashes[key.decode()] = {name.decode(): value.decode() for name, value in fields.items()}
    write_json("history-redis.json", hashes)


def record_surface(serve, work, redis_server):
    with (
        contextlib.closing(FakeUpstream()) as upstream,
        surface.start_server(serve, work, work / "scripted", upstream, redis_server.url) as server,
    ):
        lines = surface.http_lines(server) | surface.command_lines() | surface.python_lines()
    (OUT / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    write_json("signatures.json", surface.signatures())


def record_models(serve):
    def run(*arguments):
        with patch("sys.argv", ["briskgate", *map(str, arguments)]):
            main()

    def interrupt_at_the_fifth(trainer, step=Trainer.step):
        if trainer.steps_done == 4:
            signal.raise_signal(signal.SIGINT)
        return step(trainer)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    write_model(Path("base"), dtype=torch.bfloat16, tie_word_embeddings=True, **sizes)
    Path("chats.csv").write_text(TUNING_DATA)
    run("tune", "base", *TUNING, "--out", "tuned")
    with patch.object(Trainer, "step", interrupt_at_the_fifth), contextlib.suppress(SystemExit):
        run("tune", "base", *TUNING, "--out", "interrupted")
    pruning = ("--data", "chats.csv", "--ratio", 0.15, "--calibration-tokens", 300, "--no-timing")
    run("prune", "base", *pruning, "--out", "pruned")
    # The one edit: an adapter names its base by an absolute path, which no other machine has.
    adapter = Path("tuned/adapter_config.json")
    adapter.write_text(adapter.read_text().replace(str(OUT.resolve() / "base"), "base"))

    Path("config.yaml").write_text(CONFIG)
    configuration = configure({"config": "config.yaml"})
    write_json("config-answers.json", describe_configuration(configuration, exclude_unset=True))
    with serve("--config", OUT / "config.yaml") as server:
        write_json("logprobs.json", first_logprobs(server))


def record():
    assert Path(briskgate.__file__).is_relative_to(ROOT), "set PYTHONPATH=app"
    OUT.mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(OUT):
        work = Path(folder)

        def serve(*flags, **options):
            home = Path(tempfile.mkdtemp(dir=work))
            options["env"] = {"PYTHONPATH": str(ROOT / "app")}
            return Server(home, work / "cache", *flags, **options).wait_until_ready()

        (work / "scripted").mkdir()
        scripted.write_model(work / "scripted")
        redis_server = RedisServer(work)
        try:
            record_history(serve, work, redis_server)
            record_surface(serve, work, redis_server)
        finally:
            redis_server.stop()
        record_models(serve)


if __name__ == "__main__":
    record()
