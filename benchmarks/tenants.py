"""What many tenants cost the others: the longest that the event loop is held by a report of usage,
or by a key's rotation.

`python -m benchmarks.tenants [REDIS_URL]`
"""

import asyncio
import contextlib
import datetime
import importlib
import json
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.large_bodies import time_probe
from benchmarks.servers import Replica, serve
from briskgate.gateway.accounts.counts import COUNTS, MONEY
from briskgate.gateway.history.labels import labels_of
from briskgate.settings import Settings
from briskgate.store.ledger import Account
from briskgate.store.stores import Stores

TENANTS = 3000
REPORTED = 1000  # of those, with usage on each day
DAYS = 365
KEYS = [f"t{number}:sk-{number:020}" for number in range(TENANTS)]


def main() -> None:
    upstream = importlib.import_module("tests.support.fake_upstream").FakeUpstream()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(upstream):
        store: dict[str, Any] = {"redis_url": sys.argv[1]} if sys.argv[1:] else {"data_dir": folder}
        asyncio.run(fill(Settings(**store)))
        config = Path(folder, "config.yaml")
        keys = Path(folder, "keys")
        keys.write_text("\n".join(KEYS))
        models = [{"model": name, "upstreams": [upstream.url]} for name in "abc"]
        limits = [f"t{number}:1000000" for number in range(TENANTS)]
        settings = {"models": models, "api_key_file": "keys", "tokens_per_day": limits}
        config.write_text(json.dumps(settings | {"admin_key": "ops:root"}))
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in store.items()]
        with serve("--config", str(config), *flags) as server:

            def rotate() -> None:
                keys.write_text("\n".join([*KEYS[1:], "t0:sk-new\n"]))
                while server.http.get("models", headers={"x-api-key": "sk-new"}).is_error:
                    time.sleep(0.02)

            def report(key: str) -> None:
                with server.http.stream("GET", "usage", headers={"x-api-key": key}) as response:
                    for _ in response.raise_for_status().iter_bytes():
                        pass

            print("| Action | Seconds | Longest stall, ms |\n|---|---|---|")
            measure(server, "One tenant's usage", partial(report, KEYS[1].partition(":")[2]))
            measure(server, "All tenants' usage", partial(report, "root"))
            measure(server, "A key's rotation", rotate)


async def fill(settings: Settings) -> None:
    stores = Stores(settings, labels_of)
    counts = Counter(dict.fromkeys(COUNTS + MONEY, 1000))
    for back in range(DAYS):
        day = str(datetime.date.today() - datetime.timedelta(back))
        accounts = [Account(day, f"t{number}", "a") for number in range(REPORTED)]
        await stores.archive.ledger.replace(dict.fromkeys(accounts, counts))
    await stores.close()


def measure(server: Replica, name: str, action: Callable[[], None]) -> None:
    """While it is under way, /health is asked over and over. That needs only the event loop."""
    stall = 0.0
    started = time.perf_counter()
    with (
        socket.create_connection(("127.0.0.1", server.port)) as probe,
        ThreadPoolExecutor() as pool,
    ):
        acting = pool.submit(action)
        while not acting.done():
            stall = max(stall, time_probe(probe))
            time.sleep(0.005)
    acting.result()
    print(f"| {name} | {time.perf_counter() - started:.2f} | {stall * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
