"""The parts that the three dashboards are made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.table import Options as TableOptions

# What keeps a panel readable at any size of job or fleet.
MAX_LINES = 10
MAX_ROWS = 50

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
TAG = "rankwatch"

Panel = stat.Panel | table.Panel | timeseries.Panel
_Panel = TypeVar("_Panel", stat.Panel, table.Panel, timeseries.Panel)


@dataclass(frozen=True)
class Link:
    """Makes a table's column clickable."""

    column: str
    title: str
    url: str


_ROW_JOB = "${__data.fields.training_job:percentencode}"
TO_JOB = Link(
    "training_job",
    "Job dashboard",
    f"/d/rankwatch-job?var-training_job={_ROW_JOB}&${{datasource:queryparam}}&${{__url_time_range}}",
)
TO_EVIDENCE = Link(
    "kind", "Evidence and stacks", f"http://${{__data.fields.instance}}/incidents/latest?job={_ROW_JOB}"
)
TO_SIDECAR = Link("instance", "The sidecar's page", "http://${__data.fields.instance}/")


def board(
    name: str,
    description: str,
    variables: Iterable[dashboard.QueryVariable],
    rows: Mapping[str, Sequence[Panel]],
    annotations: Iterable[dashboard.AnnotationQuery] = (),
) -> model.Dashboard:
    siblings = dashboard.DashboardLink("rankwatch").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    built = (
        dashboard.Dashboard(f"rankwatch / {name}")
        .uid(f"rankwatch-{name.split()[0]}")
        .description(description)
        .tags([TAG])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(siblings.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .annotations(list(annotations))
    )
    for each in variables:
        built.with_variable(each)
    for row_number, (title, panels) in enumerate(rows.items(), 1):
        built.with_row(dashboard.Row(title).id(100 * row_number))
        for number, panel in enumerate(panels, 100 * row_number + 1):
            built.with_panel(panel.id(number))
    whole = built.build()
    for link in whole.links or []:
        # The SDK's default hides it in a menu.
        link.placement = None  # type: ignore[assignment]
    for each_variable in whole.templating.list_val or []:
        # The SDK writes the fields of an interval variable on every kind, which the schema refuses.
        each_variable.auto = each_variable.auto_min = each_variable.auto_count = None
    return whole


def variable(label: str, title: str, series: str, many: bool = True) -> dashboard.QueryVariable:
    built = (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        # Releases of Grafana differ in whether they escape these, and a job chooses its own name.
        .regex(r"""/^[^"'\\]*$/""")
        .allow_custom_value(False)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if many:
        everything = model.VariableOption(text="All", value="$__all")
        built.multi(True).include_all(True).all_value(".*").current(everything)
    return built


def number(title: str, description: str, query: str, unit: str = "short", alarm: bool = False) -> stat.Panel:
    """With `alarm`, it turns red above 0."""
    steps = [model.Threshold(color="green" if alarm else "text")]
    if alarm:
        steps.append(model.Threshold(value=1, color="red"))
    return (
        _described(stat.Panel(), title, description, unit, 4)
        .height(4)
        .with_target(_target(query).instant())
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def lines(
    title: str, description: str, query: str, legend: str, unit: str, width: int = 12
) -> timeseries.Panel:
    """Draws the series with the highest peaks. A plain topk would choose anew at each step, without limit."""
    peaks = f"max_over_time((({query}) > -Inf)[$__range:$__interval] @ end())"
    key = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.TABLE)
    key.placement(styles.LegendPlacement.RIGHT).calcs(["max"]).sort_by("Max").sort_desc(True)
    tooltip = common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI)
    return (
        _described(timeseries.Panel(), title, description, unit, width)
        .with_target(_target(f"({query}) and topk({MAX_LINES}, {peaks})").range().legend_format(legend))
        .max_data_points(300)
        .min(0)
        .fill_opacity(8)
        .legend(key)
        .tooltip(tooltip.sort(styles.SortOrder.DESCENDING))
    )


def ranking(
    title: str,
    description: str,
    query: str,
    columns: Sequence[str],
    value: str,
    unit: str,
    links: Iterable[Link] = (),
    width: int = 12,
) -> table.Panel:
    """One row for each set of the labels in `columns`, with the greatest `value` first."""
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*columns, "Value"])},
        "renameByName": {"Value": value},
    }
    rows = f"topk({MAX_ROWS}, max by ({', '.join(columns)}) ({query}))"
    panel = (
        # The unit is the value's alone: Grafana would otherwise show rank 5 as "5 s".
        _described(table.Panel(), title, description, "string", width)
        .with_target(_target(rows).instant().format(PromQueryFormat.TABLE))
        .max_data_points(300)
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=layout))
        .sort_by([common.TableSortByFieldState().display_name(value).desc(True)])
        .override_by_name(value, [model.DynamicConfigValue("unit", unit)])
    )
    if isinstance(options := panel.build().options, TableOptions):
        options.footer = None  # the SDK still writes it, and Grafana's schema no longer has it
    for link in links:
        target = [{"title": link.title, "url": link.url}]
        panel.override_by_name(link.column, [model.DynamicConfigValue("links", target)])
    return panel


def open_incidents(job: str, width: int) -> table.Panel:
    culprits = f"rankwatch_open_incident_culprit{{{job}}}"
    return ranking(
        "Open incidents",
        "A row for each culprit, without a rank where none can be named. The kind links to the stacks.",
        f"{culprits} or on (instance, training_job, kind) rankwatch_open_incidents{{{job}}}",
        ("training_job", "kind", "severity", "rank", "host", "instance"),
        "incidents",
        "short",
        (TO_JOB, TO_EVIDENCE),
        width,
    )


def hardware_evidence(job: str, width: int) -> table.Panel:
    return ranking(
        "Hardware in incidents",
        "What GPUs and ports reported at the time of the range's incidents. `neither` accuses nobody.",
        f"max_over_time(rankwatch_incident_hardware_event{{{job}}}[$__range])",
        ("training_job", "kind", "host", "rank", "device", "event", "xid", "points_at"),
        "seen",
        "none",
        width=width,
    )


def _described(panel: _Panel, title: str, description: str, unit: str, width: int) -> _Panel:
    return panel.title(title).description(description).datasource(SOURCE).unit(unit).span(width).height(8)


def _target(query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").datasource(SOURCE).expr(query)
