"""The committed dashboards, without a server."""

import itertools
import json
import re

import jsonschema
import pytest

from operators.boards import BOARDS, load, panels_of
from operators.tools import ROOT, missing

each_board = pytest.mark.parametrize("name", BOARDS)


@pytest.fixture(scope="module")
def schema():
    path = ROOT / ".tools" / "grafana" / "dashboard.schema.json"
    if not path.exists():
        missing("@grafana/schema")
    return jsonschema.Draft7Validator(json.loads(path.read_text()))


def reasons(errors):
    for error in errors:
        yield from reasons(error.context) if error.context else [f"{error.json_path}: {error.message[:200]}"]


@each_board
def test_a_dashboard_fits_grafanas_schema(schema, name):
    assert list(reasons(schema.iter_errors(load(name)))) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"gridPos"', '"gridPosition"'), ('"right"', '"middle"'), ('"fillOpacity": 8', '"fillOpacity": "8"')],
)
def test_the_schema_refuses_a_damaged_dashboard(schema, right, wrong):
    assert not schema.is_valid(json.loads(BOARDS["fleet"].read_text().replace(right, wrong)))


@each_board
def test_panels_are_described_bounded_and_do_not_overlap(name):
    board = load(name)
    for panel in panels_of(name):
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert panel["type"] == "stat" or all("topk(" in target["expr"] for target in panel["targets"])
    cells = [
        cell
        for box in (panel["gridPos"] for panel in board["panels"])
        for cell in itertools.product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23


@each_board
def test_links_and_variables_lead_somewhere(name):
    text = BOARDS[name].read_text()
    uids = {load(other)["uid"] for other in BOARDS}
    assert len(uids) == 3 and set(re.findall(r'"/d/([\w-]+)', text)) <= uids
    board = json.loads(text)
    assert set(re.findall(r"\$\{?([a-z]\w+)", text)) == {each["name"] for each in board["templating"]["list"]}
    assert board["links"][0]["tags"] == board["tags"]
