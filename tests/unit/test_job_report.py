"""Where a job's time went."""

import json
from random import Random

import pytest

from rankwatch.diagnosis.model.activity import Phase
from rankwatch.diagnosis.timing import timeline
from rankwatch.diagnosis.timing.step_spans import MAX_SPANS, StepSpans
from rankwatch.history import attempts
from rankwatch.history.job_report import find_report, point_of, stories
from rankwatch.history.report_format import ReportError, read_job_report, read_report, write_job_report
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import GetReportRequest
from support.fleet import Fleet
from support.pace import finish, report_of, step, steps
from support.sim import PEER_LOST_TEXT, TIMEOUT_TEXT, Host, Sim


@pytest.fixture(params=["one host", "two hosts"])
def sim(request):
    return Sim(4) if request.param == "one host" else Fleet(4, 2)


def parts(report):
    return {field.name: round(seconds) for field, seconds in report.split.ListFields() if seconds >= 0.5}


def checkpoint(sim, seconds):
    for phase in ("write", ""):
        for relay in sim.relays.values():
            step = {"thread": "MainThread", "operation": "save", "phase": phase}
            relay.batch.checkpoints.add(time_ns=relay.host.stamp(), **step)
        sim.advance(seconds if phase else 0)


def test_each_second_has_one_part(sim):
    checkpoint(steps(sim.advance(5), 50), 3)
    steps(steps(sim, 20), 8, late={3: 0.5})
    step(sim, late={2: 6})
    report = report_of(finish(steps(sim, 21)), with_operations=True)
    assert parts(report) == {"training": 20, "start_up": 5, "checkpoints": 3, "waits": 4, "hangs": 6}
    assert sum(seconds for _, seconds in report.split.ListFields()) == pytest.approx(report.seconds)
    assert (report.steps, report.state, round(report.goodput, 1)) == (100, "finished", 0.5)
    assert (
        report.step_seconds == pytest.approx(0.2, rel=0.01) and max(p.seconds for p in report.step_times) > 1
    )
    assert [(each.rank, round(each.seconds), round(each.hang_seconds)) for each in report.lost_to_ranks] == [
        (2, 6, 6),
        (3, 4, 0),
    ]
    assert [each.kind for each in report.incidents] == ["absent"]


def test_a_hang_counts_while_it_lasts(sim):
    steps(sim, 30).start([0, 1, 2])
    report = report_of(sim.advance(20), host=0, with_operations=True)
    assert (report.state, report.lost_to_ranks[0].rank) == ("running", 3)
    assert report.split.hangs == pytest.approx(23, abs=1.2) and report.split.training == pytest.approx(
        6, abs=0.6
    )
    assert "pending" in {kind.state for each in report.operations for kind in each.kinds}


def test_attempts_are_one_story_with_their_downtime():
    first = steps(Sim(2, launch="a").advance(2), 50)
    first[0].raise_and_exit("ValueError: bad")
    first[1].signal(), first[1].die(-15)
    second = Sim(2, host=first.advance(4).host, launch="a", port=29501, first_pid=6000)
    report = report_of(finish(steps(second.advance(3), 50)))
    assert parts(report) == {"training": 20, "start_up": 2, "restarts": 7} and report.steps == 100
    assert [(each.number, each.state, round(each.downtime_seconds)) for each in report.attempts] == [
        (1, "failed", 0),
        (2, "finished", 7),
    ]
    assert report.step_times[-1].step > 90 and report.incident_count == 1
    again = Sim(2, host=first.host, launch="b", port=29502, first_pid=7000)
    report = report_of(finish(steps(again, 30, compute=0.3)))
    assert (len(report.attempts), round(report.step_seconds / report.earlier_step_seconds, 1)) == (1, 1.5)


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ({"state": "failed"}, {"started_at": 200}, True),
        ({"state": "failed"}, {"started_at": 2_000}, False),
        ({"state": "finished"}, {"started_at": 200}, False),
        (
            {"state": "stopped", "slurm_job": "7", "launch": "a"},
            {"started_at": 9_000, "slurm_job": "7"},
            True,
        ),
        ({"state": "failed", "launch": "a"}, {"started_at": 200, "launch": "b"}, False),
    ],
)
def test_which_attempts_belong_together(first, second, together):
    assert len(stories([Attempt(job="a", until=100, **first), Attempt(job="a", **second)])) == 2 - together


