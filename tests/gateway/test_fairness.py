"""Tenants take turns at threads and at the schema checker."""

import asyncio
import sys
import threading

import psutil
import pytest

from briskgate.errors import GenerationError, InvalidRequestError, OverloadedError
from briskgate.fairness import FairSemaphore
from briskgate.gateway.offload import on_thread
from briskgate.gateway.prompt.structure import check_process, checker
from briskgate.telemetry.trace import Trace, active, current_trace
from tests.support.waiting import eventually

# In place of llguidance: a rule is a line of Python.
OBEDIENT = """
import json, os, sys, time
for line in sys.stdin:
    exec(json.loads(line).removeprefix("start: "))
    print('""', flush=True)
"""


async def test_a_tenant_with_a_backlog_keeps_nobody_waiting_for_more_than_a_turn():
    semaphore = FairSemaphore(1)
    order = []

    async def use(tenant):
        async with semaphore.turn(tenant):
            order.append(tenant)
            await asyncio.sleep(0)

    await asyncio.gather(*map(use, "aaaabbbbcccc"))
    assert sorted(order[:3]) == sorted(order[3:6]) == list("abc")


async def test_leaving_gives_a_tenant_no_more_threads():
    release = threading.Event()
    started = []

    async def run(tenant, work):
        active.set(Trace(facts={"tenant": tenant}))
        return await on_thread(work)

    for _ in range(20):
        flood = asyncio.create_task(run("flood", lambda: (started.append(1), release.wait(30))))
        await asyncio.sleep(0.002)
        flood.cancel()
    assert await run("other", lambda: current_trace().tenant) == "other"
    assert eventually(lambda: len(started)) <= 4
    release.set()


@pytest.fixture
async def schemas(monkeypatch):
    monkeypatch.setattr(check_process, "COMMAND", [sys.executable, "-c", OBEDIENT])
    monkeypatch.setattr(checker, "QUICK_SECONDS", 30)
    schemas = checker.SchemaChecker()
    yield schemas
    await schemas.close()


async def test_a_flood_of_slow_schemas_holds_up_and_crowds_out_only_its_own_tenant(schemas):
    rules = [{"tools[0]": f"time.sleep({1000 + n})"} for n in range(checker.MAX_PENDING)]
    flood = [asyncio.create_task(schemas.check("flood", each)) for each in rules]
    await asyncio.sleep(0)
    with pytest.raises(OverloadedError):
        await schemas.check("flood", {"tools[0]": "pass"})
    await schemas.check("other", {"tools[0]": "pass"})
    assert not any(each.done() for each in flood)


async def test_each_tenant_has_its_own_memory_of_schemas(schemas, tmp_path):
    rule = (
        f"os.write(os.open({str(tmp_path / 'log')!r}, os.O_CREAT | os.O_RDWR | os.O_APPEND), b'!')"
    )
    for tenant in "aabab":
        await schemas.check(tenant, {"tools[0]": rule})
    assert (tmp_path / "log").read_text() == "!!"


async def test_a_checker_that_dies_does_not_condemn_the_schema(schemas, tmp_path):
    await schemas.check("a", {"tools[0]": "pass"})
    (idle,) = (each for each in psutil.Process().children() if OBEDIENT in each.cmdline())
    idle.kill()
    await schemas.check("a", {"tools[0]": "'another'"})

    cured = tmp_path / "cured"
    rules = {"tools[0]": f"os.path.exists({str(cured)!r}) or os.kill(os.getpid(), 9)"}
    with pytest.raises(GenerationError, match="could not be checked"):
        await schemas.check("a", rules)
    cured.touch()
    await schemas.check("a", rules)


async def test_a_schema_that_exhausts_two_checkers_is_refused(schemas):
    rule = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    with pytest.raises(InvalidRequestError, match="too large to compile"):
        await schemas.check("a", {"tools[0]": rule})
