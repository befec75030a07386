"""Writes the folder of fixtures for the release that is checked out:

    PYTHONPATH=app python -m tests.release.record

Its stored files are never changed afterwards. Only the last release keeps its surface.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import redis
import torch

import briskgate
from briskgate.cli import main
from briskgate.configuration import configure
from briskgate.optimize.training import Trainer
from tests.release import surface
from tests.release.stored import CONFIG, TUNING, TUNING_DATA, describe_configuration, first_logprobs
from tests.support import scripted
from tests.support.fake_upstream import FakeUpstream, chunk
from tests.support.redis_server import RedisServer
from tests.support.server import CHAT, ROOT, Server, bearer, user
from tests.support.tiny_models import write_model

OUT = Path(__file__).with_name(briskgate.__version__)


def write_json(name, value):
    (OUT / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def write_history(http):
    """Returns what each stored thing reads back as, by its path."""

    def post(path, **body):
        model = {} if "/conversations" in path else {"model": "echo"}
        return http.post(path, json=model | body).raise_for_status().json()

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

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    seen = [{"type": "text", "text": "What is it?"}, image]
    post(CHAT, model="thinker", conversation="hers", messages=user(seen), user="ana")
    responses.append(post("/v1/responses", input="hers", user="ana"))

    conversations = ("chat/1", "tools", "hers")
    paths = [f"/v1/conversations/{id_}{end}" for id_ in conversations for end in ("", "/items")]
    paths += ["/v1/conversations", "/v1/conversations?user=ana", "/v1/usage"]
    paths += [f"/v1/responses/{r['id']}{end}" for r in responses for end in ("", "/input_items")]
    return {path: http.get(path).raise_for_status().json() for path in paths}


def dump_redis(redis_server):
    """As commands, which any version of Redis takes. Caches and all that expires are left out."""
    commands = []
    with redis.Redis(port=redis_server.port, decode_responses=True) as client:
        for key in sorted(key for key in client.scan_iter() if client.ttl(key) < 0):
            match client.type(key):
                case "hash":
                    commands.append(["HSET", key, *chain(*client.hgetall(key).items())])
                case "zset":
                    members = client.zrange(key, 0, -1, withscores=True)
                    commands.append(["ZADD", key, *chain(*map(reversed, members))])
                case "set":
                    commands.append(["SADD", key, *sorted(client.smembers(key))])
                case _:
                    commands.append(["SET", key, client.get(key)])
    return commands


def run(*arguments):
    with patch("sys.argv", ["briskgate", *map(str, arguments)]):
        main()


def record_history(serve, work, redis_server, upstream):
    thought = [chunk(reasoning_content="Hm."), chunk("An owl.", "stop")]
    upstream.rule = lambda _: (200, {}, thought)
    echo = {"model": str(work / "scripted"), "name": "echo", **surface.SCRIPT_DECIDES}
    thinker = {"model": "thinker", "upstreams": [upstream.url], "price": {"input": 2, "output": 8}}
    config = {"models": [echo, thinker], "history_quota_mb": 10}
    (work / "echo.yaml").write_text(json.dumps(config))
    flags = ("--config", work / "echo.yaml", "--conversation-ttl", 0, "--api-key", "shop:k")
    stores = {"sqlite": ("--data-dir", work / "data"), "redis": ("--redis-url", redis_server.url)}
    for kind, store in stores.items():
        with serve(*flags, *store, scripted=True) as server:
            server.http.headers.update(bearer("k"))
            write_json(f"history-{kind}-answers.json", write_history(server.http))
    shutil.copy(work / "data/history.sqlite3", OUT)
    write_json("history-redis.json", dump_redis(redis_server))
    run("backup", "history.backup", *stores["sqlite"])


def record_surface(serve, work, redis_server, upstream):
    with surface.start_server(serve, work, work / "scripted", upstream, redis_server.url) as server:
        lines = surface.http_lines(server) | surface.command_lines() | surface.python_lines()
    (OUT / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    write_json("signatures.json", surface.signatures())


def record_models(serve):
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
        upstream = FakeUpstream()
        try:
            record_history(serve, work, redis_server, upstream)
            record_surface(serve, work, redis_server, upstream)
        finally:
            upstream.close()
            redis_server.stop()
        record_models(serve)


if __name__ == "__main__":
    record()
