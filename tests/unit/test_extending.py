"""The check and the sink of docs/contributing.md work as they are printed there."""

import re
import sys
from pathlib import Path

from rankwatch.diagnosis.checks.kinds import KINDS, Policy
from rankwatch.history import sinks
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.sink_writer import SinkWriters
from rankwatch.history.unsaved import UnsavedFile
from rankwatch.proto.v1.query_pb2 import Incident
from support.sim import Sim

PAGE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()


def example(file):
    return re.search(rf"```python\n# {file}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_a_check_is_one_file_one_row_and_its_wording(monkeypatch):
    names = {"Policy": Policy}
    exec(example("diagnosis/checks/mixed_gpus.py"), names)
    exec(example("present/wording/findings/mixed_gpus.py"), names)
    for kind, policy in eval(f"{{{example('diagnosis/checks/kinds.py')}}}", names).items():
        monkeypatch.setitem(KINDS, kind, policy)
    exec(example("tests/unit/test_mixed_gpus.py"), tests := {"Sim": Sim})
    tests["test_the_odd_model_is_a_suspect"]()


def test_a_sink_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "journal.py").write_text(example("history/sinks/journal.py"))
    monkeypatch.setattr(sinks, "__path__", [*sinks.__path__, str(tmp_path)])
    monkeypatch.setenv("RANKWATCH_JOURNAL", str(tmp_path / "journal"))
    writers = SinkWriters(sinks.open_sinks(sinks.Folders(tmp_path)), UnsavedFile(tmp_path))
    del sys.modules[f"{sinks.__name__}.journal"]
    IncidentRegistry([], writers).put(Incident(id="1", kind="absent", open=True))
    writers.close()
    assert '"kind":"absent"' in (tmp_path / "journal").read_text() and writers.problem == ""
