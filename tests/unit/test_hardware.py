"""Which hardware events an incident takes as its cause, which it only mentions, and which it leaves out."""

import dataclasses

import pytest
from prometheus_client import CollectorRegistry

from rankwatch.common.failures import classify
from rankwatch.common.limits import MAX_HARDWARE_EVENTS
from rankwatch.daemon.serve.metrics.collector import SidecarCollector
from rankwatch.daemon.sources.validation import PastLimit
from rankwatch.diagnosis.checks.finding import Side
from rankwatch.diagnosis.checks.stalls.unreached import NeverReached
from rankwatch.history.host_ranking import rank_hosts
from rankwatch.history.incidents.evidence import describe
from rankwatch.present import html
from rankwatch.present.terminal.drawing import show
from rankwatch.present.terminal.incident import explain
from rankwatch.proto import ring
from rankwatch.proto.v1.query_pb2 import Incident
from support.fleet import Fleet
from support.sim import TIMEOUT_TEXT, Sim

IB_ERROR = "NET/IB: Got completion from peer 10.0.0.2<4242> with status=12"
SECOND_HOST = list(range(8, 16))


def report(relay, kind, **fields):
    """Adds to the relay's list, which is sent whole."""
    now = relay.host.stamp()
    where = {"device": "mlx5_0:1"} if "port" in kind else {"device": "GPU-ab", "gpu_index": relay.rank % 8}
    event = {"kind": kind, "count": 1, "began_ns": now, "last_ns": now} | where | fields
    relay.reported = [*getattr(relay, "reported", []), event]
    relay.batch.ClearField("hardware")
    for each in relay.reported:
        relay.batch.hardware.events.add(**each)


@pytest.fixture(params=["one sidecar", "two sidecars"])
def job(request):
    """Sixteen ranks on two hosts, which have trained for a while."""
    made = Sim(16, backend="nccl") if request.param == "one sidecar" else Fleet(16, 2, backend="nccl")
    return made.train(1)


def all_inside(job, group="0"):
    return job.start(group=group, flags=ring.WAITED | ring.REACHED)


def all_but(job, rank):
    return job.start([each for each in range(job.size) if each != rank])


def evidence(job):
    return [(each.kind, each.points_at) for each in job.incident.evidence.hardware]


def test_an_xid_explains_an_absent_rank(job):
    report(job[12], "xid", xid=79)
    all_but(job.advance(2), 12)
    incident = job.advance(6).incident
    assert (job.verdict, incident.points_at) == (("absent", [12], []), "hardware")
    assert incident.summary.endswith(
        "; rank 12's GPU (node-1, GPU 4) logged Xid 79, fallen off the bus, 2 s earlier."
    )
    assert "Drain node-1" in incident.advice and "GPU-ab" in incident.advice
    (event,) = incident.evidence.hardware
    assert (event.rank, event.host, event.gpu_index, event.xid) == (12, "node-1", 4, 79)
    assert event.seconds_before == pytest.approx(2, abs=0.2)


def test_a_gpu_that_has_not_arrived_is_not_named_twice():
    sim = Sim(2, backend="nccl").train(1)
    report(sim[1], "xid", xid=79)
    report(sim[1], "port_down", ongoing=True)
    sim.advance(2).start([0])
    snapshot, incident = sim.advance(0.1)[0].run.job, Incident()
    (waiting,) = snapshot.ranks[0].tracks[0].pending.values()
    focus = dataclasses.replace(waiting, track=snapshot.ranks[1].tracks[0], reached=False)
    sides = Side((1,), focus), Side((0,), waiting)
    finding = NeverReached(kind="stuck", culprits=(1,), focus=focus, sides=sides)
    describe(incident, finding, snapshot, {})
    assert incident.summary == (
        "Rank 1's GPU (node-0, cpu) has not reached all_reduce 11 on default_pg, in which rank 0 waits; it"
        " logged Xid 79, fallen off the bus, 2 s earlier."
    )
    assert [each.points_at for each in incident.evidence.hardware] == ["hardware", "neither"]


def test_an_applications_xid_points_at_the_code(job):
    report(job[9], "xid", xid=31)
    job[9].die(-6)
    assert job.advance(4).verdict == ("exited", [9], [])
    assert job.incident.points_at == "code" and "compute-sanitizer" in job.incident.advice


