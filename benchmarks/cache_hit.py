"""The time of a response-cache hit against that of /health, in turn on one connection."""

import argparse
import http.client
import json
import statistics
import time

ROUNDS = 2000
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]


def measure(port: int, *, stream: bool) -> tuple[float, float]:
    """Median seconds for /health and for a hit."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = json.dumps({"messages": MESSAGES, "max_tokens": 64, "temperature": 0, "stream": stream})

    def timed(method: str, path: str, body: bytes | None = None) -> tuple[float, str | None]:
        start = time.perf_counter()
        connection.request(method, path, body)
        response = connection.getresponse()
        response.read()
        return time.perf_counter() - start, response.getheader("X-Cache")

    health, hits = [], []
    timed("POST", "/v1/chat/completions", body.encode())
    for _ in range(ROUNDS):
        health.append(timed("GET", "/health")[0])
        seconds, result = timed("POST", "/v1/chat/completions", body.encode())
        if result != "HIT":
            raise SystemExit(f"expected a hit, and X-Cache was {result}")
        hits.append(seconds)
    return statistics.median(health), statistics.median(hits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="of a running Briskgate")
    port = parser.parse_args().port
    for stream in (False, True):
        health, hit = measure(port, stream=stream)
        print(
            f"{stream=}: /health {health * 1e3:.2f} ms, hit {hit * 1e3:.2f} ms, {hit / health:.1f}x"
        )
