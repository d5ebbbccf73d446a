"""Steps and pace in `status`, `top`, `explain` and the metrics."""

import re

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.daemon.serve import status
from rankwatch.daemon.serve.metrics.collector import SidecarCollector
from rankwatch.history.clock import Now
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.present.terminal import listings
from rankwatch.present.terminal.drawing import show
from rankwatch.present.terminal.incident import explain
from rankwatch.present.terminal.top import Sample, screen
from rankwatch.present.views.incident import BRIEF, USUAL
from support.fleet import Fleet
from support.pace import finish, report_of, steps
from support.sim import Host, Sim


def hang(sim):
    sim.start([0, 2])
    sim.advance(12)


def evaluate(sim):
    sim[1].expect("evaluation", 60)
    hang(sim)


def crash(sim):
    for relay in sim.relays.values():
        relay.die(status=-9)
    sim.advance(12)


@pytest.mark.parametrize(
    ("then", "word", "said"),
    [
        (lambda sim: sim.advance(1.6), "running", r"\n  step 40, 200 ms a step, last progress \d\.\d s ago"),
        (hang, "hung", r"step 40, 200 ms a step, last progress 12 s ago"),
        (evaluate, "paused", r'train  paused .*\n  expected wait "evaluation", step 40'),
        (crash, "crashed", r"train  crashed .*\n  step 40, 200 ms a step, ended "),
        (finish, "finished", r"train  finished .*\n  step 40, 200 ms a step, ended "),
    ],
)
def test_status_and_top_tell_jobs_apart(capsys, then, word, said):
    sim = steps(Sim(3, name="train"), 40)
    then(sim)
    sidecar, now = sim.host.sidecar, sim.host.sidecar.checked
    jobs, incidents = status.describe_jobs(sidecar, "", now, ADMINISTRATOR), sidecar.registry.open_incidents()
    show(screen(Sample("n", jobs, incidents, taken_at=now.wall), 100, None))
    assert re.search(rf"train +{word} +40 +200 ms +[\d.]+ s ago", capsys.readouterr().out)
    show(listings.status(status.describe_sidecar(sidecar, ADMINISTRATOR), jobs, incidents, now.wall))
    assert re.search(said, capsys.readouterr().out)


@pytest.mark.parametrize("detail", [BRIEF, USUAL], ids=["log", "explain"])
def test_an_incident_has_its_step_and_its_cost(capsys, detail):
    sim = steps(Sim(3, name="train"), 40)
    hang(sim)
    show(explain(sim.incident, detail))
    out = capsys.readouterr().out
    assert out.startswith("absent  train  step 40  group 0") and re.search(r"cost 1\d s so far", out)


def scrape(host):
    registry = CollectorRegistry()
    registry.register(SidecarCollector(host.sidecar, lambda: host.now))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (each.name.removeprefix("rankwatch_job_"), each.labels.get("part")): each.value
        for family in families
        for each in family.samples
    }


def test_one_host_exports_the_whole_jobs_figures():
    sim = steps(Fleet(4, 2), 40, late={3: 0.1})
    report = report_of(sim, 0)
    lead, member = map(scrape, sim.hosts)
    assert (lead["steps", None], lead["step_seconds", None]) == (40, pytest.approx(0.3, rel=0.01))
    assert lead["time_seconds", "waits"] == pytest.approx(4, rel=0.1)
    assert sum(v for (name, _), v in lead.items() if name == "time_seconds") == pytest.approx(report.seconds)
    assert lead["goodput_ratio", None] == pytest.approx(report.goodput)
    assert not {"steps", "time_seconds", "goodput_ratio"} & {name for name, _ in member}


@pytest.fixture
def fleet(monkeypatch):
    """Its hosts agree on the time of day."""
    monkeypatch.setattr(Host, "clock", property(lambda host: Now(host.now, 1.8e9 + host.now % 3600)))
    return steps(Fleet(4, 2), 10)


def test_every_host_shows_an_expected_wait_up_to_its_limit(fleet):
    sim = fleet
    sim[3].expect("evaluation", 10)
    sim.start([0, 1, 2], "barrier")
    assert [scrape(host)["expecting", None] for host in sim.advance(8).hosts] == [1, 1]
    assert [scrape(host)["expecting", None] for host in sim.advance(7).hosts] == [0, 0]


def test_a_host_that_has_lost_its_lead_holds_back_no_alert_for_good(fleet):
    sim = fleet
    sim[0].expect("evaluation", 10)
    sim.advance(4).cut_off = {1}
    assert scrape(sim.hosts[1])["expecting", None] == 1
    assert scrape(sim.advance(65).hosts[1])["expecting", None] == 0
