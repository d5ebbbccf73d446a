"""The sidecar health dashboard: whether the watcher itself keeps up, and what it costs."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard

from generator import panels
from generator.panels import TO_SIDECAR, Panel, lines, number, ranking
from generator.promql import with_sidecar_host

_INFO = 'rankwatch_sidecar_info{host=~"$host"}'


def build() -> Dashboard:
    return panels.board(
        "sidecar health",
        "The sidecars themselves: load, cost, and what they lose or refuse.",
        [panels.variable("host", "Host", "rankwatch_sidecar_info")],
        {"Now": _now(), "Load and losses": _load()},
    )


def _on_hosts(expression: str) -> str:
    return with_sidecar_host(expression, f"max by (instance, host) ({_INFO})")


def _now() -> list[Panel]:
    troubles = (
        (
            "Cannot save",
            "Sidecars that cannot write to their state folder.",
            "1 - rankwatch_sidecar_store_healthy",
        ),
        (
            "Check errors",
            "Checks that ended in an internal error in the range. The sidecar's log has the traceback.",
            "round(increase(rankwatch_sidecar_check_errors_total[$__range]))",
        ),
        (
            "Refusals",
            "Relays turned away in the range, for a malformed message or a limit.",
            "round(increase(rankwatch_sidecar_refusals_total[$__range]))",
        ),
    )
    connected = "rankwatch_sidecar_connected_ranks"
    return [
        number("Sidecars", "Sidecars that answered their last scrape.", f"count({_INFO})"),
        number("Connected ranks", "Relays that are connected.", f"sum({_on_hosts(connected)})"),
        number(
            "Down",
            "Sidecars that answered within the range, and failed their last scrape.",
            f"count(up == 0 and on (job, instance) last_over_time({_INFO}[$__range])) or vector(0)",
            alarm=True,
        ),
        *(number(title, text, f"sum({_on_hosts(query)})", alarm=True) for title, text, query in troubles),
        ranking(
            "Sidecars by load",
            "The busiest sidecars, with their releases. The address links to the sidecar's page.",
            f"{connected} * on (instance) group_left (host, version) {_INFO}",
            ["host", "version", "instance"],
            "ranks",
            "none",
            [TO_SIDECAR],
            24,
        ),
    ]


def _load() -> list[Panel]:
    rates = (
        ("Events", "Events taken in.", "sidecar_events_total", "cps"),
        ("Dropped events", "Events overwritten before the sidecar got them.", "dropped_events_total", "cps"),
        (
            "CPU",
            "100% is one core, which is all that a sidecar can use.",
            "sidecar_cpu_seconds_total",
            "percentunit",
        ),
        ("Checks", "The share of time spent in the checks.", "sidecar_check_seconds_total", "percentunit"),
    )
    gauges = (
        ("Memory", "Resident memory.", "rankwatch_sidecar_resident_memory_bytes", "bytes"),
        ("Scrape time", "How long /metrics takes to answer.", "scrape_duration_seconds", "s"),
    )
    charts = [
        *(
            (title, text, f"rate(rankwatch_{name}[$__rate_interval])", unit)
            for title, text, name, unit in rates
        ),
        *gauges,
    ]
    return [
        lines(
            title, f"{text} The ten highest hosts.", f"sum by (host) ({_on_hosts(query)})", "{{host}}", unit
        )
        for title, text, query, unit in charts
    ]
