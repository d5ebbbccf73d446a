"""What the hooks record, and what they leave alone."""

import os
import signal
import subprocess
import sys
import time

import pytest
from google.protobuf.json_format import MessageToDict

from rankwatch.common.failures import FailureCode
from rankwatch.proto.v1 import ingest_pb2 as ingest
from support.sidecar import verdict
from support.waiting import until

pytestmark = pytest.mark.both_taps


def test_every_operation_gives_a_start_with_its_arguments_and_an_end(wiretap, start):
    start("hooked.every_operation").succeed()
    operations = wiretap.operations(1)
    seen = [
        (
            each.sequence,
            ingest.Op.Name(s.op)[3:],
            s.elements,
            s.root if s.HasField("root") else None,
            s.reduce_op,
        )
        for each in operations
        for s in [each.signature]
    ]
    assert seen == [
        (1, "ALL_REDUCE", 6, None, "max"),
        (2, "BROADCAST", 4, 2, ""),
        (3, "REDUCE", 5, 1, "sum"),
        (4, "ALL_GATHER", 6, None, ""),
        (5, "ALL_GATHER", 9, None, ""),
        (6, "REDUCE_SCATTER", 12, None, "sum"),
        (7, "GATHER", 2, 0, ""),
        (8, "SCATTER", 7, 1, ""),
        (9, "ALL_TO_ALL", 12, None, ""),
        (10, "BARRIER", 0, None, ""),
        (11, "MONITORED_BARRIER", 0, None, ""),
        (1, "SEND", 3, None, ""),
        (1, "RECV", 1, None, ""),
        (1, "BROADCAST", 1, 2, ""),
    ]
    assert {each.ending for each in operations} == {"END"}
    first, all_to_all, send, any_source, saved = (operations[index] for index in (0, 8, 11, 12, 13))
    assert (first.signature.dtype, first.signature.element_size, first.signature.device) == (
        "int64",
        8,
        "cpu",
    )
    assert first.signature.call_site.startswith("hooked.py:") and first.signature.call_site.endswith(
        "every_operation"
    )
    assert (all_to_all.signature.send_splits, all_to_all.signature.receive_splits) == ([2, 4, 6], [4, 4, 4])
    assert (send.lane.peer, send.lane.tag, any_source.lane.kind) == (2, 9, ingest.LANE_KIND_RECEIVE_ANY)
    assert (first.signature.thread, saved.signature.thread, saved.signature.background) == (
        "MainThread",
        "saver",
        True,
    )
    group = MessageToDict(wiretap.everything(1).groups[saved.lane.group])
    assert group.pop("incarnation") == 0
    assert group == {"id": 1, "name": "1", "description": "pair", "members": [1, 2], "timeoutSeconds": 77}


def test_a_failure_arrives_with_its_code_and_text(wiretap, start):
    start("hooked.catches_a_timeout", size=2).succeed()
    (operation,) = wiretap.operations(0)
    assert (operation.ending, operation.failure.code) == ("FAILED", FailureCode.TIMEOUT)
    assert "Timed out waiting 2000ms" in operation.failure.text


@pytest.mark.parametrize("program", ["sigkill", "sigabrt"])
def test_the_last_events_and_the_death_outlive_the_trainer(wiretap, start, program):
    start(f"faults.{program}")
    assert [each.ending for each in wiretap.operations(1)] == ["END"] * 3
    assert not wiretap.everything(1).end.still_running and not wiretap.everything(1).leavings


@pytest.mark.measures_time
@pytest.mark.parametrize("frozen", [False, True])
def test_the_relay_is_gone_within_three_seconds_of_its_trainer(sidecar, start, frozen):
    ranks = start("healthy.trains", size=2)
    until(lambda: len(sidecar.by_rank("last_started_sequence")) == 2, "both ranks")
    assert len(ranks.relays()) == 2
    if frozen:
        sidecar.process.send_signal(signal.SIGSTOP)
    ranks.close()
    died_at = time.monotonic()
    until(lambda: not ranks.relays(), "the relays to exit")
    assert time.monotonic() - died_at < 3


def test_install_before_init_and_twice(sidecar, start):
    start("hooked.installs_first", RANKWATCH="0").succeed()
    sidecar.ended_jobs()
    assert sidecar.by_rank("last_started_sequence") == {0: 4, 1: 4, 2: 4}


