import re
from pathlib import Path

import pytest

from briskgate.settings import Settings
from tests.support.compose import Image, compose_config
from tests.support.server import ROOT


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """From a folder with no .env of the developer's."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("deploy", "grafana"):
        (folder / name).symlink_to(ROOT / name)
    return compose_config(folder=folder)["services"]


def test_images_are_pinned_and_every_service_has_a_health_check(services):
    images = [each["image"] for each in services.values() if "build" not in each]
    images += [base for base in Image().bases if base != "base"]
    assert len(images) == 6
    assert all(re.search(r":v?\d+\.\d+\.\d+", image) for image in images)
    assert [name for name, each in services.items() if "healthcheck" not in each] == ["gateway"]
    assert "/ready" in Image().health_check[-1]


def test_ports_are_on_loopback_and_redis_has_none(services):
    published = {
        name: [(port["host_ip"], port["published"], port["target"]) for port in each["ports"]]
        for name, each in services.items()
        if "ports" in each
    }
    ports = {"gateway": 8000, "prometheus": 9090, "grafana": 3000}
    assert published == {name: [("127.0.0.1", str(port), port)] for name, port in ports.items()}
    assert services["gateway"]["environment"]["BRISKGATE_HOST"] == "0.0.0.0"
    assert Image().env["BRISKGATE_HOST"] == "0.0.0.0"


def test_every_mounted_or_copied_path_exists(services):
    mounts = [volume for each in services.values() for volume in each.get("volumes", ())]
    bound = [volume for volume in mounts if volume["type"] == "bind"]
    assert [Path(each["source"]).is_dir() and each["read_only"] for each in bound] == [True] * 3

    dockerfile = (ROOT / services["gateway"]["build"]["dockerfile"]).read_text()
    copied = " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE)).split()
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(set(copied)) == sorted(allowed)
    assert all((ROOT / name).exists() for name in copied)


def test_what_the_gateway_writes_is_on_volumes_that_its_user_owns(services):
    image, targets = Image(), [each["target"] for each in services["gateway"]["volumes"]]
    assert image.user != 0
    assert image.owners == dict.fromkeys(targets, image.user)
    for name in ("HF_HOME", "BRISKGATE_CACHE_DIR", "BRISKGATE_DATA_DIR"):
        assert any(Path(image.env[name]).is_relative_to(target) for target in targets)


def test_docker_waits_longer_than_replies_may_take(services):
    waited = int(services["gateway"]["stop_grace_period"].removesuffix("s"))
    assert waited >= Settings.model_fields["grace_seconds"].default + 10


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_settings_come_from_a_dotenv_file(tmp_path, start, end):
    lines = ["BRISKGATE_API_KEY=shop:k", "BRISKGATE_WORKERS=2", "BRISKGATE_PORT=8123", ""]
    (tmp_path / ".env").write_bytes((start + end.join(lines)).encode())
    gateway = compose_config(folder=tmp_path, env={"BRISKGATE_MODEL": "m"})["services"]["gateway"]
    given = [
        gateway["environment"][f"BRISKGATE_{n}"] for n in ("API_KEY", "WORKERS", "MODEL", "PORT")
    ]
    assert given == ["shop:k", "2", "m", "8000"]
    assert gateway["ports"][0]["published"] == "8123"


def test_the_cuda_override_swaps_torch_and_asks_for_the_gpus(tmp_path):
    gateway = compose_config("deploy/compose.cuda.yml", folder=tmp_path)["services"]["gateway"]
    assert f" AS {gateway['build']['target']}\n" in (ROOT / "deploy/Dockerfile").read_text()
    assert gateway["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert gateway["environment"]["BRISKGATE_DEVICE"] == "cuda"
