"""The sidecar's gRPC and HTTP interfaces, with good input and bad."""

import json
import queue
import urllib.error

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rankwatch.client import Client, NoSuchIncident
from rankwatch.client.queries import open_channel
from rankwatch.common.limits import MAX_MESSAGE_BYTES
from rankwatch.proto.release import RELEASE
from rankwatch.proto.v1 import ingest_pb2 as ingest
from support.sidecar import SidecarProcess
from support.waiting import until

INVALID, EXHAUSTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED
GROUP = {"id": 0, "name": "0", "members": [0, 1]}
LANE = {"id": 0, "kind": "LANE_KIND_COLLECTIVE", "backend": "gloo"}
START = {
    "kinds": [1],
    "lanes": [0],
    "sequences": [1],
    "times_ns": [1],
    "references": [0],
    "details": [0],
    "flags": [0],
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    process = SidecarProcess(tmp_path_factory.mktemp("s")).start()
    yield process
    process.stop()
    assert "Traceback" not in process.log


class Stream:
    def __init__(self, channel):
        self._outbox = queue.SimpleQueue()
        method = channel.stream_stream(
            "/rankwatch.proto.v1.IngestService/Report", response_deserializer=ingest.ReportResponse.FromString
        )
        self._answers = method(iter(self._outbox.get, None))

    def send(self, message):
        self._outbox.put(
            message if isinstance(message, bytes) else ingest.ReportRequest(**message).SerializeToString()
        )
        return next(self._answers)


def hello(job="bad", **fields):
    usual = {"instance": job, "rendezvous": job, "job": job, "world_size": 2, "release": RELEASE}
    return {"hello": usual | fields}


def batch(**fields):
    return [hello(), {"batch": fields}]


@pytest.mark.parametrize(
    ("messages", "code", "cause"),
    [
        ([b"\xff\xff\xff"], INVALID, "not a ReportRequest"),
        ([{"batch": {}}], INVALID, "must begin with a Hello"),
        ([hello(), hello()], INVALID, "may follow the Hello"),
        ([hello(world_size=0)], INVALID, "world size"),
        ([hello(placement={"rank": 2})], INVALID, "names rank 2 in a job of 2"),
        ([hello(stall_after_seconds=float("nan"))], INVALID, "stall_after_seconds"),
        ([hello(world_size=10**6)], EXHAUSTED, "ranks in a job are more than the limit of 131,072"),
        (batch(events={"kinds": [1]}), INVALID, "differ in length"),
        (batch(events=START), INVALID, "undefined lane"),
        (batch(groups=[GROUP], lanes=[LANE], events=START | {"kinds": [77]}), INVALID, "no known kind"),
        (batch(lanes=[LANE]), INVALID, "undefined group"),
        (batch(groups=[GROUP | {"members": [1]}]), INVALID, "no member"),
        (batch(groups=[GROUP | {"members": [0, 9]}]), INVALID, "names rank 9"),
        (batch(groups=[GROUP | {"id": n} for n in range(1025)]), EXHAUSTED, "groups on one rank"),
        (
            batch(events={name: values * 8193 for name, values in START.items()}),
            EXHAUSTED,
            "events in a batch",
        ),
        (batch(blind_spots=["x" * MAX_MESSAGE_BYTES]), EXHAUSTED, "larger than max"),
        ([hello(), {"inspection": {"threads": [{}] * 33}}], EXHAUSTED, "threads in an inspection"),
    ],
)
def test_a_bad_message_ends_its_own_stream_with_the_cause(shared, messages, code, cause):
    with open_channel(shared.socket) as channel, open_channel(shared.socket) as other:
        good, bad = Stream(other), Stream(channel)
        assert good.send(hello("good")).welcome.run
        with pytest.raises(grpc.RpcError) as refused:
            for message in messages:
                bad.send(message)
        assert refused.value.code() == code and cause in refused.value.details()
        answer = good.send({"batch": {"number": 1, "groups": [GROUP], "lanes": [LANE], "events": START}})
        assert answer.acknowledgement.batch == 1
        assert shared.by_rank("last_started_sequence", training_job="good") == {0: 1}
    assert shared.incidents() == []


def test_health_and_reflection(shared):
    with open_channel(shared.socket) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {"rankwatch.proto.v1.IngestService", "rankwatch.proto.v1.QueryService"} <= set(
            reflection.get_services()
        )
        assert reflection.FindFileContainingSymbol("rankwatch.proto.v1.QueryService").name.endswith(
            "query.proto"
        )


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/v1/incidents?limit=-1", 400),
        ("/api/v1/incidents?open=maybe", 400),
        ("/api/v1/incidents?since=yesterday", 400),
        ("/api/v1/incidents?since=nan", 400),
        ("/api/v1/incidents?since=", 400),
        ("/api/v1/incidents/x", 404),
        ("/api/v1/report?job=nothing%ff%00", 404),
    ],
)
def test_a_bad_request_gets_a_reason(shared, path, status):
    with pytest.raises(urllib.error.HTTPError) as refused:
        shared.get(path)
    assert refused.value.code == status and json.load(refused.value)["error"]


def test_the_client_the_api_and_the_page_show_one_incident(sidecar, start):
    name = '<script>"x"\n'
    start("faults.raises", RANKWATCH_JOB=name)
    document = sidecar.incident(lambda found: not found["open"])
    with Client(sidecar.socket) as client:
        (incident,) = client.incidents(job='<script>"x" ')
        assert (incident.id, incident.culprits) == (document["id"], [1]) and client.incident(
            incident.id
        ) == incident
        assert client.incidents(open_only=True) == [] and client.jobs()[0].world_size == 3
        with pytest.raises(NoSuchIncident):
            client.incident("nothing")
    assert json.loads(sidecar.get(f"/api/v1/incidents/{incident.id}")) == document
    assert json.loads(sidecar.get("/api/v1/incidents?open=true")) == {"incidents": []}
    (host,) = incident.hosts
    for query, found in [
        (f"host={host}&since=1h", [document]),
        (f"since={incident.opened_at - 1}", [document]),
        (f"since={incident.closed_at + 1}", []),
        ("host=elsewhere", []),
    ]:
        assert json.loads(sidecar.get(f"/api/v1/incidents?{query}"))["incidents"] == found, query
    report = json.loads(sidecar.get(f"/api/v1/report?job={incident.run}"))
    assert report["job"] == incident.job and [each["id"] for each in report["incidents"]] == [incident.id]
    page = sidecar.get("/")
    assert "&lt;script&gt;" in page and "&lt;b&gt;7" in page and "<script>" not in page and "<b>" not in page
    assert until(lambda: sidecar.samples("job_running"), "metrics")[0].labels == {
        "training_job": incident.job
    }
    assert "\x1b" not in sidecar.log
