"""Real ranks with real faults, and a real sidecar."""

import json

import pytest

from support.evidence import call_of, named, waits
from support.ranks import PTRACE_DENIED
from support.sidecar import verdict
from support.waiting import until


def calls(incident):
    return [f"{call['op']} {call['arguments']}" for call in (call_of(incident, 1), call_of(incident, 0))]


def departure(incident):
    return named(incident)["departure"]


def headline(incident):
    return incident["summary"]


USUAL = "all_reduce float32[8] op=sum"


@pytest.mark.parametrize(
    ("program", "kind", "fact", "holds"),
    [
        ("broadcasts", "mismatch", calls, ["broadcast int64[1] root=0", USUAL]),
        ("sends_too_much", "mismatch", calls, ["all_reduce float32[5000] op=sum"]),
        ("wrong_reduction", "mismatch", calls, ["all_reduce float32[8] op=max", USUAL]),
        ("other_members", "mismatch", calls, ["new_group ranks=[1-2]"]),
        ("sigkill", "exited", departure, []),
        ("sigabrt", "exited", departure, []),
        ("raises", "exited", headline, ["Rank 1 raised ValueError: bad batch ?[31m<b>7</b>"]),
        ("exits_early", "exited", departure, ["exited"]),
        ("destroys_one_group", "exited", headline, ["Rank 1 destroyed group 1"]),
        ("reorders_groups", "deadlock", waits, [([1], [0, 2], "all_reduce", "2")]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rank_and_the_cause_are_named(sidecar, start, program, kind, fact, holds):
    ranks = start(f"faults.{program}")
    incident = sidecar.incident(lambda found: found["culprits"] and found["kind"] == kind)
    assert verdict(incident) == (kind, [1], [])
    assert fact(incident) and all(each in fact(incident) for each in holds), fact(incident)
    assert named(incident)["placement"]["pid"] == ranks.pids[1]
    ranks.close()
    sidecar.ended_jobs()
    assert verdict(sidecar.incident()) == (kind, [1], [])
    blamed = [line for line in sidecar.log.splitlines() if incident["id"] in line]
    assert blamed and all("ank 1" in line for line in blamed)


@pytest.mark.parametrize(
    ("program", "activity", "function"),
    [
        ("absent", "is idle at kit.py", "_keep_a_secret"),
        ("loads", "is waiting for its DataLoader", "_try_get_data"),
        ("holds_the_gil", "is blocked in native code that holds the GIL", "_hold_the_gil"),
        ("stopped", "is stopped", "program"),
        ("collects", "is collecting garbage", "_collect_for_ever"),
        ("compiles", "is compiling", "_compile_for_ever"),
        (
            "hangs_in_clean_up",
            "is tearing down after an exception (KeyError: 'lost shard')",
            "_hang_in_clean_up",
        ),
    ],
)
def test_an_absent_rank_is_shown_with_what_it_is_doing(sidecar, start, program, activity, function):
    ranks = start(f"faults.{program}")
    incident = sidecar.incident()
    assert verdict(incident) == ("absent", [1], [])
    culprit, waiter = incident["evidence"]["ranks"]
    assert activity in culprit["activity"] and activity in incident["summary"]
    assert (culprit["placement"]["pid"], culprit["inspection"]["stack_source"]) == (ranks.pids[1], "py-spy")
    main_thread = culprit["inspection"]["threads"][0]
    assert "threads.py" not in json.dumps(culprit["inspection"]["threads"])
    assert function in [frame["function"] for frame in main_thread["frames"]]
    assert (waiter["role"], waiter["inspection"]["threads"][0]["name"]) == ("waiting", "MainThread")
    assert "hunter2" not in json.dumps(incident)


def test_a_rank_that_never_joins_is_found_by_a_siblings_relay(sidecar, start):
    ranks = start("faults.never_joins", FRESH_INTERPRETER="1")
    incident = sidecar.incident()
    assert (verdict(incident), incident["evidence"]["position"]) == (
        ("absent", [1], []),
        "init_process_group",
    )
    culprit = incident["evidence"]["ranks"][0]
    assert culprit["placement"]["pid"] == ranks.pids[1]
    assert culprit["inspection"]["threads"][0]["frames"][1]["function"] == "never_joins"


def test_where_ptrace_is_denied_the_trainer_gives_its_own_stacks(sidecar, start):
    start("faults.absent", **PTRACE_DENIED)
    inspection = sidecar.incident()["evidence"]["ranks"][0]["inspection"]
    assert inspection["stack_source"] == "trainer" and "ptrace is denied" in inspection["stack_problem"]
    assert inspection["threads"][0]["frames"][1]["function"] == "_keep_a_secret"
    assert [thread["name"] for thread in inspection["threads"]] == ["MainThread"]
    assert inspection["threads"][0]["frames"][0]["source"] == "time.sleep(600)"


def test_the_incident_closes_when_the_rank_arrives(sidecar, start):
    ranks = start("faults.late")
    assert (sidecar.incident()["open"], sidecar.incident()["severity"]) == (True, "warning")
    assert sidecar.by_rank("open_incident_culprit", kind="absent") == {1: 1}
    assert sidecar.by_rank("sequence_lag") == {0: 0, 1: 1, 2: 0}
    assert sidecar.by_rank("oldest_pending_seconds")[0] >= 2
    ranks.allow("late")
    assert sidecar.incident(lambda found: not found["open"])["close_reason"] == "job_moved_on"
    assert sidecar.samples("open_incidents") == []


def test_timeouts_are_evidence_against_the_rank_that_did_not_come(sidecar, start):
    start("faults.times_out")
    incident = sidecar.incident(
        lambda found: [c for c in found["evidence"]["consequences"] if c["code"] == "timeout"]
    )
    assert (verdict(incident), incident["severity"]) == (("absent", [1], []), "critical")
    assert 1 in sidecar.by_rank("failures_total", code="timeout").values()


def test_only_the_rank_where_the_wait_began_is_named(sidecar, start):
    start("faults.spreads", size=4)
    incident = sidecar.incident(lambda found: len(found["waiting"]) == 3)
    assert verdict(incident) == ("absent", [1], [])
    assert waits(incident)[0] == ([2], [0], "all_reduce", "3")


@pytest.mark.parametrize(
    ("program", "expected"),
    [("wrong_tag", ("deadlock", [], [0, 1])), ("wrong_splits", ("mismatch", [], [1, 2]))],
)
def test_where_nothing_tells_the_sides_apart_they_are_suspects(sidecar, start, program, expected):
    start(f"faults.{program}")
    assert verdict(sidecar.incident()) == expected


def test_the_step_at_which_a_rank_fell_out_of_line_is_shown(sidecar, start):
    start("faults.skips_a_step")
    incident = sidecar.incident(lambda found: found["culprits"])
    assert verdict(incident) == ("mismatch", [1], [])
    assert (
        "Rank 1 is 1 optimizer step ahead of ranks 0,2, since collective 10"
        in incident["evidence"]["partings"][0]["text"]
    )


def test_jobs_are_judged_apart(sidecar, start):
    healthy = start("healthy.trains", size=2).reach("warm")
    until(sidecar.jobs, "the first job")
    start("faults.raises")
    assert (sidecar.incident()["job"], sidecar.incident()["culprits"]) == ("train-2", [1])
    healthy.allow("end")
    healthy.succeed()
    assert [job["name"] for job in sidecar.ended_jobs()] == ["train", "train-2"]
    assert len(sidecar.incidents()) == 1
