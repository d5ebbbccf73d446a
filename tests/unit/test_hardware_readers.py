"""What a relay makes of sysfs, and of having no NVML. tests/nccl/test_hardware.py has the fake NVML."""

import os
import shutil
import time

import pytest

from rankwatch.client.relay.hardware import monitor, ports
from rankwatch.client.relay.hardware.log import HardwareLog, Source
from rankwatch.proto.hardware import HardwareKind
from rankwatch.proto.limits import MAX_HARDWARE_EVENTS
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
    hardware = monitor.HardwareMonitor()
    hardware.watch_ports()
    hardware.watch_gpu("GPU-that-no-host-has")
    until(lambda: not any(thread.is_alive() for thread in hardware._threads), "the threads to end")
    hardware.check_deadlines()
    assert hardware.log.version == 0 and capfd.readouterr() == ("", "")


def test_the_switch_starts_no_thread(monkeypatch):
    monkeypatch.setenv("RANKWATCH_HARDWARE", "0")
    monkeypatch.setattr(monitor, "start_thread", lambda *_: pytest.fail("a thread was started"))
    hardware = monitor.HardwareMonitor()
    hardware.watch_ports()
    hardware.watch_gpu("GPU-1")
    assert hardware.log.version == 0
