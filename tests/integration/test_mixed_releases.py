"""Trainers and sidecars of different releases say so once, and the job trains on."""

import importlib.metadata
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import rankwatch.proto
from rankwatch.client.queries import open_channel
from rankwatch.common.addresses import grpc_target
from rankwatch.proto.release import RELEASE
from rankwatch.proto.v1.ingest_pb2_grpc import add_IngestServiceServicer_to_server
from support.waiting import until

PROGRAM = "healthy.trains"


def line(trainer, sidecar):
    return (
        f"the trainer has rankwatch {trainer} and the sidecar has {sidecar}: upgrade both to the same release"
    )


def assert_warned_once(ranks, text):
    warning = f"rankwatch: warning: {text}. Training goes on, and watching resumes by itself."
    until(lambda: all(warning in ranks.warnings(rank) for rank in range(ranks.size)), ranks.logs)
    assert ranks.logs().count("upgrade both") == ranks.size


@pytest.fixture
def of_release_9(folder):
    """The environment of a process that takes itself for release 9.0.0."""
    copy = shutil.copytree(Path(rankwatch.proto.__file__).parent, folder / "other/rankwatch/proto")
    (copy / "release.py").write_text((copy / "release.py").read_text().replace(RELEASE, "9.0.0"))
    return os.environ | {"PYTHONPATH": str(folder / "other")}


def test_the_release_is_the_packages():
    assert importlib.metadata.version("rankwatch") == RELEASE


def test_a_job_is_watched_only_once_a_sidecar_of_its_release_runs(unstarted_sidecar, start, of_release_9):
    sidecar, ranks = unstarted_sidecar, start(PROGRAM, size=2)
    until(lambda: ranks.warnings(0) and ranks.warnings(1), "the warnings that there is no sidecar")
    sidecar.start(env=of_release_9)
    assert_warned_once(ranks, line(RELEASE, "9.0.0"))

    def refusals():
        return sum(
            s.value for s in sidecar.samples("sidecar_refusals_total") if s.labels["reason"] == "release"
        )

    until(lambda: refusals() > ranks.size, "a relay's second try")
    assert sidecar.log.count(line(RELEASE, "9.0.0")) == 1 and sidecar.jobs() == sidecar.incidents() == []
    sidecar.stop()
    sidecar.start().job()
    ranks.allow("end")
    assert_warned_once(ranks.succeed(), line(RELEASE, "9.0.0"))
    assert sidecar.ended_jobs() and sidecar.incidents() == []


def test_a_relay_that_names_no_release_is_told_to_upgrade(sidecar):
    first_message = b"\x0a\x03\x0a\x01i"  # a Hello where 0.2.0 puts it
    with open_channel(sidecar.socket) as channel, pytest.raises(grpc.RpcError) as refused:
        next(channel.stream_stream("/rankwatch.proto.v1.IngestService/Report")(iter([first_message])))
    # With this status, 0.2.0 prints the text.
    assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert refused.value.details() == line("0.2 or older", RELEASE) and refused.value.details() in sidecar.log


def test_a_sidecar_that_names_no_release_is_taken_for_an_old_one(unstarted_sidecar, start):
    class AsRelease02:
        def Report(self, requests, context):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream must begin with a Hello")

    server = grpc.server(ThreadPoolExecutor(2))
    add_IngestServiceServicer_to_server(AsRelease02(), server)
    server.add_insecure_port(grpc_target(unstarted_sidecar.socket))
    server.start()
    try:
        ranks = start(PROGRAM, size=2)
        assert_warned_once(ranks, line(RELEASE, "0.2 or older"))
        ranks.allow("end")
        assert len(ranks.succeed().warnings(0)) == 1
    finally:
        server.stop(0)