def test_install_after_init_goes_on_from_the_backends_count(sidecar, start):
    start("hooked.installs_late", RANKWATCH="0").succeed()
    incident = sidecar.incident(lambda found: found["culprits"])
    assert (verdict(incident), incident["evidence"]["sequence"]) == (("mismatch", [1], []), 6)


def test_uninstall_undoes_everything_and_is_no_incident(sidecar, start):
    ranks = start("hooked.uninstalls", RANKWATCH="0").reach("uninstalled")
    (job,) = sidecar.ended_jobs()
    assert [(rank["state"], rank["operations"]) for rank in job["ranks"]] == [("unwatched", 2)] * 3
    until(lambda: not ranks.relays(), "the relays to exit")
    ranks.allow("uninstalled")
    ranks.succeed()
    assert sidecar.incidents() == []


def test_an_internal_error_costs_one_warning_and_not_the_job(sidecar, start):
    ranks = start("hooked.breaks_the_hooks").succeed()
    (warning,) = ranks.warnings(0)
    assert "switched off" in warning and ranks.result(0) == 27
    sidecar.ended_jobs()
    assert sidecar.incidents() == []


def test_the_trainer_gains_one_named_thread_and_nothing_else(sidecar, start):
    assert start("hooked.looks_around", size=2).succeed().result(0) == {
        "tensor_freed": True,
        "imported": [],
        "children": [],
        "other_threads": [],
        "os_names": ["rankwatch-poll\n"],
    }


@pytest.mark.parametrize(("switch", "wrapped"), [("", False), ("1", True)])
def test_import_torch_loads_the_hooks_only_when_switched_on(switch, wrapped):
    script = (
        "import sys, threading, torch\n"
        "print(hasattr(torch.distributed.distributed_c10d.rendezvous, '__wrapped__'))\n"
        "print(sys.excepthook is not sys.__excepthook__, 'rankwatch.hooks.lifecycle' in sys.modules)\n"
        "print(threading.active_count(), 'grpc' in sys.modules)"
    )
    env = os.environ | {"RANKWATCH": switch}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == ([str(wrapped)] * 3 + ["1", "False"], "")


@pytest.mark.parametrize(
    ("moved", "watched"),
    [
        ("RENDEZVOUS=moved", True),
        ("FORGET_ALL_GROUPS=moved", True),
        ("END_COALESCING=moved", True),
        ("c10d_op_names=gone", True),
        ("MAKE_GROUP=moved", False),
        ("unbox_work=gone", False),
    ],
)
def test_a_private_name_that_has_moved_costs_one_warning(sidecar, start, moved, watched):
    ranks = start("hooked.lacks_a_name", size=2, RANKWATCH="0", MOVED=moved).succeed()
    (warning,) = ranks.warnings(0)
    assert ranks.result(0) == 2 and ("the rest is watched" in warning) == watched
    if watched:
        sidecar.ended_jobs()
        assert sidecar.by_rank("last_finished_sequence") == {0: 1, 1: 1}
    assert sidecar.incidents() == []


def test_a_collective_that_this_release_does_not_know_is_a_blind_spot(sidecar, start):
    ranks = start("hooked.calls_an_unknown_op", size=2, RANKWATCH="0").succeed()
    assert len(ranks.warnings(0)) == 1 and "c10d::broadcast_" in sidecar.ended_jobs()[0]["blind_spots"][0]


def test_a_call_of_torchcomms_is_a_blind_spot_and_its_import_is_none(sidecar, start):
    start("hooked.calls_torchcomms").succeed()
    (job,) = sidecar.ended_jobs()
    assert job["blind_spots"] == ["rank 1: it calls torchcomms, whose operations are unobserved"]


def test_every_collective_of_this_torch_is_known():
    from rankwatch.hooks.taps import calls

    assert calls.unreadable_ops([reader.name for reader in calls.call_readers()]) == {}


def test_a_job_that_keeps_remaking_groups_stays_watched(sidecar, start):
    ranks = start("faults.remakes_groups_and_is_absent", size=2).reach("made")
    assert sidecar.incidents() == []
    ranks.allow("made")
    assert verdict(sidecar.incident()) == ("absent", [1], [])
    assert sidecar.jobs()[0]["blind_spots"] == [] and not ranks.warnings(0)
