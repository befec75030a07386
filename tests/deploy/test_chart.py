import base64
import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from briskgate import __version__
from tests.support.compose import Image
from tests.support.programs import require_program
from tests.support.server import ROOT, bearer, text

CHART = ROOT / "deploy/helm/briskgate"
CUSTOM_KINDS = {"ServiceMonitor", "PrometheusRule", "ScaledObject"}
EVERYTHING = {
    "secrets": {"existing": "mine", "keys": "keys", "values": {"BRISKGATE_API_KEY": 'shop:a"b'}},
    "extraEnv": [{"name": "BRISKGATE_LOG_LEVEL", "value": "warning"}],
    "redis": {"bundled": False},
    "gpu": {"count": 2, "runtimeClassName": "nvidia"},
    "modelCache": {"pull": True, "create": True, "storageClass": "nfs"},
    "ingress": {"enabled": True, "host": "chat.example.com", "tlsSecret": "tls"},
    "monitoring": {"serviceMonitor": True, "rules": True, "dashboard": True, "labels": {"a": "b"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    "podAnnotations": {"a": "b"},
}

# kubernetes-validate finds its schemas by calls that Python 3.11 and jsonschema deprecate.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def helm(values, *arguments):
    command = [require_program("helm"), *arguments, CHART, "-n", "prod", "-f", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="chat"):
    done = helm(values, "template", release)
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def by_kind(objects):
    """The first of each."""
    return {each["kind"]: each for each in reversed(objects)}


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_the_chart_lints_and_fits_kubernetes_schemas(values):
    linted = helm(values, "lint", "--strict")
    assert linted.returncode == 0, linted.stdout
    objects = render(values, release="x" * 53)
    assert len(objects) >= 10
    for each in objects:
        assert len(each["metadata"]["name"]) <= (52 if each["kind"] == "StatefulSet" else 63)
        for version in ("1.25", "1.35") if each["kind"] not in CUSTOM_KINDS else ():
            kubernetes_validate.validate(each, version, strict=True)


def test_the_parts_point_at_each_other():
    objects = render(EVERYTHING)
    parts = by_kind(objects)
    pod = parts["Deployment"]["spec"]["template"]
    (container,), name = pod["spec"]["containers"], parts["Deployment"]["metadata"]["name"]
    assert parts["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert (
        parts["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    )
    monitored = parts["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitored == parts["Service"]["metadata"]["labels"]

    scaler = parts["ScaledObject"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == name
    assert "replicas" not in parts["Deployment"]["spec"]  # or each upgrade would undo the scaling
    queued = f'briskgate_num_requests_waiting{{namespace="prod", job="{name}"}}'
    assert queued in scaler["triggers"][0]["metadata"]["query"]

    assert container["image"] == f"briskgate:{__version__}-cuda"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
    claims = [each.get("persistentVolumeClaim") for each in pod["spec"]["volumes"]]
    assert {"claimName": parts["PersistentVolumeClaim"]["metadata"]["name"]} in claims
    (values,) = (each for each in objects if each["metadata"]["name"] == f"{name}-values")
    assert base64.b64decode(values["data"]["BRISKGATE_API_KEY"]) == b'shop:a"b'
    assert pod["spec"]["securityContext"]["runAsUser"] == Image().user
    assert pod["spec"]["enableServiceLinks"] is False

    rules = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())
    assert parts["PrometheusRule"]["spec"] == rules
    (board,) = (each["data"] for each in objects if "briskgate.json" in each.get("data", ()))
    assert json.loads(board["briskgate.json"])["panels"][1]["datasource"]["uid"] == "prometheus"


def test_the_pods_settings_start_a_gateway_that_passes_its_probes(serve, scripted_model, tmp_path):
    config = {"models": [str(scripted_model)], "conversation_ttl": 7776000, "system_prompt": "a: b"}
    values = {"config": config, "secrets": {"values": {"BRISKGATE_API_KEY": "k"}}}
    parts = by_kind(render(values | {"drain": {"graceSeconds": 90}}))
    pod = parts["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(each.split("=") for each in container["args"][1:])
    assert (flags.pop("--host"), flags.pop("--port")) == ("0.0.0.0", "8000")
    assert flags.pop("--config") == f"{container['volumeMounts'][0]['mountPath']}/config.yaml"
    writable = [each["mountPath"] for each in container["volumeMounts"] if "readOnly" not in each]
    assert Image().env["BRISKGATE_DATA_DIR"] in writable
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > delay + int(flags["--grace-seconds"]) > 90

    (tmp_path / "config.yaml").write_text(parts["ConfigMap"]["data"]["config.yaml"])
    env = {
        name: base64.b64decode(value).decode() for name, value in parts["Secret"]["data"].items()
    }
    rest = map("=".join, flags.items())
    server = serve("--config", tmp_path / "config.yaml", *rest, scripted=True, env=env)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert server.chat("hi").status_code == 401
    assert text(server.chat("<recite>", bearer("k"))).startswith("a: b")


def test_prometheus_gets_an_admin_key_unless_the_gateway_is_open(serve, fake, tmp_path):
    monitored = {"monitoring": {"serviceMonitor": True}}
    assert "prometheus" not in json.dumps(by_kind(render(monitored))["ConfigMap"])

    config = {"models": [{"model": "remote", "upstreams": [fake().url]}], "api_key": "shop:k"}
    objects = render(monitored | {"config": config})
    parts = by_kind(objects)
    secrets = {each["metadata"]["name"]: each.get("data") for each in objects}
    pod = parts["Deployment"]["spec"]["template"]["spec"]
    mount = pod["containers"][0]["volumeMounts"][-1]
    (volume,) = (each for each in pod["volumes"] if each["name"] == mount["name"])
    for name, content in secrets[volume["secret"]["secretName"]].items():
        (tmp_path / name).write_bytes(base64.b64decode(content))
    written = parts["ConfigMap"]["data"]["config.yaml"]
    (tmp_path / "config.yaml").write_text(written.replace(mount["mountPath"], str(tmp_path)))
    server = serve("--config", tmp_path / "config.yaml")

    sent = parts["ServiceMonitor"]["spec"]["endpoints"][0]["authorization"]["credentials"]
    key = base64.b64decode(secrets[sent["name"]][sent["key"]]).decode()
    assert 'tenant="shop"' in server.http.get("/metrics", headers=bearer(key)).text


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"redis": {"bundled": False}}, "conversations would be lost"),
        ({"secrets": {"values": {"BRISKGATE_REDIS_URL": "redis://r"}}}, "redis.bundled=false"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"autoscaling": {"enabled": True}}, "autoscaling.prometheusUrl"),
    ],
)
def test_values_that_cannot_work_are_refused(values, words):
    assert words in helm(values, "template", "chat").stderr
