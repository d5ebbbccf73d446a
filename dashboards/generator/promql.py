"""Expressions that both the rules and the panels use."""

from __future__ import annotations

from collections.abc import Iterable

SIDECAR_HOSTS = "max by (instance, host) (rankwatch_sidecar_info)"
# The gauges that give a healthy reason for a job to stand still.
STANDSTILLS = "expecting", "suspended", "paused", "starting"


def with_rank_host(expression: str, selector: str = "") -> str:
    """Adds `host` to series that have `training_job`, `rank` and `instance`."""
    hosts = f"max by (instance, training_job, rank, host) (rankwatch_rank_info{selector})"
    return f"({expression}) * on (instance, training_job, rank) group_left (host) {hosts}"


def with_sidecar_host(expression: str, hosts: str = SIDECAR_HOSTS) -> str:
    return f"({expression}) * on (instance) group_left (host) {hosts}"


def lag_across_hosts(window: str, selector: str = "") -> str:
    """By how many collectives a rank is short of where the furthest member already was a window ago.

    Comparing present values would blame whichever host was scraped first. The window's minimum, unlike an
    offset, also forgets the run before a restart. `sequence_lag` exists only where numbers are comparable.
    """
    started = f"rankwatch_last_started_sequence{selector}"
    # A series younger than the window has only present values.
    reached = f"min_over_time({started}[{window}]) and {started} offset {window}"
    furthest = f"max by (training_job, group, backend) ({reached})"
    return (
        f"clamp_min({furthest} - on (training_job, group, backend) group_right () {started}, 0)"
        f" and rankwatch_sequence_lag{selector}"
        " and on (instance, training_job) rankwatch_job_running == 1"
    )


def blamed_jobs_by_host(window: str, selector: str = "") -> str:
    """Not by open incidents, which hold waits that go on to end by themselves."""
    blamed = f"max_over_time(rankwatch_fault_culprit{selector}[{window}])"
    return f"count by (host) (count by (host, training_job) ({blamed}))"


def any_state(states: Iterable[str]) -> str:
    """The series of those of a job's gauges that are 1."""
    return " or ".join(f"rankwatch_job_{state} == 1" for state in states)
