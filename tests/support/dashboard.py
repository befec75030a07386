import json

from grafana.dashboard import PATH

DASHBOARD = json.loads(PATH.read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}


def queries(title, model=".*", window="5m"):
    """By legend, as Grafana would send them."""
    return {
        target.get("legendFormat"): target["expr"]
        .replace("$model", model)
        .replace("$__rate_interval", window)
        for target in PANELS[title]["targets"]
    }
