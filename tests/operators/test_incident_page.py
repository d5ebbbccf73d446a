"""An incident's page and `explain --html`, as text. test_browser.py looks at them in Chromium."""

import re
import urllib.error

import pytest

from operators import scenes
from operators.pages import cards, overview, words_of
from rankwatch.daemon.serve.search import Selection, choose
from rankwatch.history.documents import incident_from_document
from rankwatch.present.html import incident_page, overview_page
from rankwatch.present.html.graph import MAX_BOXES, wait_graph
from rankwatch.present.html.grid import sequence_grid
from rankwatch.present.html.heat_map import RankView
from rankwatch.present.html.overview import WatchedJob
from rankwatch.present.terminal import listings
from rankwatch.present.terminal.drawing import show
from rankwatch.present.terminal.incident import explain
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident, Job
from support.pace import steps
from support.sidecar import rankwatch
from support.sim import Sim

MARKUP = "\"'><u>&"


def odd_cells(incident):
    return [
        (row.ranks, cell.column.group, cell.column.sequence, cell.title)
        for row in sequence_grid(incident).rows
        for cell in row.cells
        if cell.odd
    ]


def boxes_from_the_left(incident):
    return [(box.title, box.named) for box in sorted(wait_graph(incident).boxes, key=lambda box: box.x)]


def test_a_mismatch_is_marked_served_and_written_to_a_file(sidecar, start, folder):
    start("faults.broadcasts")
    incident = incident_from_document(sidecar.incident(lambda found: "2 other" in found["summary"]))
    assert odd_cells(incident) == [("rank 1", "0", 4, "broadcast")]
    assert f'href="incidents/{incident.id}"' in sidecar.get("/?job=train")
    assert incident.id not in sidecar.get("/?job=other")
    assert f"Incident {incident.id}" in sidecar.get("/incidents/latest?job=train")
    sidecar.stop()
    assert rankwatch("explain", incident.id, "--html", folder / "a.html").returncode == 0
    written = (folder / "a.html").read_text()
    assert written == rankwatch("explain", "--html").stdout
    assert "≠ broadcast" in written and not re.search(r'href="|src="|<script|@import|refresh', written)


def test_a_hang_across_groups_is_drawn_towards_its_culprit(sidecar, start):
    start("faults.spreads", size=4)
    incident = incident_from_document(sidecar.incident(lambda found: len(found["waiting"]) == 3))
    boxes = boxes_from_the_left(incident)
    assert boxes[0] == ("rank 2", False) and [box for box in boxes if box[1]] == [boxes[-1]] == [
        ("rank 1", True)
    ]
    assert {(ranks, op) for ranks, _, _, op in odd_cells(incident)} == {("rank 1", "not reached")}


def test_a_deadlock_is_drawn_as_a_cycle(sidecar, start):
    start("faults.reorders_groups")
    incident = incident_from_document(sidecar.incident(lambda found: found["culprits"]))
    assert boxes_from_the_left(incident) == [("ranks 0,2", False), ("rank 1", True)]
    assert len(wait_graph(incident).arrows) == 2
    assert odd_cells(incident) == [("rank 1", "1", 1, "not reached")]