def test_an_applications_xid_does_not_outweigh_a_text_that_proves_an_ecc_error(job):
    report(job[9], "xid", xid=43)
    job[9].raise_and_exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    assert job.advance(4).incident.points_at == "hardware" and "Xid 43" not in job.incident.summary


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("xid", {"xid": 45}),
        ("xid", {"xid": 63}),
        ("unresponsive", {"ongoing": True}),
        ("nvlink_errors", {"detail": "recoveries"}),
        ("throttled", {"detail": "power brake"}),
        ("port_errors", {"detail": "local_ack_timeout_err"}),
    ],
)
def test_weak_evidence_is_shown_and_accuses_nobody(job, kind, fields):
    report(job[8], kind, **fields)
    all_inside(job)
    assert job.advance(6).verdict == ("stuck", [], [])
    assert evidence(job) == [(kind, "neither")] and job.incident.points_at == "neither"


@pytest.mark.parametrize(("kind", "fields"), [("xid", {"xid": 48}), ("port_down", {"ongoing": True})])
def test_an_event_that_the_job_trained_on_after_is_old(job, kind, fields):
    report(job[8], kind, **fields)
    all_inside(job.train(3))
    assert job.advance(6).verdict == ("stuck", [], []) and evidence(job) == []


def test_a_port_that_goes_down_long_after_a_stall_began_is_not_its_cause(job):
    all_inside(job)
    report(job.advance(15)[8], "port_down", ongoing=True)
    assert job.advance(2).verdict == ("stuck", [], []) and evidence(job) == []


def test_the_gpu_of_a_rank_that_only_waits_explains_nothing(job):
    report(job[3], "xid", xid=48)
    all_but(job, 12)
    assert job.advance(6).verdict == ("absent", [12], []) and evidence(job) == []


def test_a_port_does_not_explain_a_rank_that_stays_away(job):
    report(job[8], "port_down", ongoing=True)
    all_but(job, 12)
    assert job.advance(6).incident.points_at != "hardware" and evidence(job) == [("port_down", "neither")]


def test_no_event_is_joined_to_a_mismatch(job):
    report(job[12], "xid", xid=79)
    all_but(job, 12), job.start([12], "barrier")
    assert job.advance(6).verdict == ("mismatch", [12], []) and evidence(job) == []


def test_a_port_that_went_down_makes_its_hosts_ranks_the_suspects(job):
    all_inside(job)
    job.advance(0.5)
    for reporter in (8, 9):
        report(job[reporter], "port_down", ongoing=True)
    incident = job.advance(6).incident
    assert (job.verdict, incident.points_at) == (("stuck", [], SECOND_HOST), "hardware")
    assert incident.summary.endswith("; port mlx5_0:1 of node-1 went down at that time.")
    assert list(incident.waiting) == list(range(8)) and evidence(job) == [("port_down", "hardware")]


def test_ports_on_all_hosts_point_at_the_switch_and_at_no_rank(job):
    all_inside(job)
    report(job[0], "port_down", ongoing=True), report(job[8], "port_down")
    assert job.advance(6).verdict == ("stuck", [], [])
    assert job.incident.points_at == "hardware" and "switch that they share" in job.incident.advice


def test_a_port_has_no_part_in_a_group_within_one_host():
    sim = Sim(16, backend="nccl", groups={"tp": SECOND_HOST}).train(1, "tp")
    all_inside(sim, "tp")
    report(sim[8], "port_down", ongoing=True)
    assert sim.advance(6).verdict == ("stuck", [], []) and sim.incident.points_at == "neither"


def test_a_lost_gpu_goes_before_the_links_that_its_neighbours_lose(job):
    all_inside(job)
    report(job[10], "nvlink_down", ongoing=True)
    report(job.advance(0.1)[11], "gpu_lost", ongoing=True)
    assert job.advance(6).verdict == ("stuck", [], [11])


def test_a_network_error_points_at_hardware_only_with_a_port(job):
    for started in job.start():
        started.fail(IB_ERROR)
    assert (job.advance(4).verdict, job.incident.points_at) == (("failed", [], []), "neither")
    report(job[8], "port_errors", detail="local_link_integrity_errors")
    assert (job.advance(2).verdict, job.incident.points_at) == (("failed", [], SECOND_HOST), "hardware")


def test_evidence_still_gets_into_a_final_finding():
    sim = Sim(3, backend="nccl", timeout=3).train(1)
    waiting = all_but(sim, 1)
    sim.advance(3)
    for started in waiting:
        started.fail(TIMEOUT_TEXT)
    sim[0].raise_and_exit(TIMEOUT_TEXT), sim[2].raise_and_exit(TIMEOUT_TEXT)
    assert sim.advance(2).incident.points_at != "hardware"
    report(sim[1], "xid", xid=119)
    sim[1].die(-9)
    incident = sim.advance(3).incident
    assert (incident.open, incident.points_at) == (False, "hardware")
    assert "Xid 119, a timeout of its GSP firmware, 5 s later" in incident.summary


