"""Telemetry's own CPU time: a gateway as shipped against one with its telemetry cut out, both on
the tests' scripted runner. `python -m benchmarks.telemetry [SERVE FLAGS FOR THE FIRST]`"""

import importlib
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.servers import Replica, serve

SCRIPTED = "tests.support.scripted"
ROUNDS, SHORT_REPLIES, LONG_REPLY = 40, 100, 500


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A step of 1 ms gives each token a wake of the gateway to itself, which is the worst case.
        importlib.import_module(SCRIPTED).write_model(Path(folder), step_seconds=0.001)
        with (
            serve("--model", folder, *sys.argv[1:], program=[SCRIPTED]) as whole,
            serve("--model", folder, program=["benchmarks.telemetry"]) as bare,
        ):
            short = compare([whole, bare], SHORT_REPLIES, tokens=1)
            long = compare([whole, bare], 1, LONG_REPLY)
    per_token = [(each - base) / (LONG_REPLY - 1) for each, base in zip(long, short, strict=True)]
    for name, (with_it, without) in (("request", short), ("token", per_token)):
        print(
            f"Per {name}: {with_it * 1e6:.0f} us with telemetry and {without * 1e6:.0f} without, "
            f"so {(with_it - without) * 1e6:.1f} us"
        )


def compare(servers: list[Replica], requests: int, tokens: int) -> list[float]:
    """Each one's CPU seconds per request, over alternating rounds."""

    def one_round(server: Replica) -> float:
        before = server.cpu_seconds()
        for _ in range(requests):
            server.chat("hi", min_tokens=tokens, max_tokens=tokens)
        return server.cpu_seconds() - before

    _, *rounds = (list(map(one_round, servers)) for _ in range(1 + ROUNDS))
    return [sum(each) / ROUNDS / requests for each in zip(*rounds, strict=True)]


def serve_without_telemetry() -> None:
    def nothing(*_: object) -> None: ...

    async def no_task(*_: object) -> None: ...

    for name, stand_in in {
        "briskgate.api.observer.Observer.__call__": lambda self, *call: self._app(*call),
        "briskgate.telemetry.metrics.Metrics.watch_event_loop": no_task,
        "briskgate.gateway.models.running.RunningGenerations._count": nothing,
        "briskgate.telemetry.series.Buckets.observe": nothing,
        **{
            f"briskgate.telemetry.trace.Timed.{name}": nothing for name in ("__enter__", "__exit__")
        },
        **{
            f"briskgate.gateway.watchers.Meter.{name}": nothing
            for name in ("__init__", "on_token", "end")
        },
    }.items():
        patch(name, stand_in).start()
    runpy.run_module(SCRIPTED, run_name="__main__")


if __name__ == "__main__":
    serve_without_telemetry() if sys.argv[1:2] == ["serve"] else main()
