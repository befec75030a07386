"""The compose file and the Dockerfile as Docker reads them, and their programs run natively."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from dockerfile_parse import DockerfileParser

from benchmarks.programs import free_port
from tests.support.programs import require_program
from tests.support.server import ROOT

PORTS = {"gateway": 8000, "redis": 6379, "cache": 6379, "prometheus": 9090}


def compose_config(*files, folder=ROOT, env=None):
    docker = shutil.which("docker")
    has_plugin = docker and not subprocess.run([docker, "compose"], capture_output=True).returncode
    command = [docker, "compose"] if has_plugin else [require_program("docker-compose")]
    for name in ("docker-compose.yml", *files):
        command += ["-f", ROOT / name]
    command += ["--project-directory", folder, "config", "--format", "json"]
    clean = {name: os.environ[name] for name in ("PATH", "HOME")}
    return json.loads(subprocess.check_output(command, env=clean | (env or {})))


class Image:
    """The Dockerfile's last stage, with the one that it starts from."""

    def __init__(self):
        with (ROOT / "deploy/Dockerfile").open("rb") as file:
            parsed = DockerfileParser(fileobj=file)
            steps = [(step["instruction"], step["value"]) for step in parsed.structure]
            self.bases = parsed.parent_images
        _, base, other, last = (at for at, (name, _) in enumerate(steps) if name == "FROM")
        steps = steps[base:other] + steps[last:]
        pairs = (pair for name, value in steps if name == "ENV" for pair in value.split())
        self.env = dict(pair.split("=") for pair in pairs if not pair.startswith("PATH="))
        last = dict(steps)
        self.user = int(last["USER"])
        self.entrypoint, self.arguments = json.loads(last["ENTRYPOINT"]), json.loads(last["CMD"])
        self.health_check = json.loads(last["HEALTHCHECK"].partition(" CMD ")[2])
        commands = "&&".join(value for name, value in steps if name == "RUN").split("&&")
        install = next(command.split() for command in commands if "install -d" in command)
        owner = int(install[install.index("-o") + 1])
        self.owners = {word: owner for word in install if word.startswith("/")}


class NativeStack:
    """Each service gets a folder for its root and a free port on loopback. Under root, each runs
    as the image's user, who may read anything, so as to reach this Python, and write only its
    own volumes."""

    def __init__(self, folder, services):
        self.folder, self.services, self.image = folder, services, Image()
        self.ports = {name: free_port() for name in PORTS}
        self.processes = {}

    def url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def seed(self, name, path, folder):
        """Copies a folder into a volume, as if an earlier start had made it."""
        shutil.copytree(folder, self.folder / name / path)

    def start(self, name):
        service, root = self.services[name], self.folder / name
        root.mkdir(exist_ok=True)
        for volume in service.get("volumes", ()):
            target = root / volume["target"][1:]
            target.mkdir(parents=True, exist_ok=True)
            if volume["type"] == "bind":
                for source in Path(volume["source"]).iterdir():
                    text = self._on_loopback(source.read_text())
                    (target / source.name).write_text(text.replace("_file: /", f"_file: {root}/"))
            elif os.geteuid() == 0 and (name != "gateway" or volume["target"] in self.image.owners):
                for path in (target, *target.rglob("*")):
                    os.chown(path, self.image.owners.get(volume["target"], self.image.user), -1)
        command = service.get("command") or self.image.entrypoint + self.image.arguments
        if name == "prometheus":
            command = [word.replace("$$", "$") for word in service["entrypoint"]] + command
        elif name != "gateway":
            command = [*command, "--bind", "127.0.0.1"]
        with (root / "log").open("w") as log:
            self.processes[name] = self._spawn(name, command, stdout=log, stderr=log)

    def is_healthy(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        if name == "gateway":
            command = self.image.health_check
        else:
            kind, *command = self.services[name]["healthcheck"]["test"]
            command = ["sh", "-c", *command] if kind == "CMD-SHELL" else command
        return self._spawn(name, command, stderr=subprocess.DEVNULL).wait() == 0

    def close(self):
        for process in reversed(self.processes.values()):
            process.terminate()
            process.wait(60)

    def _spawn(self, name, command, **options):
        root, service = self.folder / name, self.services[name]

        def native(text):
            for volume in service.get("volumes", ()):
                flag, equals, path = text.rpartition("=")
                if path.startswith(volume["target"]):
                    return f"{flag}{equals}{root}{path}"
            text = self._on_loopback(text).replace("0.0.0.0", "127.0.0.1")
            is_foreign = text.startswith(("/", "redis://"))
            return text if is_foreign else text.replace(str(PORTS[name]), str(self.ports[name]))

        env = (self.image.env if name == "gateway" else {}) | service.get("environment", {})
        env = {key: native(value) for key, value in env.items() if value is not None}
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(root)}
        env["PYTHONPATH"] = str(ROOT / "app")
        command = list(map(native, command))
        if os.geteuid() == 0:
            user, reading = self.image.user, "+dac_read_search"
            drop = f"setpriv --reuid {user} --regid {user} --clear-groups"
            command = shlex.split(f"{drop} --inh-caps {reading} --ambient-caps {reading}") + command
        return subprocess.Popen(command, env=env, cwd=root, **options)

    def _on_loopback(self, text):
        for name, port in PORTS.items():
            text = text.replace(f"{name}:{port}", f"127.0.0.1:{self.ports[name]}")
        return text
