import os
import shutil
import socket
import subprocess

import pytest
import redis

from tests.support.waiting import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    def __init__(self, folder, *options):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        self.folder, self.port, self.options = folder, free_port(), list(map(str, options))
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            command + self.options, cwd=self.folder, stdout=subprocess.DEVNULL
        )
        eventually(lambda: accepts(self.port))

    def call(self, *command):
        with redis.Redis(port=self.port) as client:
            return client.execute_command(*command)

    def stop(self):
        self.process.kill()
        self.process.wait()
