import socket
import subprocess

import redis

from benchmarks.programs import free_port
from tests.support.programs import require_program
from tests.support.waiting import eventually

SLOTS = 16384
QUICK_SYNC = ("--repl-diskless-sync-delay", 0)


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    def __init__(self, folder, *options, config=()):
        require_program("redis-server")
        self.config = list(config)
        self.folder, self.port, self.options = folder, free_port(), list(map(str, options))
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        command = ["redis-server", *self.config, "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", "", "--dbfilename", f"{self.port}.rdb"]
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


def start_cluster(start, count, *, replicas=False):
    """Returns the primaries, and then any replicas in the same order."""
    buses = [free_port() for _ in range(count * (1 + replicas))]
    options = ("--cluster-enabled", "yes", *QUICK_SYNC, "--cluster-config-file")
    nodes = [start(*options, f"{bus}.conf", "--cluster-port", bus) for bus in buses]
    for n, node in enumerate(nodes):
        if n < count:
            node.call("CLUSTER", "ADDSLOTSRANGE", n * SLOTS // count, (n + 1) * SLOTS // count - 1)
        for other, bus in zip(nodes[:n], buses, strict=False):
            node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
    eventually(lambda: all(n.call("CLUSTER INFO")["cluster_state"] == "ok" for n in nodes))
    for primary, replica in zip(nodes, nodes[count:], strict=False):
        replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
    eventually(lambda: all(map(is_in_sync, nodes[count:])))
    return nodes


def start_sentinel(start, primary, *lines):
    """It alone is a quorum, and knows the primary as `chats`."""
    config = primary.folder / f"sentinel{free_port()}.conf"
    watched = f"sentinel monitor chats 127.0.0.1 {primary.port} 1"
    config.write_text(
        "\n".join([watched, "sentinel down-after-milliseconds chats 1000", *lines, ""])
    )
    return start("--sentinel", config=[config])


def is_in_sync(replica):
    return replica.call("INFO", "replication").get("master_link_status") == "up"


def address(kind, *servers, path=""):
    return f"redis+{kind}://{','.join(f'127.0.0.1:{each.port}' for each in servers)}{path}"
