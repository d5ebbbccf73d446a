"""The pages and `explain --html`, as text. test_browser.py looks at them in Chromium."""

import re
import urllib.error

import pytest

from rankwatch.daemon.serve import page
from rankwatch.daemon.serve.page.graph import MAX_BOXES, wait_graph
from rankwatch.daemon.serve.page.grid import sequence_grid
from rankwatch.proto.documents import incident_from_document
from rankwatch.proto.v1.query_pb2 import Incident, Job
from support.sidecar import rankwatch

MARKUP = "\"'><u>&"


def odd_cells(incident):
    grid = sequence_grid(incident)
    return [
        (list(row.side.ranks), column.group, column.sequence, cell.call and cell.call.op)
        for row in grid.rows
        for column, cell in zip(grid.columns, row.cells, strict=True)
        if cell.odd
    ]


def boxes_from_the_left(incident):
    return [(box.title, box.named) for box in sorted(wait_graph(incident).boxes, key=lambda box: box.x)]


def test_a_mismatch_is_marked_served_and_written_to_a_file(sidecar, start, folder):
    start("faults.broadcasts")
    incident = incident_from_document(sidecar.incident(lambda found: "2 other" in found["summary"]))
    assert odd_cells(incident) == [([1], "0", 4, "broadcast")]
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
    assert {(tuple(ranks), op) for ranks, _, _, op in odd_cells(incident)} == {((1,), None)}


def test_a_deadlock_is_drawn_as_a_cycle(sidecar, start):
    start("faults.reorders_groups")
    incident = incident_from_document(sidecar.incident(lambda found: found["culprits"]))
    assert boxes_from_the_left(incident) == [("ranks 0,2", False), ("rank 1", True)]
    assert len(wait_graph(incident).arrows) == 2
    assert odd_cells(incident) == [([1], "1", 1, None)]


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
    incident = filled(Incident())
    for html in (
        page.incident_page(incident, served=True),
        page.overview(MARKUP, [filled(Job())], [incident], MARKUP),
    ):
        assert html.count("&#34;&#39;&gt;&lt;u&gt;&amp;") > 8 and "<u>" not in html and "\"'" not in html


def test_an_incident_without_evidence_has_a_page():
    html = page.incident_page(Incident(id="a", kind="new", summary="Odd.", opened_at=1e99), served=False)
    assert "<h1>Odd.</h1>" in html and "<h2>" not in html


def test_the_graph_stays_small_for_a_large_job():
    many = Incident(culprits=[0], evidence={"chain": [{"waiters": range(1, 1000), "awaited": [0]}]})
    assert boxes_from_the_left(many) == [("ranks 1-999", False), ("rank 0", True)]
    links = [{"waiters": [n for n in range(1, 1000) if n >> bit & 1], "awaited": [0]} for bit in range(10)]
    graph = wait_graph(Incident(culprits=[0], evidence={"chain": links}))
    assert graph.partial and len(graph.boxes) == MAX_BOXES and any(box.named for box in graph.boxes)


def test_an_unknown_incident_is_not_found(sidecar):
    for path in ("/incidents/nothing", "/incidents/latest?job=nothing"):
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
