"""Redis and nginx, as processes of a benchmark's own."""

import contextlib
import itertools
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

NGINX_CONFIG = """
daemon off; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream briskgate {{ {servers} }}
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://briskgate; {options} }} }}
}}
"""
# A replica that is loading or stopping answers 503, before it has done anything.
RETRY = "proxy_next_upstream error http_503 non_idempotent;"
PORTS = range(10_000, 32_000)

_turns = itertools.count(os.getpid() * 997)  # processes that start together count far apart


def free_port() -> int:
    """From below the ephemeral range, or any connection could take it before its server starts."""
    for port in (PORTS[next(_turns) % len(PORTS)] for _ in PORTS):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"no port in {PORTS} is free")


class Redis:
    """It syncs every write to disk."""

    def __init__(self, folder: str) -> None:
        self._folder, self._port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self._port}"
        self._start()

    def restart(self) -> None:
        self.kill()
        time.sleep(1)
        self._start()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        options = f"--bind 127.0.0.1 --port {self._port} --appendonly yes --appendfsync always"
        command = ["redis-server", *options.split(), "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        _wait_for(self._port, self._process)


@contextlib.contextmanager
def redis_server() -> Iterator[Redis]:
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder)
        try:
            yield redis
        finally:
            redis.kill()


@contextlib.contextmanager
def nginx(ports: list[int], options: str = RETRY, program: str = "nginx") -> Iterator[int]:
    servers, port = (
        " ".join(f"server 127.0.0.1:{each} fail_timeout=1s;" for each in ports),
        free_port(),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf").write_text(
            NGINX_CONFIG.format(servers=servers, port=port, options=options)
        )
        with subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", "conf"]) as process:
            try:
                _wait_for(port, process)
                yield port
            finally:
                process.terminate()


def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"{process.args!r} did not start")