def test_a_restarted_sidecar_goes_on_counting_and_counts_nothing_twice():
    sim = steps(steps(Sim(2).advance(3), 30), 4, late={1: 1})
    before = report_of(steps(sim, 20))
    sim.host = Host(now=sim.host.now, attempts=list(sim.host.sidecar.registry.attempts))
    sim.host.jobs.append(sim)
    for relay in sim.relays.values():
        relay.connect()
    report = report_of(finish(steps(steps(sim, 20), 2, late={1: 1})))
    assert (report.id, report.started_at, report.steps) == (before.id, before.started_at, 76)
    assert parts(report) == {"training": 18, "start_up": 3, "waits": 6}


def test_what_is_kept_is_bounded():
    line = timeline.Timeline()
    for index in range(5_000):
        line.add(timeline.Cause(Phase.EXPECTED, f"batch {index}"), index, index + 0.5)
    seconds = line.seconds(0, 5_000)
    assert sum(seconds.values()) == 2_500 and len(seconds) <= timeline.MAX_LABELS + 1
    saved = {}
    kept = attempts.Attempts(save=saved.__setitem__)
    for index in range(attempts.MAX_ATTEMPTS + 5):
        kept.put(Attempt(run=str(index), state="finished", until=index, operations=[{"host": "a"}]))
    assert sum(each is not None for each in saved.values()) == len(list(kept)) == attempts.MAX_ATTEMPTS
    assert (
        sum(bool(each and each.operations) for each in saved.values())
        == attempts.MAX_ATTEMPTS_WITH_OPERATIONS
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_file_reads_back_however_it_was_saved(tmp_path, encoding):
    report = report_of(finish(steps(Sim(2), 20)), with_operations=True)
    path = write_job_report(tmp_path, report)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_job_report(path) == report and list(tmp_path.glob("*.json")) == []
    with pytest.raises(ReportError, match="which `rankwatch report` reads"):
        read_report(path)


def test_a_report_with_impossible_numbers_is_refused(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"id": "a", "attempts": [{"until": "Infinity"}]}))
    with pytest.raises(ReportError, match="not finite"):
        read_job_report(path)


def test_a_host_that_has_lost_its_lead_keeps_its_own_account():
    fleet = steps(Fleet(4, 2), 20)
    fleet.cut_off.add(1)
    report = report_of(finish(steps(fleet, 30)))
    assert (report.steps, report.state) == (50, "finished") and "2 of 4 ranks" in report.notes[0]


def test_what_follows_a_timeout_is_charged_alike_to_the_incident_and_its_culprit():
    sim = Sim(2, timeout=5).train(3)
    (waiting,) = sim.start([0])
    sim.advance(5)
    waiting.fail(TIMEOUT_TEXT)
    sim.advance(1)
    sim[1].start().fail(PEER_LOST_TEXT)
    report = report_of(finish(sim.advance(10)))
    assert sim.verdict == ("absent", [1], [])
    assert [each.rank for each in report.lost_to_ranks] == [1]
    assert sim.incident.lost_seconds == pytest.approx(report.lost_to_ranks[0].seconds, abs=0.1)


def test_thinning_keeps_long_steps_and_where_they_were():
    spans, at, random = StepSpans(), 0.0, Random(1)
    for made in range(0, 40_000, 5):  # as a rank in full flow reports
        at += 0.5 * random.uniform(0.9, 1.1) + (15 + made / 10_000 if made % 10_000 == 5_000 else 0)
        spans.add(made, at, 0.1)
    assert len(spans.items) <= MAX_SPANS and sum(each.steps for each in spans.items) == 39_995
    story = [
        Attempt(run=str(n), slurm_job="7", started_at=n * at, until=(n + 1) * at, steps=40_000)
        for n in range(6)
    ]
    for attempt in story:
        attempt.step_times.extend(point_of(span, attempt.started_at) for span in spans.items)
    points = find_report(GetReportRequest(), story, []).step_times
    assert len(points) <= 2 * MAX_SPANS and points[-1].step == 239_995
    assert [(each.step, each.steps, each.longest_seconds) for each in points if each.longest_seconds > 1] == [
        (pytest.approx(made, abs=5), 1, pytest.approx(15.1 + made % 40_000 / 10_000, abs=0.1))
        for made in range(5_000, 240_000, 10_000)
    ]


def test_a_long_step_among_quick_ones_in_one_batch_keeps_its_length_before_the_pace_is_known():
    sim = Sim(2)
    for _ in range(3):
        for _ in range(40):
            sim.together().host.now += 0.002
            for relay in sim.relays.values():
                relay.steps += 1
        sim.advance(21)
    points = report_of(finish(sim)).step_times
    assert [(each.step, each.steps, round(each.seconds)) for each in points if each.seconds > 0.1] == [
        (40, 1, 21),
        (80, 1, 21),
    ]
