"""The image, built and run by buildah as compose would run it. `make image` runs these."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from briskgate.settings.schema import DEFAULT_MODEL
from tests.support import tiny_models
from tests.support.compose import NativeStack, compose_config
from tests.support.server import CHAT, CLIENT, ROOT, bearer, text, user
from tests.support.waiting import eventually

BASE = os.environ.get("PYTHON_IMAGE")
pytestmark = pytest.mark.skipif(not BASE, reason="run `make image`")
QUESTION = {"messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 12}


def buildah(*arguments):
    command = ["buildah", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def build(*options):
    """Returns a container of the image."""
    file = ROOT / "deploy/Dockerfile"
    buildah("bud", "--build-arg", f"PYTHON_IMAGE={BASE}", *options, "-f", file, "-t", "it", ROOT)
    return buildah("from", "--pull-never", "it")


class ImageStack(NativeStack):
    """The gateway runs in the container, on this machine's loopback. The rest run natively."""

    def __init__(self, folder, services, container):
        super().__init__(folder, services)
        self.container = container
        config = json.loads(buildah("inspect", container))["Docker"]["config"]
        self.image.entrypoint = config["Entrypoint"]
        self.image.arguments = config["Cmd"]
        self.image.health_check = config["Healthcheck"]["Test"][1:]
        for volume in services["gateway"]["volumes"]:  # as Docker fills a new named volume
            (folder / "gateway").mkdir(exist_ok=True)
            inside = buildah("mount", container) + volume["target"]
            subprocess.run(["cp", "-a", inside, folder / "gateway"], check=True)
        self.image.owners = {}

    def gateway(self):
        inside = psutil.Process(self.processes["gateway"].pid).children(recursive=True)
        return next(each for each in inside if each.name() == "briskgate")

    def _spawn(self, name, command, **options):
        if name != "gateway":
            return super()._spawn(name, command, **options)
        service = self.services[name]
        env = {k: self._on_loopback(v) for k, v in service["environment"].items() if v is not None}
        env |= {"BRISKGATE_HOST": "127.0.0.1", "BRISKGATE_PORT": self.ports[name]}
        flags = [f"--env={variable}={value}" for variable, value in env.items()]
        for volume in service["volumes"]:
            flags.append(f"--volume={self.folder}/gateway{volume['target']}:{volume['target']}")
        flags += [f"--cap-drop={each}" for each in service["cap_drop"]]
        return subprocess.Popen(
            ["buildah", "run", *flags, self.container, "--", *command], **options
        )


@contextmanager
def running(folder, container, *variables):
    (folder / "deploy").symlink_to(ROOT / "deploy")
    (folder / ".env").write_text("\n".join(["BRISKGATE_ADMIN_KEY=ops:sk-456", *variables]))
    stack = ImageStack(folder, compose_config(folder=folder)["services"], container)
    try:
        for name in ("redis", "cache", "prometheus", "gateway"):
            stack.start(name)
            eventually(lambda name=name: time.sleep(2) or stack.is_healthy(name), 900)
        with httpx.Client(
            base_url=stack.url("gateway"), headers=bearer("sk-456"), **CLIENT
        ) as http:
            yield stack, http
        stack.gateway().send_signal(signal.SIGTERM)
        stack.processes["gateway"].wait(35)
        assert "Traceback" not in stack.log("gateway")
    finally:
        stack.close()


def test_the_default_image_serves_beside_redis_and_prometheus(tmp_path):
    container = build()
    assert "torch" not in buildah("run", container, "pip", "freeze")
    with running(tmp_path, container) as (stack, http):
        assert "Paris" in text(http.post(CHAT, json=QUESTION | {"conversation": "c"}))
        assert stack.gateway().uids().effective == 10001
        assert http.get("/status").json()["store"] == {"kind": "redis", "healthy": True}
        assert http.get("/playground/main.js").status_code == http.get("/").status_code == 200
        assert http.get("/debug/profile?seconds=0.1&worker=0").text.startswith("<svg")
        query = f"{stack.url('prometheus')}/api/v1/query?query=briskgate_tenant_requests_total>0"
        eventually(lambda: httpx.get(query, **CLIENT).json()["data"]["result"], 60)


def test_with_pull_it_starts_offline_and_compiles_nothing(tmp_path):
    container = build("--build-arg", f"PULL=--model {DEFAULT_MODEL}")
    with running(tmp_path, container, "HF_HUB_OFFLINE=1") as (stack, http):
        assert "Paris" in text(http.post(CHAT, json=QUESTION))
        assert not any(work in stack.log("gateway") for work in ("Compiling", "Packing"))


@pytest.mark.skipif(not os.environ.get("TEST_TORCH_IMAGE"), reason="it downloads 3 GB")
def test_the_torch_image_has_cuda_and_serves_without_a_compiler(tmp_path):
    container = build("--target", "torch")
    root = buildah("mount", container)
    check = (
        "import shutil, torch; from torch._native.common_utils import check_native_jit_disabled; "
        "assert torch.version.cuda and check_native_jit_disabled() and not shutil.which('cc')"
    )
    buildah("run", container, "python", "-c", check)
    tiny_models.write_model(tmp_path / "tiny")
    subprocess.run(["cp", "-r", tmp_path / "tiny", f"{root}/tiny"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", f"{root}/tiny"], check=True)
    with running(tmp_path, container, "BRISKGATE_MODEL=/tiny", "BRISKGATE_DTYPE=bfloat16") as (
        _,
        http,
    ):
        http.post(CHAT, json=QUESTION).raise_for_status()
        assert http.get("/status").json()["workers"][0]["runner"] == "torch"
