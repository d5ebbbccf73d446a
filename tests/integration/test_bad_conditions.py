"""The sidecar is missing, frozen or killed, and jobs are cancelled."""

import os
import signal
import subprocess

import pytest

from support.evidence import named
from support.sidecar import verdict
from support.waiting import until


def watched_to_the_end(sidecar, ranks):
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == ranks.size, "watching to resume")
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    assert sidecar.by_rank("last_finished_sequence") == {rank: ranks.result(0) for rank in range(ranks.size)}
    assert [len(ranks.warnings(rank)) for rank in range(ranks.size)] == [1] * ranks.size


def burst(ranks):
    """The ranks get through their work although no sidecar takes their events."""
    ranks.allow("burst")
    ranks.reach("done")
    until(lambda: all(ranks.warnings(rank) for rank in range(ranks.size)), "the warnings")


def test_without_a_sidecar_the_job_trains_and_is_watched_once_one_comes(unstarted_sidecar, start):
    ranks = start("healthy.trains_in_bursts")
    burst(ranks)
    assert "no sidecar is listening" in ranks.warnings(0)[0]
    watched_to_the_end(unstarted_sidecar.start(), ranks)
    assert unstarted_sidecar.incidents() == []


def test_a_frozen_sidecar_holds_nothing_up(sidecar, start):
    ranks = start("healthy.trains_in_bursts").reach("burst")
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 3, "all ranks")
    sidecar.process.send_signal(signal.SIGSTOP)
    burst(ranks)
    assert "does not answer" in ranks.warnings(0)[0]
    sidecar.process.send_signal(signal.SIGCONT)
    watched_to_the_end(sidecar, ranks)
    assert sidecar.incidents() == []


def test_a_killed_sidecar_comes_back_with_its_incidents_and_adds_no_false_one(sidecar, start):
    start("faults.wrong_reduction", RANKWATCH_JOB="earlier").succeed()
    stored = sidecar.incident(lambda found: not found["open"])
    ranks = start("healthy.trains_in_bursts").reach("burst")
    until(lambda: len(sidecar.by_rank("last_started_sequence", training_job="train")) == 3, "all ranks")
    sidecar.stop(signal.SIGKILL)
    burst(ranks)
    watched_to_the_end(sidecar.start(), ranks)
    assert sidecar.incidents() == [stored]


def test_an_open_incident_is_carried_on_by_a_restarted_sidecar(sidecar, start):
    ranks = start("faults.late")
    before = sidecar.incident()
    sidecar.stop()
    after = sidecar.start().incident(lambda found: found["updated_at"] > before["updated_at"] + 1)
    assert (after["id"], after["open"], verdict(after)) == (before["id"], True, ("absent", [1], []))
    ranks.allow("late")
    assert sidecar.incident(lambda found: not found["open"])["id"] == before["id"]


def test_overwritten_events_are_counted_and_accuse_nobody(unstarted_sidecar, start):
    ranks = start("healthy.overflows_its_ring", size=2)
    burst(ranks)
    sidecar = unstarted_sidecar.start()
    until(lambda: sidecar.by_rank("last_started_sequence", group="0").get(1, 0) > 10, "watching to resume")
    ranks.allow("end")
    ranks.succeed()
    assert "events were dropped" in sidecar.ended_jobs()[0]["blind_spots"][0]
    assert all(dropped > 2_000 for dropped in sidecar.by_rank("dropped_events_total").values())
    assert sidecar.by_rank("last_started_sequence", group="1") == {0: 34_000} and sidecar.incidents() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_whole_job_blames_nobody(sidecar, start, number):
    ranks = start("healthy.trains", size=4)
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 4, "all ranks")
    ranks.signal(number)
    assert 0 not in ranks.wait()
    sidecar.ended_jobs()
    assert sidecar.incidents() == []


@pytest.mark.parametrize("way", ["running", "closed", "closed_own_handler", "open_own_handler"])
@pytest.mark.parametrize("signalled", [[0, 1, 2], [0]])
def test_a_trainer_that_has_used_asyncio_is_heard_to_be_told_to_stop(
    unstarted_sidecar, start, way, signalled
):
    sidecar = unstarted_sidecar.start(stall_after="10m")
    ranks = start("healthy.has_used_asyncio", ASYNCIO=way).reach("ready")
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 3, "all ranks")
    ranks.signal(signal.SIGTERM, signalled[::-1])
    assert 0 not in ranks.wait()
    sidecar.ended_jobs()
    told = [(each["culprits"], "told to stop" in named(each)["departure"]) for each in sidecar.incidents()]
    assert told == ([([0], True)] if signalled == [0] else []), sidecar.incidents()


def states(sidecar):
    return [rank["state"] for rank in sidecar.jobs()[0]["ranks"]]


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(
    ("program", "number"),
    [
        ("exits_when_told", signal.SIGINT),
        ("exits_when_told", signal.SIGTERM),
        ("idles", signal.SIGTERM),
        ("idles", signal.SIGKILL),
    ],
)
def test_a_signal_that_the_relays_read_late_blames_nobody(
    unstarted_sidecar, start, program, number, one_by_one
):
    sidecar = unstarted_sidecar.start(stall_after="10m")
    ranks = start(f"healthy.{program}").reach("ready")
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 3, "all ranks")
    relays = sorted(ranks.relays(), key=lambda relay: relay.environ()["RANK"])
    try:
        for relay in relays:
            relay.suspend()
        ranks.signal(number)
        assert 0 not in ranks.wait()
        until(lambda: set(states(sidecar)) == {"silent"}, "the silence")
        while one_by_one and len(relays) > 1:
            relays.pop(0).resume()
            until(lambda: states(sidecar).count("silent") == len(relays), "the relay's last words")
            with pytest.raises(AssertionError, match="gave up"):
                until(sidecar.incidents, "an incident that must not come", seconds=0.6)
    finally:
        for relay in relays:
            relay.resume()
    sidecar.ended_jobs()
    assert sidecar.incidents() == []


def test_a_relay_that_nobody_has_reaped_counts_as_ended():
    from rankwatch.hooks.ring.poller import has_ended

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert not has_ended(process.pid)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert has_ended(process.pid)
    assert has_ended(process.pid)


def test_a_killed_relay_costs_one_warning_and_accuses_nobody(sidecar, start):
    ranks = start("healthy.trains")
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 3, "all ranks")
    next(relay for relay in ranks.relays() if relay.environ()["RANK"] == "1").kill()
    assert verdict(sidecar.incident()) == ("unreachable", [], [])
    assert sidecar.jobs()[0]["ranks"][1]["state"] == "silent"
    ranks.allow("end")
    ranks.succeed()
    assert len(ranks.warnings(1)) == 1 and len(sidecar.incidents()) == 1


@pytest.mark.parametrize(
    ("program", "result"),
    [("dumps_its_stack_at_sigterm", [[True], True]), ("handles_sigterm_in_c", 0), ("is_frozen", False)],
)
def test_the_job_gets_what_it_gets_bare(sidecar, start, program, result):
    for switch in "01":
        assert start(f"hooked.{program}", size=1, RANKWATCH=switch).succeed().result(0) == result


def test_the_relay_holds_none_of_the_jobs_files(sidecar, start):
    ranks = start("hooked.closes_an_inheritable_pipe", size=1)
    until(sidecar.jobs, "the relay")
    ranks.allow("watched")
    assert ranks.succeed().result(0) is True