@pytest.mark.parametrize("with_an_xid", [False, True])
def test_a_silent_host_is_hardware_only_if_it_said_so(with_an_xid):
    job = Fleet(16, 2, backend="nccl").train(1)
    if with_an_xid:
        report(job[12], "xid", xid=79)
    job.advance(0.2).cut_off.add(1)
    job.start(range(8))
    (incident,) = job.advance(8).host.incidents
    assert (incident.kind, incident.points_at) == ("unreachable", "hardware" if with_an_xid else "neither")


def train_with_a_straggler(job, seconds):
    for _ in range(round(seconds / 0.2)):
        for relay in job.relays.values():
            relay.steps += 1
        started = all_but(job, 12)
        for each in started + job.advance(0.1).start([12]):
            each.end(ring.WAITED)
        job.advance(0.1)
    return job


@pytest.mark.parametrize(
    ("throttled", "points_at"), [([12], "hardware"), ([3], "neither"), (range(16), "neither")]
)
def test_throttling_explains_a_straggler_if_it_is_its_own(throttled, points_at):
    job = Fleet(16, 2)
    for rank in throttled:
        report(job[rank], "throttled", detail="hardware thermal slowdown", ongoing=True)
    incident = train_with_a_straggler(job, 25).incident
    assert (job.verdict, incident.points_at) == (("straggler", [12], []), points_at)
    told = incident.summary.endswith(
        "; rank 12's GPU (node-1, GPU 4) is throttled (hardware thermal slowdown)."
    )
    assert told == (points_at == "hardware")


def test_a_moment_of_throttling_does_not_explain_a_straggler():
    job = train_with_a_straggler(Sim(16), 22)
    report(job[12], "throttled", detail="power brake", last_ns=job.host.stamp() + 10**9)
    assert train_with_a_straggler(job, 3).incident.points_at == "neither" and evidence(job) == []


def test_the_evidence_is_in_the_terminal_the_page_and_the_metrics(capsys):
    sim = Sim(16, backend="nccl").train(1)
    report(sim[12], "xid", xid=79)
    report(sim.advance(0.1)[12], "port_errors", device="<b>:1", detail="symbol_error", count=1200)
    all_but(sim, 12)
    show(explain(sim.advance(6).incident))
    assert (
        "What the hardware reported: Rank 12's GPU (node-1, GPU 4) logged Xid 79, fallen off the bus, at that"
        " time. Port <b>:1 of node-1 counted symbol_error (1,200) at that time. That alone accuses nobody."
    ) in " ".join(capsys.readouterr().out.split())
    assert "Port &lt;b&gt;:1 of node-1 counted symbol_error" in html.incident_page(sim.incident, served=False)
    registry = CollectorRegistry()
    registry.register(SidecarCollector(sim.host.sidecar, lambda: sim.host.now))
    labels = {"training_job": "train", "rank": "12", "event": "xid"}
    assert registry.get_sample_value("rankwatch_hardware_events_total", labels) == 1
    labels = {"training_job": "train", "kind": "absent", "host": "node-1", "rank": "12", "device": "GPU-ab"}
    labels |= {"event": "xid", "xid": "79", "points_at": "hardware"}
    assert registry.get_sample_value("rankwatch_incident_hardware_event", labels) == 1


def test_too_many_events_are_refused():
    sim = Sim(2)
    for _ in range(MAX_HARDWARE_EVENTS + 1):
        report(sim[0], "ecc")
    with pytest.raises(PastLimit, match="33 hardware events"):
        sim.advance(0.1)


CONTAINED = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"


def excluded(job):
    """As if the same had happened in three jobs."""
    copies = [Incident() for _ in range(3)]
    for number, each in enumerate(copies):
        each.CopyFrom(job.incident)
        each.id = each.job = each.run = f"job {number}"
    return [each.host for each in rank_hosts(copies, [], 3, lambda _: True) if each.exclude]


def xid_94_and(then):
    return lambda job: (report(job[9], "xid", xid=94), then(job))


def aborts(job):
    aborted_by = {"type": "DistBackendError", "text": CONTAINED}
    job[9].die(-6, exception=aborted_by, code=int(classify(CONTAINED)))


def stays_in_earlier_work(job):
    for each in job.start(flags=None):
        each.pending(ring.NOT_REACHED if each.relay.rank == 9 else ring.REACHED)


