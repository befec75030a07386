"""Five times the load that the server can take, against a latency target."""

import asyncio
import random
import time

from benchmarks.conversations import words
from benchmarks.servers import serve
from benchmarks.soak.client import Result, chat
from briskgate.bench.figures import percentile

TARGET_MS, OVERLOAD, SECONDS = 500, 5, 30


async def run() -> bool:
    def ask(port: int) -> asyncio.Task[Result]:
        return asyncio.create_task(chat(port, words(random.randint(10, 80)), max_tokens=48))

    with serve() as server:
        start = time.perf_counter()
        await asyncio.gather(*(ask(server.port) for _ in range(96)))
        capacity = 96 / (time.perf_counter() - start)
    with serve("--latency-target-ms", str(TARGET_MS)) as server:
        calls, due = [], time.perf_counter()
        for _ in range(int(OVERLOAD * capacity * SECONDS)):
            calls.append(ask(server.port))
            due += random.expovariate(OVERLOAD * capacity)
            await asyncio.sleep(due - time.perf_counter())
        results = await asyncio.gather(*calls)
    admitted = [each.first_token * 1e3 for each in results if each.is_whole]
    refused = [each.seconds * 1e3 for each in results if each.status == 429]
    median, p95 = percentile(admitted, 50), percentile(admitted, 95)
    print(
        f"Capacity {capacity:.1f}/s. Of {len(results)}, {len(admitted)} admitted "
        f"({len(admitted) / SECONDS:.1f}/s), first token p50 {median:.0f} ms and p95 {p95:.0f}; "
        f"{len(refused)} refused, p95 {percentile(refused, 95):.0f} ms"
    )
    return len(admitted) + len(refused) == len(results) and p95 <= TARGET_MS
