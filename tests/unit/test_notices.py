"""Which notices are sent, by whom, and what they say."""

import copy
import json

import pytest

from rankwatch.cli.run.incident_printer import IncidentPrinter
from rankwatch.history.notify import notifier as notifier_module
from rankwatch.history.notify.notice import MAX_BYTES, Notice
from rankwatch.history.notify.notifier import Notifier
from rankwatch.history.notify.sender import LocalRanks, launcher_sends, sidecar_sends
from rankwatch.proto.v1.query_pb2 import Incident
from support.fleet import Fleet
from support.sim import TICK, Sim


class Told:
    """A simulated job with a notifier."""

    def __init__(self):
        self.sim, self.notices = Sim(3).together(), []
        self.notifier, host = Notifier(self.notices.append), self.sim.host
        host.sidecar.registry.on_change = lambda incident: self.notifier.take(incident, host.now)

    @property
    def events(self):
        return [(notice.event, notice.incident.kind) for notice in self.notices]

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.notifier.advance(self.sim.advance(TICK).host.now)

    def wait(self, seconds, late=0, ends=True, **call):
        started = self.sim.start({0, 1, 2} - {late}, **call)
        self.advance(seconds)
        if ends:
            for operation in started + self.sim.start([late], **call):
                operation.end()
            self.sim.train(1)


def test_an_incident_is_told_when_it_opens_sharpens_and_closes():
    job = Told()
    job.wait(20, late=1, ends=False)
    job.sim[1].die(-9)
    job.advance(3)
    job.sim[0].die(-15), job.sim[2].die(-15)
    job.advance(5)
    assert job.events == [("opened", "absent"), ("sharpened", "exited"), ("closed", "exited")]
    assert job.notices[1].text().startswith("Update, critical: exited in train, rank 1 on node-0\nRank 1 was")


def test_a_wait_that_recurs_is_told_once_with_its_new_limit():
    job = Told()
    for _ in range(4):
        job.wait(5)
    assert job.events == [("opened", "absent"), ("closed", "absent")]
    assert "opens no further incident until it lasts 15 s" in job.notices[1].text()


def test_a_death_in_a_routine_wait_is_told_at_once():
    job = Told()
    job.wait(10)
    job.wait(5, ends=False)
    assert job.events[-1] == ("closed", "absent")
    job.sim[0].die(-9)
    job.advance(2.5)
    assert job.events[-1] == ("opened", "exited")


def test_the_log_sums_up_waits_by_where_the_late_rank_was(capsys):
    job, printer = Told(), IncidentPrinter(None)
    for site in ("evaluate.py:3", "save.py:8"):
        job.sim[0].be_at(f"{site} in f")
        started = job.sim.start([1, 2])
        job.sim.advance(2.5)[0].inspect(site)
        job.advance(1)
        for operation in started + job.sim.start([0]):
            operation.end()
        printer.take(job.sim.train(1).incidents)
    assert capsys.readouterr().err.count("opens no further incident until") == 2
    printer.sum_up([], 0)
    log = capsys.readouterr().err
    assert "evaluate.py:3" in log and "save.py:8" in log and "times" not in log


def test_nothing_is_told_again_after_a_restart_or_once_it_is_forgotten(monkeypatch):
    monkeypatch.setattr(notifier_module, "MAX_REMEMBERED", 2)
    notices = []
    closed = [Incident(id=str(n), kind="exited", closed_at=n) for n in range(1, 6)]
    still_open, notifier = Incident(id="open", kind="mismatch", open=True), Notifier(notices.append)
    notifier.resume([closed[0], still_open], 0)
    for incident in [still_open, *closed, *closed, Incident(id="open", kind="mismatch", closed_at=9)]:
        notifier.take(incident, 1)
    expected = [(str(n), event) for n in range(2, 6) for event in ("opened", "closed")]
    assert [(each.incident.id, each.event) for each in notices] == [*expected, ("open", "closed")]


def test_a_verdict_that_keeps_changing_is_bounded():
    notices = []
    notifier = Notifier(notices.append)
    for n in range(50):
        notifier.take(Incident(id="1", kind="idle", open=True, severity="warning", suspects=[n]), n)
    notifier.take(Incident(id="1", kind="idle", open=True, severity="critical"), 50)
    assert len(notices) == notifier_module.MAX_NOTICES + 1 and notices[-1].incident.severity == "critical"


def test_a_jobs_text_cannot_ping_or_link_and_a_notice_is_bounded():
    incident = Incident(id="1", job="<!channel>", kind="exited", summary="<http://a|b> &\n*c*")
    incident.waiting.extend(range(100_000))
    body = Notice("opened", incident, 1).body()
    document = json.loads(body)
    assert "&lt;!channel&gt;\n&lt;http://a|b&gt; &amp; *c*\n" in document["text"] and not document["mrkdwn"]
    assert len(body) <= MAX_BYTES and document["incident"]["job"] == "<!channel>"


HOSTS = [LocalRanks(range(first, first + 2), 6) for first in (0, 2, 4)]


def test_one_host_of_a_job_sends_the_leads_verdict_and_one_that_the_lead_is_silent():
    fleet = Fleet(6, 3).train(1)
    fleet.start([0, 1, 2, 4, 5])
    copies = [host.incidents[0] for host in fleet.advance(5).hosts]
    assert list(map(sidecar_sends, copies, HOSTS)) == [True, False, False]
    assert list(map(launcher_sends, copies, HOSTS, [True] * 3)) == [True, False, False]
    fleet.cut_off = {1, 2}
    own = [host.incidents[0] for host in fleet.advance(10).hosts[1:]]
    assert [(each.kind, each.mirrored) for each in own] == [("unreachable", False)] * 2
    assert list(map(sidecar_sends, own, HOSTS[1:])) == [False, True]
    assert list(map(launcher_sends, own, HOSTS[1:], [False] * 2)) == [False, True]


@pytest.mark.parametrize(
    ("kind", "evidence", "sender"),
    [
        ("exited", {"ranks": [{"role": "culprit", "departure": "died"}]}, 0),
        ("exited", {"ranks": [{"role": "culprit", "departure": "died", "placement": {"pod": "p"}}]}, 2),
        ("unreachable", {"sides": [{"ranks": [0, 1]}]}, 1),
    ],
)
def test_under_a_separate_lead_one_living_launcher_sends(kind, evidence, sender):
    incident = Incident(kind=kind, mirrored=True, evidence=evidence)
    assert [n for n, host in enumerate(HOSTS) if launcher_sends(incident, host, True)] == [sender]


@pytest.mark.parametrize("reason", ["job_moved_on", "job_ended"])
def test_a_cost_that_is_corrected_after_the_close_is_told_to_nobody(capsys, reason):
    notices, printer = [], IncidentPrinter(None)
    notifier = Notifier(notices.append)
    closed = Incident(id="1", kind="absent", culprits=[1], close_reason=reason, closed_at=9, updated_at=9)
    corrected = copy.deepcopy(closed)
    corrected.lost_seconds, corrected.updated_at = 4, 20
    told = []
    for incident in (Incident(id="1", kind="absent", culprits=[1], open=True), closed, corrected):
        notifier.take(incident, incident.updated_at)
        printer.take([incident])
        told.append(capsys.readouterr().err)
    assert [notice.event for notice in notices] == ["opened", "closed"] and told[0] and not told[2]
