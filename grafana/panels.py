"""The three kinds of panel, built with Grafana's Foundation SDK."""

from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, Threshold, ThresholdsMode
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="briskgate-prometheus")
DASHED_RED = [
    DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"}),
]


def figure(
    title: str, unit: str, text: str, query: str, *, limits: tuple[float, float] | None = None
) -> stat.Panel:
    """The value now. `limits` are where it turns orange, and then red."""
    steps = [Threshold(None, "green" if limits else "text")]
    steps += map(Threshold, limits or (), ("orange", "red"))
    return (
        stat.Panel()
        .title(title)
        .description(text)
        .unit(unit)
        .datasource(SOURCE)
        .with_target(_query(query, "A").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .no_value("idle")
        .span(4)
        .height(4)
    )


def graph(
    title: str, unit: str, text: str, queries: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """`queries` is by legend."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(text)
        .unit(unit)
        .min(0)
        .datasource(SOURCE)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(styles.LegendDisplayMode.LIST)
            .placement(styles.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(styles.TooltipDisplayMode.MULTI)
            .sort(styles.SortOrder.DESCENDING)
        )
        .span(8)
        .height(8)
    )
    for name, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(_query(query, name).range().legend_format(legend))
    if "target" in queries:
        panel.override_by_name("target", DASHED_RED)
    if stacked:
        panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(40)
    return panel


def spread(title: str, text: str, buckets: str) -> heatmap.Panel:
    return (
        heatmap.Panel()
        .title(title)
        .description(text)
        .unit("short")
        .datasource(SOURCE)
        .with_target(
            _query(buckets, "A").range().format(PromQueryFormat.HEATMAP).legend_format("{{le}}")
        )
        .calculate(False)
        .max_data_points(60)
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .color(
            heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
        )
        .span(8)
        .height(8)
    )


def _query(expression: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(name)
