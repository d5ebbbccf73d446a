"""What a relay makes of sysfs, and of having no NVML. tests/nccl/test_hardware.py has the fake NVML."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import yaml

from rankwatch.cli.commands import doctor
from rankwatch.client.relay.hardware import monitor, ports
from rankwatch.client.relay.hardware.log import HardwareLog, Source
from rankwatch.common.limits import MAX_HARDWARE_EVENTS
from rankwatch.proto.hardware import HardwareKind
from support.sysfs import DOWN, UP, FakePort
from support.waiting import until


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWATCH_SYSFS", str(tmp_path))


class Reader:
    def __init__(self):
        self.log = HardwareLog()
        self.ports = [ports.Port(folder, self.log) for folder in ports.find_ports()]
        assert self.look() == []

    def look(self):
        for port in self.ports:
            port.look(thoroughly=True)
        return [(e.kind, e.device, e.detail, e.count, e.ongoing) for e in self.log.read()[1].events]


def test_uncabled_ports_and_old_or_unreadable_counters_are_no_events(tmp_path):
    FakePort(tmp_path, "mlx5_0", DOWN)
    used = FakePort(tmp_path, "mlx5_1", link_downed=7, symbol_error=900, port_rcv_errors="N/A (no PMA)")
    reader = Reader()
    used.write("counters/symbol_error", 0)
    assert len(reader.ports) == 2 and reader.look() == []


def test_an_outage_is_one_event_although_its_counter_rises_too(tmp_path):
    port, reader = FakePort(tmp_path), Reader()
    port.write("state", DOWN), port.write("counters/link_downed", 1)
    assert reader.look() == reader.look() == [("port_down", "mlx5_0:1", "", 1, True)]
    port.write("state", UP)
    assert reader.look() == reader.look() == [("port_down", "mlx5_0:1", "", 1, False)]


def test_a_flap_between_two_looks_shows_in_the_counter(tmp_path):
    port, reader = FakePort(tmp_path, link_downed=3), Reader()
    port.write("counters/link_downed", 4)
    assert reader.look() == [("port_down", "mlx5_0:1", "", 1, False)]


def test_a_nic_that_vanishes_is_down(tmp_path):
    port, reader = FakePort(tmp_path), Reader()
    shutil.rmtree(port.folder.parents[1])
    assert reader.look() == [("port_down", "mlx5_0:1", "", 1, True)]


def test_an_efa_counter_that_keeps_rising_is_one_event(tmp_path):
    port = FakePort(tmp_path, "rdmap0s6")
    port.write("hw_counters/unresponsive_remote_events", 5)
    reader = Reader()
    for value in (6, 9):
        port.write("hw_counters/unresponsive_remote_events", value)
        events = reader.look()
    assert events == [("port_errors", "rdmap0s6:1", "unresponsive_remote_events", 4, False)]


def test_a_flood_does_not_push_out_a_rare_event():
    log = HardwareLog()
    log.happened(HardwareKind.XID, Source("GPU-1"), xid=79)
    for number in range(200):
        log.set_state(HardwareKind.PORT_DOWN, Source("mlx5_0:1"), number % 2 == 0)
    events = log.read()[1].events
    assert len(events) == MAX_HARDWARE_EVENTS and events[0].xid == 79


def test_a_read_that_hangs_does_not_hold_up_the_last_batch(tmp_path):
    state = FakePort(tmp_path).folder / "state"
    state.unlink()
    os.mkfifo(state)
    hardware = monitor.HardwareMonitor()
    hardware.watch_ports()
    with state.open("w"):  # which returns once the thread is reading
        began = time.monotonic()
        hardware.finish()
        assert monitor.LAST_LOOK_SECONDS <= time.monotonic() - began < 2
        state.unlink()


def test_without_nvml_or_ports_the_threads_end_and_say_nothing(capfd):
    hardware, before = monitor.HardwareMonitor(), set(threading.enumerate())
    hardware.watch_ports()
    hardware.watch_gpu("GPU-that-no-host-has")
    until(lambda: before.issuperset(threading.enumerate()), "the threads to end")
    hardware.check_deadlines()
    assert hardware.log.version == 0 and capfd.readouterr() == ("", "")


def test_the_switch_starts_no_thread(monkeypatch):
    monkeypatch.setenv("RANKWATCH_HARDWARE", "0")
    monkeypatch.setattr(monitor, "start_thread", lambda *_: pytest.fail("a thread was started"))
    hardware = monitor.HardwareMonitor()
    hardware.watch_ports()
    hardware.watch_gpu("GPU-1")
    assert hardware.log.version == 0


def goes_down_unused(port, reader):
    port.write("state", DOWN)
    reader.look()
    (event,) = reader.log.read()[1].events
    return event.unused


@pytest.mark.parametrize(
    ("counter", "rise", "unused"),
    [
        ("counters/port_xmit_data", 10**6, False),
        ("counters/port_rcv_data", 10**6, False),
        ("hw_counters/tx_bytes", 10**6, False),
        ("counters/port_xmit_data", 0, True),
        ("counters/port_xmit_data", 720, True),  # the fabric's own management
    ],
)
@pytest.mark.parametrize("looks_between", [0, 2])
def test_a_port_is_unused_unless_data_has_passed_since_the_first_look(
    tmp_path, counter, rise, unused, looks_between
):
    port = FakePort(tmp_path)
    port.write(counter, 10**12)
    reader = Reader()
    port.write(counter, 10**12 + rise)
    for _ in range(looks_between):
        reader.look()
    assert goes_down_unused(port, reader) == unused


def test_a_port_without_counters_is_not_known_to_be_used(tmp_path):
    port = FakePort(tmp_path)
    shutil.rmtree(port.folder / "counters")
    assert goes_down_unused(port, Reader())


@pytest.mark.parametrize(
    ("chosen", "unused"),
    [
        ("mlx5", False),
        ("mlx5_1", False),
        ("=mlx5_1", True),
        ("=mlx5_0:1,mlx5_10:1", False),
        ("mlx5_10:2", True),
        ("^mlx5_10", True),
        ("^=mlx5_1", False),
    ],
)
def test_the_traffic_of_a_port_that_nccl_may_not_use_is_anothers(tmp_path, monkeypatch, chosen, unused):
    monkeypatch.setenv("NCCL_IB_HCA", chosen)
    port, reader = FakePort(tmp_path, "mlx5_10", port_xmit_data=0), Reader()
    port.write("counters/port_xmit_data", 10**6)
    assert goes_down_unused(port, reader) == unused


def test_doctor_says_when_ports_lack_counters_and_what_to_mount(tmp_path):
    def nics():
        return next(each for each in doctor.examine(tmp_path / "no.sock", None) if each.subject == "NICs")

    port = FakePort(tmp_path, port_xmit_data=0)
    assert nics().state == "ok"
    for name in ("counters", "hw_counters"):
        shutil.rmtree(port.folder / name)
    assert nics().state == "note"
    assert "no counters" in nics().text and "RANKWATCH_SYSFS=/host/sys" in nics().text


@pytest.mark.parametrize("example", ["job.yaml", "job-with-sidecar.yaml"])
def test_the_example_jobs_mount_the_hosts_sysfs_where_the_relay_reads(tmp_path, monkeypatch, example):
    text = (Path(__file__).parents[2] / "deploy" / "kubernetes" / example).read_text()
    pod = list(yaml.safe_load_all(text.replace("# - {", "- {")))[-1]["spec"]["template"]["spec"]
    (trainer,) = pod["containers"]
    (volume,) = (each for each in pod["volumes"] if each.get("hostPath", {}).get("path") == "/sys")
    (mount,) = (each for each in trainer["volumeMounts"] if each["name"] == volume["name"])
    for each in (each for each in trainer["env"] if each.get("value", "").startswith("/")):
        monkeypatch.setenv(each["name"], f"{tmp_path}{each['value']}")
    # As in the kernel's, the class has only relative links into the devices.
    root = Path(f"{tmp_path}{mount['mountPath']}")
    FakePort(root / "devices", port_xmit_data=0)
    (root / "class/infiniband").mkdir(parents=True)
    (root / "class/infiniband/mlx5_0").symlink_to("../../devices/class/infiniband/mlx5_0")
    assert mount["readOnly"] and list(map(ports.has_counters, ports.find_ports())) == [True]