CONTAINED_FAULTS = {
    "raises": ("exited", lambda job: job[9].raise_and_exit(f"AcceleratorError: {CONTAINED}")),
    "aborts": ("exited", aborts),
    "fails": ("failed", lambda job: job.start()[9].fail(f"Cuda failure 226 '{CONTAINED[12:]}'")),
    "raises with Xid 94": ("exited", xid_94_and(lambda job: job[9].raise_and_exit(f"Error: {CONTAINED}"))),
    "aborts with Xid 94": ("exited", xid_94_and(lambda job: job[9].die(-6))),
    "is absent with Xid 94": ("absent", xid_94_and(lambda job: all_but(job, 9))),
    "is late with Xid 94": ("stuck", xid_94_and(stays_in_earlier_work)),
    "is behind with Xid 94": (
        "stuck",
        xid_94_and(lambda job: [each.end() for each in all_inside(job) if each.relay.rank != 9]),
    ),
}


@pytest.mark.parametrize("name", CONTAINED_FAULTS)
def test_a_contained_error_makes_no_culprit_and_excludes_no_host(job, name):
    kind, fault = CONTAINED_FAULTS[name]
    fault(job)
    assert job.advance(5).verdict == (kind, [], [9])
    assert job.incident.points_at == "neither" and excluded(job) == []
    assert "neighbour" in " ".join(job.incident.evidence.notes)


def test_the_neighbour_that_crashed_is_the_culprit_of_a_contained_error(job):
    job[9].raise_and_exit(f"AcceleratorError: {CONTAINED}")
    job.advance(0.1)[10].die(-11)
    assert job.advance(4).verdict == ("exited", [10], [])


def test_a_neighbours_faulty_gpu_explains_a_contained_error(job):
    report(job[10], "xid", xid=79)
    job[9].raise_and_exit(f"AcceleratorError: {CONTAINED}")
    assert (job.advance(4).verdict, job.incident.points_at) == (("exited", [], [9]), "hardware")
    assert "rank 10's GPU" in job.incident.summary


@pytest.mark.parametrize(
    "own",
    [
        lambda relay: (report(relay, "xid", xid=48), relay.die(-6)),
        lambda relay: relay.raise_and_exit("RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        lambda relay: relay.raise_and_exit("ValueError: bad batch"),
        lambda relay: relay.die(-9),
    ],
)
def test_xid_94_does_not_excuse_a_fault_of_the_ranks_own(job, own):
    report(job[9], "xid", xid=94)
    own(job[9])
    assert job.advance(4).verdict == ("exited", [9], [])


def test_a_contained_error_in_a_checkpoint_makes_no_culprit(job):
    error = {"type": "AcceleratorError", "text": CONTAINED}
    job[9].batch.checkpoints.add(
        time_ns=job[9].host.stamp(), operation="save", failed_in="write", exception=error
    )
    assert job.advance(3).verdict == ("failed", [], [9])


def test_an_old_xid_94_excuses_nothing(job):
    report(job[9], "xid", xid=94)
    job.train(3)[9].die(-6)
    assert job.advance(4).verdict == ("exited", [9], [])


def test_a_stored_incident_that_took_xid_94_for_hardware_excludes_no_host():
    stored = Incident(id="1", kind="exited", points_at="hardware", culprits=[9], hosts=["node-1"])
    stored.evidence.hardware.add(kind="xid", xid=94, host="node-1", points_at="hardware")
    assert [(each.host, each.exclude) for each in rank_hosts([stored], [], 3, lambda _: True)] == [
        ("node-1", False)
    ]


@pytest.mark.parametrize("xid", [144, 150])
def test_blackwells_nvlink_faults_count_only_when_a_reset_is_asked_for(job, xid):
    all_inside(job)
    report(job[11], "xid", xid=xid)
    assert (job.advance(4).verdict, job.incident.points_at) == (("stuck", [], []), "neither")
    report(job[11], "reset_needed", detail="a reset", ongoing=True)
    assert (job.advance(2).verdict, excluded(job)) == (("stuck", [], [11]), ["node-1"])
    assert f"logged Xid {xid}, an NVLink error" in job.incident.summary
    assert evidence(job) == [("xid", "hardware"), ("reset_needed", "hardware")]


def test_a_port_that_carried_none_of_the_jobs_traffic_accuses_nobody(job):
    all_inside(job)
    report(job[8], "port_down", ongoing=True, unused=True)
    assert (job.advance(6).verdict, evidence(job)) == (("stuck", [], []), [("port_down", "neither")])
    assert excluded(job) == [] and "traffic" in job.incident.evidence.hardware[0].text


def test_the_port_of_a_member_that_finished_explains_those_that_did_not(job):
    for each in all_inside(job)[:14]:
        each.end()
    report(job[0], "port_down", ongoing=True)
    assert (job.advance(6).verdict, excluded(job)) == (("stuck", [], [14, 15]), ["node-0"])
