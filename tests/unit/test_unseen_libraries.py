"""A GPU that waits in a library which communicates past torch looks like one that never arrived."""

import os
import subprocess
import sys
import types

import pytest

from rankwatch.client.relay.libraries import MappedLibraries
from rankwatch.common.libraries import Library
from rankwatch.hooks.taps.unseen_libraries import imported_libraries
from rankwatch.proto.ring import NOT_REACHED, REACHED
from rankwatch.proto.v1.ingest_pb2 import Batch
from support.fleet import Fleet
from support.sim import Sim
from support.waiting import until


@pytest.fixture(params=["one sidecar", "two sidecars"])
def job(request):
    options = {"backend": "nccl", "groups": {"pair": [0, 3]}}
    made = Sim(4, **options) if request.param == "one sidecar" else Fleet(4, 2, **options)
    for relay in made.relays.values():
        relay.batch.blind_spots.append(Library.DEEP_EP.value)
    return made.train(1)


def enqueue(job, late, ranks=None):
    for each in job.start(ranks, flags=None):
        each.pending(NOT_REACHED if each.relay.rank in late else REACHED)


def notes(job):
    return " ".join(job.incident.evidence.notes)


@pytest.mark.parametrize("late", [[3], [2, 3]])
def test_a_gpu_that_has_not_arrived_is_a_suspect_and_the_incident_says_why(job, late):
    enqueue(job, late)
    assert job.advance(4).verdict == ("stuck", [], late)
    assert "DeepEP" in notes(job) and "library" in job.incident.advice
    assert "earlier operation" not in notes(job)


def test_the_blind_spot_is_stated_where_no_gpu_arrives(job):
    enqueue(job, range(4))
    assert job.advance(8).verdict == ("stuck", [], []) and "DeepEP" in notes(job)


@pytest.mark.parametrize("late", [[], [2]])
def test_the_one_host_that_never_called_is_still_the_culprit(job, late):
    enqueue(job, late, ranks=[0, 1, 2])
    assert job.advance(4).verdict == ("absent", [3], []) and "DeepEP" not in notes(job)


@pytest.mark.parametrize(("ranks", "group", "suspects"), [([0, 1], "0", [2, 3]), ([0], "pair", [3])])
def test_a_host_may_be_blocked_there_on_a_rank_that_is_not_seen_to_wait(job, ranks, group, suspects):
    job.start(ranks, group=group, flags=REACHED)
    assert job.advance(4).verdict == ("absent", [], suspects) and "DeepEP" in notes(job)


def test_a_mismatch_keeps_its_culprit(job):
    job.start([0, 1, 2]), job.start([3], elements=9)
    assert job.advance(4).verdict == ("mismatch", [3], []) and "DeepEP" not in notes(job)


def test_a_death_keeps_its_culprit(job):
    job.start([0, 1, 2]), job[3].die(-9)
    assert job.advance(4).verdict == ("exited", [3], [])


def test_a_gpu_that_alone_does_not_finish_keeps_its_verdict(job):
    for each in job.start(flags=REACHED)[:3]:
        each.end()
    assert job.advance(4).verdict == ("stuck", [3], [])


def test_libraries_do_not_crowd_out_a_blind_spot_that_hides_more():
    sim = Sim(2)
    sim[1].batch.blind_spots.extend([*(each.value for each in Library), "it calls torchcomms"])
    sim.start([0])
    assert sim.advance(3).verdict == ("absent", [], [1])


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("deep_ep", Library.DEEP_EP),
        ("nccl.bindings", Library.NCCL4PY),
        ("vllm.distributed.device_communicators.pynccl", Library.VLLM),
        ("sglang.srt.distributed.device_communicators.custom_all_reduce", Library.SGLANG),
    ],
)
def test_an_import_is_noticed(monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, name, None)  # which forbids the import
    assert list(imported_libraries()) == []
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert list(imported_libraries()) == [library]


def test_transformer_engine_counts_only_with_its_userbuffers(monkeypatch):
    module = types.ModuleType("transformer_engine.pytorch.module.base")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module._ub_communicators = None
    assert list(imported_libraries()) == []
    module._ub_communicators = {"qkv_fprop": object()}
    assert list(imported_libraries()) == [Library.USERBUFFERS]


@pytest.mark.parametrize("pauses", [True, False])
def test_the_relay_tells_nvshmem_in_use_from_the_one_that_torch_links(tmp_path, pauses):
    maps = "import mmap, sys\nkept = []\nfor line in sys.stdin:\n f = open(line.strip(), 'r+b')\n"
    maps += " kept.append(mmap.mmap(f.fileno(), 0)); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", maps], **pipes) as trainer:
        libraries, told = MappedLibraries(trainer.pid), []

        def load(name):
            (tmp_path / name).write_bytes(os.urandom(8))
            print(tmp_path / name, file=trainer.stdin, flush=True)
            trainer.stdout.readline()

        def look(events, now):
            libraries.add_to(batch := Batch(), events, now)
            told.extend(batch.blind_spots)
            until(lambda: not libraries.is_reading, "the maps to be read")

        load("libnvshmem_host.so.3"), load("libtorch_nvshmem.so")
        for now in range(4):
            look(1, now)
        assert told == []
        load("nvshmem_bootstrap_uid.so.3")
        for now in range(4, 8):  # while the rank communicates, they are seldom read
            look(now, now)
        assert told == []
        for now in range(8, 14 if pauses else 40):
            look(7 if pauses else now, now)
        assert told == [Library.NVSHMEM.value]