def filled(message):
    """With markup in every text, at every depth."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.type == field.TYPE_MESSAGE:
            filled(value.add() if hasattr(value, "add") else value)
        elif hasattr(value, "append"):
            value.append(MARKUP if field.type == field.TYPE_STRING else 1)
        else:
            setattr(message, field.name, MARKUP if field.type == field.TYPE_STRING else type(value)(1))
    return message


def test_no_text_of_any_field_becomes_markup():
    incident, without_stacks = filled(Incident()), filled(Incident())
    without_stacks.evidence.ClearField("stacks")
    ranks = {number: RankView(number, MARKUP, "running", 1.0) for number in range(2)}
    job = filled(Job())
    job.world_size = 3
    watched = WatchedJob(job, [incident], 1.0, ranks, 1.0, False)
    earlier = filled(Attempt())
    earlier.run += "earlier"
    for text in (
        incident_page(incident, served=True, has_report=True),
        incident_page(without_stacks, served=True),
        overview_page(
            choose(Selection(MARKUP, MARKUP), MARKUP, False, [watched], [incident], [earlier]), 1.0
        ),
    ):
        assert text.count("&#34;&#39;&gt;&lt;u&gt;&amp;") > 8 and "<u>" not in text and "\"'" not in text


def test_an_incident_without_evidence_has_a_page():
    text = incident_page(
        Incident(id="a", kind="new", open=True, summary="Odd.", opened_at=1e99), served=False
    )
    assert "<h1>Odd.</h1>" in text and "<h2" not in text


def test_the_graph_stays_small_for_a_large_job():
    many = Incident(culprits=[0], evidence={"chain": [{"waiters": range(1, 1000), "awaited": [0]}]})
    assert boxes_from_the_left(many) == [("ranks 1-999", False), ("rank 0", True)]
    links = [{"waiters": [n for n in range(1, 1000) if n >> bit & 1], "awaited": [0]} for bit in range(10)]
    graph = wait_graph(Incident(culprits=[0], evidence={"chain": links}))
    assert graph.partial and len(graph.boxes) == MAX_BOXES and any(box.named for box in graph.boxes)


def test_an_unknown_incident_is_not_found(sidecar):
    for path in ("/incidents/nothing", "/incidents/latest?job=nothing", "/report?job=nothing"):
        with pytest.raises(urllib.error.HTTPError) as refused:
            sidecar.get(path)
        assert refused.value.code == 404 and b"All jobs" in refused.value.read()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--html", "report.json"], "must end in .html"),
        (["report.json", "--json", "--html"], "cannot be used together"),
        (["report.json", "--html", "missing/a.html"], "cannot write missing/a.html"),
    ],
)
def test_a_wrong_use_of_html_is_refused(folder, arguments, said):
    report = '{"id": "a", "kind": "absent"}'
    (folder / "report.json").write_text(report)
    done = rankwatch("explain", *arguments, cwd=folder)
    assert done.returncode and said in done.stderr and (folder / "report.json").read_text() == report


def test_a_phone_shows_the_last_call_of_an_idle_job():
    host = scenes.job_of_each_kind()
    host.advance(25)
    (idle,) = (each for each in host.incidents if each.kind == "idle")
    assert [column.sequence for column in sequence_grid(idle).essential] == [10]


def test_a_closed_incident_reads_as_over_everywhere_with_its_length_and_cost(capsys):
    sim = steps(Sim(3), 10)
    waiting = sim.start([0, 2])
    sim.advance(2.5)[1].inspect("load.py:7")
    while_open = words_of(incident_page(sim.advance(3.5).incident, served=True))
    assert "Over" not in while_open and re.search(r"has lasted 5.\d s, .* cost 5.\d s so far", while_open)
    for operation in [*waiting, sim[1].start()]:
        operation.end()
    incident = steps(sim, 20).incident
    show(explain(incident))
    explained = capsys.readouterr().out
    show(listings.incident_list([incident]))
    pages = [words_of(incident_page(incident, served)) for served in (True, False)]
    for text in (explained, *pages, capsys.readouterr().out, words_of(overview(sim.host))):
        assert re.search(r"Over after [56].\d s: the job moved on.\sAt the time: Rank 1 has not come", text)
    for text in (explained, *pages):
        assert re.search(r"lasted [56].\d s, 2 ranks held up, cost [56].\d s\.", text)
        assert "It was idle at load.py:7" in text and not re.search(
            "Who waits|they are|has not arrived", text
        )


def test_an_idle_incident_marks_its_suspects_and_their_hosts(capsys):
    fleet = scenes.idle_but_for([5, 12])
    page = incident_page(fleet.incident, served=True)
    show(explain(fleet.incident))
    for text in (capsys.readouterr().out, words_of(page)):
        assert "elsewhere than most: ranks 5,12 on node-0, node-1." in text
        assert re.search(r"Ranks 5,12 \(suspect\) +node-0, node-1", text)
    assert re.findall('<span class="suspect">(.*?)<', page) == ["Ranks 5,12 (suspect)"]
    assert cards(fleet.hosts[0])[0].map.states["suspect"] == "ranks 5,12 on node-0, node-1"
