"""Waits are charged to the rank where they began."""

import re

import pytest

from support.sidecar import verdict
from support.waiting import until

pytestmark = pytest.mark.measures_time


def charged(sidecar, ranks):
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    return sidecar.by_rank("caused_wait_seconds_total")


@pytest.mark.parametrize(("program", "size"), [("one_slow_rank", 3), ("spreads", 4), ("ddp_buckets", 2)])
def test_a_delay_of_30_ms_a_step_is_charged_to_its_rank_within_20_percent(sidecar, start, program, size):
    ranks = start(f"timing.{program}", size=size).reach("hundred")
    caused, delay = charged(sidecar, ranks), ranks.result(1)["delay"]
    assert caused.pop(1) == pytest.approx(delay, rel=0.2)
    assert max(caused.values()) < 0.2 * delay
    waited = sidecar.by_rank("waited_seconds_total")
    assert waited[0] == pytest.approx(delay, rel=0.2) and waited[1] < 0.2 * delay


def test_a_straggler_is_named_with_its_cost_and_let_go_when_it_stops(sidecar, start):
    ranks = start("timing.spreads", size=4)
    incident = sidecar.incident()
    assert (verdict(incident), incident["severity"]) == (("straggler", [1], []), "warning")
    assert incident["opened_at"] - sidecar.jobs()[0]["started_at"] < 30
    (delay_ms,) = re.findall(r"by (\d+) ms", incident["summary"])  # the headline is to give the cost
    assert 24 <= int(delay_ms) <= 36 and "% of the job's time" in incident["summary"]
    ranks.allow("recovery")
    assert sidecar.incident(lambda found: not found["open"])["close_reason"] == "job_moved_on"


def test_ranks_that_take_turns_show_in_the_metrics_and_are_not_accused(sidecar, start):
    ranks = start("timing.takes_turns")
    until(lambda: sidecar.by_rank("last_finished_sequence").get(0, 0) > 160, "a window's worth of steps")
    caused = charged(sidecar, ranks)
    assert caused == {rank: pytest.approx(ranks.result(rank)["delay"], rel=0.3) for rank in range(3)}
    assert sidecar.incidents() == []
