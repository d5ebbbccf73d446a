"""`status`, `incidents`, `explain` and `doctor`."""

import json
import subprocess
import sys

import pytest

from support.sidecar import rankwatch, verdict
from support.waiting import until


def test_a_stalled_job_as_each_command_shows_it(sidecar, start):
    start("faults.absent")
    incident = sidecar.incident()

    status = rankwatch("status").stdout
    assert "train  hung  3 of 3 ranks watched" in status and f"absent {incident['id']}" in status
    assert [line.split()[:2] for line in status.splitlines() if "waiting  " in line] == [["0,2", "waiting"]]
    assert json.loads(rankwatch("status", "--json").stdout)["jobs"][0]["open_incidents"] == [incident["id"]]

    listed = rankwatch("incidents", "--open").stdout.splitlines()
    assert len(listed) == 2 and listed[1].startswith(incident["id"]) and incident["summary"] in listed[1]
    assert rankwatch("incidents", "--job", "other").stdout == "No incidents.\n"

    explained = rankwatch("explain", incident["id"]).stdout
    assert explained.splitlines()[:2] == [
        "absent  train  group 0 (default_pg)  collective 4",
        incident["summary"],
    ]
    assert "in _keep_a_secret" in explained and "(waiting, for contrast)" in explained
    assert explained.rstrip().endswith(incident["advice"])
    until(  # its stacks may be taken again between the two
        lambda: (
            json.loads(rankwatch("explain", "--json").stdout)["evidence"]["ranks"]
            == sidecar.incident()["evidence"]["ranks"]
        ),
        "the same evidence from both",
    )
    assert (
        len(rankwatch("incidents", "--since=1h", f"--host={incident['hosts'][0]}").stdout.splitlines()) == 2
    )
    assert rankwatch("incidents", "--host=other").stdout == "No incidents.\n"

    sidecar.stop()
    stored = rankwatch("explain", incident["id"])
    assert incident["summary"] in stored.stdout and "as they were last saved" in stored.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["status"], "no sidecar is listening on"),
        (["incidents"], "no incidents are stored in"),
        (["explain", "missing.json"], "cannot read missing.json"),
    ],
)
def test_without_a_sidecar_they_say_so_in_one_line(folder, arguments, said):
    done = rankwatch(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1) and said in done.stderr


def doctor(pid):
    done = rankwatch("doctor", "--json", pid)
    return done.returncode, {check["subject"]: check["text"] for check in json.loads(done.stdout)["checks"]}


@pytest.mark.both_taps
def test_doctor_says_why_a_trainer_is_not_watched(unstarted_sidecar, start, tap):
    off = start("healthy.trains", size=1, RANKWATCH="0").reach("warm").pids[0]
    on = start("healthy.trains", size=1).reach("warm").pids[0]
    code, checks = doctor(on)
    assert code == 1 and "no sidecar is listening" in checks["sidecar"]
    assert "has not reached a sidecar" in checks[f"pid {on}"]
    until(unstarted_sidecar.start().jobs, "the job")
    code, checks = doctor(on)
    assert (code, checks[f"pid {on}"], checks["stacks"]) == (
        0,
        f"watched as rank 0 of train, with the {tap.replace('python', 'Python')} tap",
        "py-spy can read them",
    )
    code, checks = doctor(off)
    assert code == 1 and "without RANKWATCH=1" in checks[f"pid {off}"]
    assert f"pid {on}" in rankwatch("doctor").stdout


def test_analyze_reads_real_gloo_dumps_without_torch(start):
    import torch

    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip("Gloo has no Flight Recorder on this torch")
    ranks = start("faults.dumps_after_a_timeout", RANKWATCH="0", TORCH_FR_BUFFER_SIZE="100").succeed()
    script = "import sys; sys.modules['torch'] = None; from rankwatch.cli import main; main()"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "analyze", ranks.folder / "dumps", "--json"]
    )
    (incident,) = json.loads(output)["incidents"]
    assert verdict(incident) == ("absent", [1], [])
    assert incident["evidence"]["sides"][1]["call"]["call_site"].startswith("programs/kit.py:")
