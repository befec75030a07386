"""The dashboard and the rules, as files. test_stack.py runs them."""

import re
import subprocess

import yaml
from prometheus_client.parser import text_string_to_metric_families

from briskgate.telemetry.metrics import Metrics
from grafana.dashboard import PATH, render
from tests.support.compose import compose_config
from tests.support.dashboard import DASHBOARD, PANELS, queries
from tests.support.programs import require_program
from tests.support.server import ROOT


def read_yaml(path):
    return yaml.safe_load((ROOT / path).read_text())


def promtool(*arguments):
    done = subprocess.run([require_program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_file_is_what_the_sdk_builds():
    assert PATH.read_text() == render(), "run make dashboard"


def test_panels_have_units_descriptions_and_places_of_their_own():
    cells = []
    for panel in PANELS.values():
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        x, y, width, height = map(panel["gridPos"].get, "xywh")
        assert x + width <= 24
        cells += [(x + across, y + down) for across in range(width) for down in range(height)]
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])


def test_grafana_on_empty_volumes_has_all_that_the_dashboard_names(tmp_path):
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    (provider,) = read_yaml("grafana/provisioning/dashboards/briskgate.yml")["providers"]
    text = PATH.read_text()
    assert set(re.findall(r'"uid": "(.*)"', text)) == {source["uid"], DASHBOARD["uid"]}
    assert set(re.findall(r"\$\{?\w+", text)) == {"$model", "$__rate_interval", "$__all"}
    assert [each["name"] for each in DASHBOARD["templating"]["list"]] == ["model"]
    scraping = read_yaml("deploy/prometheus/prometheus.yml")["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]

    services = compose_config(folder=tmp_path)["services"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    mounts = {each["target"]: each["source"] for each in services["grafana"]["volumes"]}
    folder = provider["options"]["path"]
    assert mounts[folder] == str(tmp_path / PATH.parent.relative_to(ROOT))
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home == f"{folder}/{PATH.name}"


async def test_the_p95_resolves_2_ms_and_90_s_and_hits_hide_no_misses(tmp_path):
    metrics = Metrics()
    for histogram in (metrics.time_to_first_token, metrics.request_latency):
        histogram.labels("m", "miss").observe(90)
        for _ in range(1000):
            histogram.labels("m", "hit").observe(0.002)
    inputs = []
    for family in text_string_to_metric_families((await metrics.render()).decode()):
        for each in (sample for sample in family.samples if "cache" in sample.labels):
            labels = ",".join(f'{name}="{value}"' for name, value in each.labels.items())
            inputs.append({"series": f"{each.name}{{{labels}}}", "values": f"0+{each.value}x10"})

    def within_a_bucket(query, seconds, labels="{}"):
        expression = f"({query} > {seconds / 1.6} < {seconds * 1.6}) * 0"
        return {
            "expr": expression,
            "eval_time": "10m",
            "exp_samples": [{"labels": labels, "value": 0}],
        }

    (by_cache,) = queries("First token p95 by cache result").values()
    checks = [
        within_a_bucket(queries("Time to first token")["p95"], 90),
        within_a_bucket(queries("Whole reply")["p95"], 90),
        within_a_bucket(by_cache, 90, '{cache="miss"}'),
        within_a_bucket(by_cache, 0.002, '{cache="hit"}'),
    ]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(yaml.dump({"tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_every_alert_is_tested_and_says_what_to_do():
    folder = ROOT / "deploy/prometheus"
    promtool("check", "config", "--syntax-only", folder / "prometheus.yml")  # its key comes later
    promtool("test", "rules", folder / "rules.test.yml")
    alerts = read_yaml(folder / "rules.yml")["groups"][1]["rules"]
    tests = read_yaml(folder / "rules.test.yml")["tests"]
    tested = {check["alertname"] for test in tests for check in test["alert_rule_test"]}
    assert {alert["alert"] for alert in alerts if alert["annotations"]["action"]} == tested
