import socket
import subprocess

import redis

from benchmarks.programs import free_port
from tests.support.programs import require_program
from tests.support.waiting import eventually


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    def __init__(self, folder, *options):
        require_program("redis-server")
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
