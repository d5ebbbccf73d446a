import html
import shutil
from pathlib import Path

import pytest

from rankwatch.history.report_format import read_report
from rankwatch.history.sinks.store import FILE_NAME, Store
from rankwatch.present.html import incident_page
from rankwatch.present.terminal.drawing import show
from rankwatch.present.terminal.incident import explain
from rankwatch.present.views.incident import EVERYTHING, USUAL, view_incident
from rankwatch.present.views.parts import utc_time
from rankwatch.proto.v1.query_pb2 import Incident
from support.sim import Sim

DATA = Path(__file__).parents[1] / "data"


def shown(capsys, incident):
    show(explain(incident))
    return capsys.readouterr().out


def test_a_mismatch_reads_as_verdict_table_and_advice(capsys):
    sim = Sim(16, name="llama-ft")
    sim.start(
        [5],
        "broadcast",
        dtype="int64",
        elements=1,
        root=0,
        device="cuda:1",
        call_site="train.py:212 in save_best",
    )
    sim.start(
        [rank for rank in range(16) if rank != 5], elements=26214400, call_site="train.py:188 in train_step"
    )
    lines = shown(capsys, sim.advance(0.1).incident).splitlines()
    assert lines[:6] == [
        "mismatch  llama-ft  group 0 (default_pg)  collective 1",
        "Rank 5 called broadcast where 15 other ranks called all_reduce.",
        "",
        "  ranks     host     device  operation   arguments          called from",
        "  5         node-0   cuda:1  broadcast   int64[1] root=0    train.py:212 in save_best",
        "  0-4,6-15  2 hosts  cpu     all_reduce  float32[26214400]  train.py:188 in train_step",
    ]
    assert lines[-2:] == [
        "The evidence points at the code.",
        "Rank 5 called from train.py:212 in save_best, and ranks 0-4,6-15 from train.py:188 in train_step."
        " Look for a branch that only rank 5 took, or a loop that ran longer on one side.",
    ]


def _mismatch(sim):
    sim.start(range(0, 1000, 3), elements=1)
    sim.start([rank for rank in range(1000) if rank % 3])


def _absent(sim):
    sim.start([rank for rank in range(1000) if rank != 507 and rank // 8 == 63], group="tp63")
    for rank in range(1000):
        if rank // 8 != 63:
            sim[rank].start(group=f"dp{rank % 8}")


def _deadlock(sim):
    sim.start([507], group="tp63")
    sim.start([rank for rank in range(1000) if rank != 507])


def _exited(sim):
    sim.start(range(8, 1000))
    for rank in range(8):
        sim[rank].raise_and_exit(f"ValueError: bad shard {rank}")


def _failed(sim):
    for started in sim.start():
        started.fail("No route to host")


def _stuck(sim):
    for started in sim.start(flags=0)[1:]:
        started.end()


@pytest.mark.parametrize("fault", [_mismatch, _absent, _deadlock, _exited, _failed, _stuck])
def test_a_thousand_ranks_fit_one_screen(capsys, fault):
    groups = {f"tp{n}": list(range(8 * n, 8 * n + 8)) for n in range(125)}
    sim = Sim(1000, groups=groups | {f"dp{n}": list(range(n, 1000, 8)) for n in range(8)}).together(times=3)
    fault(sim)
    incident = sim.advance(2.2).incident
    lines = shown(capsys, incident).splitlines()
    assert lines[0].startswith(f"{fault.__name__[1:]}  train") and lines[1] == incident.summary
    assert len(lines) <= 40 and max(map(len, lines)) <= 240
    assert lines[-2].startswith("The evidence points at") and lines[-1] == incident.advice


def test_text_in_a_report_is_shown_as_text(capsys):
    hostile = "[bold red]x[/] \x1b]0;title\x07"
    evidence = {"notes": [hostile], "sides": [{"ranks": [0], "hosts": [hostile], "call": {"op": hostile}}]}
    output = shown(
        capsys, Incident(id="1", kind=hostile, summary=hostile, opened_at=1e300, evidence=evidence)
    )
    assert output.count("[bold red]x[/] ?]0;title?") == 5 and "\x1b" not in output


def test_how_ranks_left_is_told_of_each_without_changing_a_word():
    left = "destroyed its groups while handling KeyError: 'it was its key'"
    evidence = {"consequences": [{"ranks": [0], "text": left}, {"ranks": [1, 2], "text": left}]}
    assert [line.text for line in view_incident(Incident(evidence=evidence), USUAL, utc_time).aftermath] == [
        f"Then rank 0 {left}.",
        f"Then each of ranks 1-2 {left}.",
    ]


def test_a_parting_that_the_advice_tells_is_not_repeated():
    partings = [{"text": "First.", "is_in_advice": True}, {"text": "Second."}]
    view = view_incident(Incident(evidence={"partings": partings}), USUAL, utc_time)
    assert [line.text for line in view.partings] == ["Second."]


@pytest.mark.parametrize("name", ["store-v1.sqlite", "store-v2.sqlite"])
def test_stored_incidents_of_earlier_releases_show_whole_in_terminal_and_page(capsys, tmp_path, name):
    shutil.copy(DATA / name, tmp_path / FILE_NAME)
    incidents, _ = Store(tmp_path).load()
    for incident in [*incidents, read_report(DATA / "report-v1.json")]:
        evidence = incident.evidence
        texts = [incident.summary, incident.advice, *evidence.notes]
        texts += [each.text for each in (*evidence.consequences, *evidence.partings)]
        texts += [side.call.call_site for side in evidence.sides]
        texts += [text for rank in evidence.ranks for text in (rank.departure, rank.exception.text)]
        show(explain(incident, EVERYTHING))
        for output in (capsys.readouterr().out, html.unescape(incident_page(incident, served=False))):
            assert incidents and [text for text in texts if text not in output] == []


@pytest.mark.parametrize(("text", "times"), [("short", 0), ("long " * 40, 1)])
def test_a_page_repeats_an_error_only_to_give_the_rest_of_it(text, times):
    sim = Sim(2).together()
    sim.start([0])
    sim[1].raise_and_exit(f"ValueError: {text}")
    assert incident_page(sim.advance(1).incident, served=False).count("Its last error was") == times
