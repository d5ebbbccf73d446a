"""The relay's reading of NVML, on the fake GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.evidence import named
from support.ranks import PROGRAMS
from support.sidecar import verdict
from support.sysfs import DOWN, FakePort
from support.waiting import until

pytestmark = [pytest.mark.fake_gpu, pytest.mark.only("nccl")]


def listeners(folder):
    """Relays of this test that wait for Xids."""
    found = 0
    for process in psutil.process_iter(["name"]):
        try:
            if process.name() == "rankwatch-relay" and process.environ().get("FAKE_NVML_DIR") == str(folder):
                names = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
                found += "rankwatch-xids\n" in names
        except (psutil.Error, OSError):
            continue
    return found


def start_listening(start, program, folder, **options):
    ranks = start(program, FAKE_NVML_DIR=str(folder), **options).reach("listening")
    until(lambda: listeners(folder) == len(ranks.pids), "the relays to listen")
    return ranks


def test_an_xid_that_kills_a_rank_comes_with_its_last_batch(sidecar, start, folder):
    (folder / "gpu0.xids").write_text("48\n")  # from before the job
    (folder / "gpu0.ecc").write_text("3")
    (folder / "gpu2.throttle").write_text("5")  # idle, and at its power cap
    start_listening(start, "hardware.killed_by_an_xid", folder).allow("listening")
    incident = sidecar.incident()
    assert (verdict(incident), incident["points_at"]) == (("exited", [1], []), "hardware")
    assert [(each["xid"], each["gpu_index"]) for each in incident["evidence"]["hardware"]] == [(79, 1)]
    assert sidecar.by_rank("hardware_events_total") == {1: 1}


def test_each_kind_is_read_and_a_call_that_hangs_delays_nothing(sidecar, start, folder, tap):
    if tap != "python":
        pytest.skip("the relay is the same with either tap")
    port = FakePort(folder / "sys")
    ranks = start_listening(start, "hardware.one_stays_away", folder, RANKWATCH_SYSFS=str(folder / "sys"))

    def counted():
        return {(int(s.labels["rank"]), s.labels["event"]) for s in sidecar.samples("hardware_events_total")}

    (folder / "gpu2.throttle").write_text("72")
    until(counted, "throttling, by when the counters have had their first look")
    for name in ("gpu1.hang", "gpu2.ecc", "gpu2.links_down", "gpu2.link_errors", "gpu0.lost"):
        (folder / name).write_text("1")
    port.write("state", DOWN)
    ranks.allow("listening")
    assert verdict(sidecar.incident()) == ("absent", [1], [])
    expected = {(0, "gpu_lost"), (0, "port_down"), (1, "unresponsive")}
    expected |= {(2, event) for event in ("throttled", "ecc", "nvlink_down", "nvlink_errors")}
    until(lambda: counted() == expected, lambda: f"all events, not only {counted()}")
    incident = sidecar.incident(lambda found: len(found["evidence"]["hardware"]) == 2)
    assert {each["kind"] for each in incident["evidence"]["hardware"]} == {"port_down", "unresponsive"}
    assert incident["points_at"] != "hardware"


def test_cuda_error_226_makes_a_suspect(sidecar, start, tap):
    """Only the native tap gets out the text of an abort."""
    start(f"nccl_faults.gpu_fails{'_with_work_pending' * (tap == 'native')}", CUDA_ERROR="226")
    incident = sidecar.incident()
    assert verdict(incident)[1:] == ([], [1]) and "peer GPU memory" in named(incident)["exception"]["text"]


def test_a_blackwells_recovery_action_and_link_fields_are_read(gpu_environment, tmp_path, tap):
    if tap != "python":
        pytest.skip("the relay is the same with either tap")
    command = [sys.executable, PROGRAMS / "nvml_reader.py"]
    steps = [
        {"blackwell": 1, "recovery_action": 4, "link_errors": 5},  # from before the job
        {"recovery_action": 3},  # its peers are to be drained
        {"recovery_action": 5},
        {"link_errors": 7, "failed_recoveries": 1},
        {"recovery_action": 1},
    ]
    environment = os.environ | gpu_environment | {"FAKE_NVML_DIR": str(tmp_path)}
    output = subprocess.check_output([*command, json.dumps(steps)], env=environment, text=True)
    links = [["nvlink_errors", "recoveries", 2], ["nvlink_errors", "failed recoveries", 1]]
    assert json.loads(output) == [[], [], [], links, [*links, ["reset_needed", "a reset", 1]]]


def test_doctor_finds_nvml_and_the_ports(gpu_environment, tmp_path):
    FakePort(tmp_path, port_xmit_data=0), FakePort(tmp_path, "mlx5_1", DOWN)
    environment = os.environ | gpu_environment | {"RANKWATCH_SYSFS": str(tmp_path)}
    command = [sys.executable, "-m", "rankwatch.cli", "doctor", "--json", "--socket", tmp_path / "none"]
    output = subprocess.run(command, env=environment, capture_output=True).stdout
    checks = {check["subject"]: check["text"] for check in json.loads(output)["checks"]}
    assert checks["GPUs"] == "NVML sees 4 GPUs" and checks["NICs"].startswith("2 ports in ")
    assert checks["NICs"].endswith(", 1 up")
