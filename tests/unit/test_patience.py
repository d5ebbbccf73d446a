"""Waits that are no fault: for work, for requests, for a set-up, and those that have ended before."""

import pytest

from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import finish, report_of, steps
from support.sim import Host, Sim

MAIN = "train.py:99 in <module>"
STEP = {"path": ["train.py:10 in step", MAIN]}
EVALUATE = "train.py:31 in evaluate", "train.py:88 in step", MAIN
SAVE = "torch/serialization.py:5 in save", "train.py:90 in step", MAIN
READ = "train.py:20 in read_shard", "train.py:9 in step", MAIN

on_one_host_or_two = pytest.mark.parametrize("make", [Sim, lambda size: Fleet(size, 2)])


def trained(sim):
    for relay in sim.relays.values():
        relay.working = False
    return steps(sim, 30, **STEP)


def hold(sim, late, *parts, ends=True):
    """Each part is a stack, its seconds, and whether the rank works there."""
    started = sim.start(set(sim.relays) - {late}, **STEP)
    for stack, seconds, works in parts:
        sim[late].be_at(*stack, works=works)
        sim.advance(seconds)
    if ends:
        sim[late].working = False
        for operation in started + sim.start([late], **STEP):
            operation.end(ring.WAITED)
        steps(sim, 20, **STEP)
    return sim


def named(report):
    errands = [(each.errand, each.times, round(each.seconds)) for each in report.pauses]
    return [(errand.name, errand.line, list(errand.ranks), *rest) for errand, *rest in errands]


@on_one_host_or_two
def test_work_is_waited_for_and_named_in_the_report(make):
    sim = trained(make(4))
    for _ in range(2):
        hold(sim, 3, (EVALUATE, 12, True), (SAVE, 6, True))
    report = report_of(finish(sim))
    assert sim.incidents == []
    assert named(report) == [("evaluate", "train.py:88", [3], 2, 24), ("save", "train.py:90", [3], 2, 12)]
    assert (report.split.hangs, list(report.lost_to_hosts)) == (0, [])
    assert report.split.pauses == pytest.approx(36, abs=1) and report.step_seconds == pytest.approx(0.2, 0.05)


def test_pauses_that_come_often_are_no_part_of_the_step_time():
    sim = steps(Sim(2), 4, **STEP)
    for _ in range(6):
        started = sim.start([1], **STEP)
        sim[0].be_at(*EVALUATE, works=True)
        for operation in started + sim.advance(8).start([0], **STEP):
            operation.end(ring.WAITED)
        steps(sim, 4, **STEP)
    assert report_of(finish(sim)).step_seconds == pytest.approx(0.2, abs=0.05)


@on_one_host_or_two
def test_a_pause_shows_while_it_lasts(make):
    sim = hold(trained(make(4)), 0, (EVALUATE, 8, True), ends=False)
    pause = report_of(sim).attempts[-1].pause
    assert (pause.errand.name, list(pause.errand.ranks), pause.work) == ("evaluate", [0], "computing")
    sim[0].working = False
    assert not report_of(sim.advance(3)).attempts[-1].HasField("pause") and sim.verdict == ("absent", [0], [])


@pytest.mark.parametrize(("timeout", "limit", "left"), [(600, 60, "9 min"), (40, 20, "20 s")])
def test_work_that_does_not_end_is_absent_in_the_end(timeout, limit, left):
    sim = hold(trained(Sim(timeout=timeout)), 1, (EVALUATE, limit - 0.5, True), ends=False)
    assert sim.incidents == []
    assert sim.advance(1).verdict == ("absent", [1], [])
    assert sim.incident.summary.endswith(f"the job will time out within {left}.")


def test_work_that_outlasts_its_job_has_cost_all_its_time():
    sim = trained(Sim(2, timeout=40))
    (waiting,) = sim.start([0], **STEP)
    sim[1].be_at(*EVALUATE, works=True)
    sim.advance(40)
    waiting.fail("Timed out waiting 40000ms for recv operation to complete")
    sim.advance(1)[0].die(1)
    sim.advance(1)[1].signal(), sim[1].die(-15)
    assert sim.advance(5).verdict == ("absent", [1], [])
    assert sim.incident.lost_seconds == pytest.approx(40, abs=2)


@on_one_host_or_two
def test_short_evaluations_before_a_barrier_are_no_slowdown(make):
    sim = steps(trained(make(2)), 100, compute=0.1, **STEP)
    for _ in range(30):
        started = sim.start([1], "barrier")
        for operation in started + sim.advance(1.6).start([0], "barrier"):
            operation.end(ring.WAITED)
        steps(sim, 8, compute=0.1, **STEP)
    assert sim.incidents == []


def test_the_hang_begins_when_the_work_ends():
    sim = hold(trained(Sim()), 1, (EVALUATE, 20, True), (READ, 1.5, False), ends=False)
    assert sim.incidents == []
    assert sim.advance(1).verdict == ("absent", [1], []) and "expected(" in sim.incident.advice
    report = report_of(sim.advance(4.5))
    assert (round(report.split.pauses), round(report.split.hangs)) == (20, 10)
    assert report.lost_to_hosts[0].recovered_seconds == 0


def test_a_limit_that_the_job_has_set_stands_while_the_rank_works():
    sim = trained(Sim())
    sim[0].expect("evaluation", 5)
    assert hold(sim, 0, (EVALUATE, 6, True), ends=False).verdict == ("absent", [0], [])
    assert "up_to" in sim.incident.advice


def test_a_checkpoint_is_waited_for_with_no_sign_of_work_and_so_is_the_way_back_from_it():
    sim = hold(trained(Sim()), 0, (SAVE, 30, False), (READ, 1, False))
    assert sim.incidents == [] and named(report_of(sim))[0][:2] == ("save", "train.py:90")


def test_what_all_ranks_do_before_their_first_step_is_start_up():
    sim = Sim(2).together()
    for relay in sim.relays.values():
        relay.be_at(*READ, works=True)
    report = report_of(finish(trained(sim.advance(20))))
    assert named(report) == [] and report.split.start_up == pytest.approx(20, abs=1)


def test_one_rank_at_work_hides_no_other_unless_that_waits_for_its_lock():
    for stack, verdicts in [(READ, [("absent", [1])]), (("filelock/_api.py:3 in acquire", MAIN), [])]:
        sim = trained(Sim())
        sim.start([2, 3])
        sim[0].be_at(*EVALUATE, works=True), sim[1].be_at(*stack)
        assert sim.advance(10).verdicts == verdicts


def test_a_side_threads_calls_are_no_work():
    sim = trained(Sim(groups={"side": [0, 1]}))
    sim.start([1, 2, 3])
    for _ in range(25):
        sim.together(group="side", background=True, thread="beat").advance(0.1)
    assert sim.verdict == ("absent", [0], [])


def test_an_errand_beside_training_and_a_long_step_are_no_pauses():
    sim = trained(Sim(groups={"trainers": [0, 1, 2]}))
    sim[3].be_at(*EVALUATE, works=True)
    sim.train(10, group="trainers").together()
    assert named(report_of(sim.train(6))) == []
    slow = Sim(2)
    for _ in range(8):
        for relay in slow.relays.values():
            relay.be_at("train.py:8 in step", MAIN, works=True)
        steps(slow, 1, compute=5, **STEP)
    assert report_of(finish(slow)).split.pauses < 6


@on_one_host_or_two
def test_a_wait_is_learnt_by_where_the_late_rank_was(make):
    sim = trained(make(4))
    for late in (3, 3, 2):
        hold(sim, late, (EVALUATE, 5 if not sim.incidents else 13, False))
    assert sim.verdict == ("absent", [3], [])
    assert sim.incident.evidence.learnt_limit_seconds == pytest.approx(15, abs=1.5)
    assert hold(sim, 1, (READ, 4, False)).verdicts == [("absent", [1]), ("absent", [3])]
    assert len(hold(sim, 3, (EVALUATE, 17, False), ends=False).incidents) == 3


def test_a_learnt_wait_is_a_pause_and_the_first_counts_against_no_host():
    sim = trained(Sim())
    for _ in range(3):
        hold(sim, 0, (EVALUATE, 5, False))
    report = report_of(finish(sim))
    assert named(report) == [("evaluate", "train.py:88", [0], 2, 10)]
    assert report.split.hangs == pytest.approx(5, abs=0.3)
    assert report.lost_to_hosts[0].recovered_seconds == pytest.approx(5, abs=0.3)


def test_a_later_run_of_that_job_remembers_and_another_job_does_not():
    host = Host()
    finish(hold(trained(Sim(host=host)), 0, (EVALUATE, 5, False)))
    for name, incidents in [("train", 0), ("train", 0), ("other", 1)]:
        later = Sim(host=host, name=name, first_pid=6000 + len(host.jobs) * 10)
        assert len(finish(hold(trained(later), 0, (EVALUATE, 5, False))).incidents) == incidents


def test_learning_never_outlasts_the_timeout():
    sim = hold(trained(Sim(timeout=40)), 0, (EVALUATE, 16, False))
    assert len(hold(sim, 0, (EVALUATE, 27, False), ends=False).incidents) == 1
    assert len(sim.advance(2).incidents) == 2


def test_a_rank_that_was_stopped_is_not_learnt():
    sim = trained(Sim())
    for _ in range(2):
        sim[0].be_at(*EVALUATE)
        started = sim.start([1, 2, 3])
        sim.advance(5)[0].was_suspended(5)
        for operation in started + sim.advance(0.2).start([0]):
            operation.end()
        sim.train(1)
    assert len(sim.incidents) == 2


def test_a_pause_outside_collectives_is_no_slowdown_and_names_the_odd_rank():
    sim = trained(Sim(3, host=Host(stall_after=10)))
    steps(sim, 30, **STEP)
    for rank in range(3):
        sim[rank].be_at(*(READ if rank == 1 else ("train.py:12 in step", MAIN)))
    report = report_of(finish(steps(sim.advance(40), 30, **STEP)))
    assert sim.incidents == [] and named(report) == [("read_shard", "train.py:9", [1], 1, 40)]


@pytest.mark.parametrize(("size", "seconds"), [(4, 6), (128, 24), (1024, 60)])
def test_a_larger_job_gets_longer_to_set_up(size, seconds):
    sim = Sim(size, watched=range(2), backend="nccl", groups={"pair": [0, 1]})
    sim[0].working = sim[1].working = False
    sim.start(group="pair")
    assert sim.advance(seconds - 1).incidents == []
    assert sim.advance(2).verdict[0] == "stuck"


def test_a_stack_from_after_the_wait_is_left_out():
    sim = trained(Sim())
    started = sim.start([1, 2, 3])
    sim.advance(2.2)[0].inspect("compile.py:1")
    sim.advance(5.2)
    for operation in started + sim.start([0]):
        operation.end()
    sim[0].inspect("collective.py:2")
    assert "compile.py:1" in sim.train(2).incident.summary


INBOX = "train.py:17 in serve", MAIN
HANDED = {"op": "broadcast", "root": 0, "path": ["train.py:18 in serve", MAIN]}
LAYER = {"path": ["train.py:5 in handle", "train.py:20 in serve", MAIN]}


def server(sim):
    for relay in sim.relays.values():
        relay.serves, relay.working = True, False
    return sim


def request(sim, idle=0.1, seconds=0.1, **layer):
    sim[0].be_at(*INBOX)
    started = sim.start(set(sim.relays) - {0}, **HANDED)
    for operation in started + sim.advance(idle).start([0], **HANDED):
        operation.end()
    return sim.advance(seconds).together(times=2, **LAYER, **layer)


@on_one_host_or_two
def test_a_server_waits_for_requests_in_a_broadcast_or_outside(make):
    sim = request(request(server(make(4))), idle=70)
    for relay in sim.relays.values():
        relay.be_at(*INBOX)
    pause = report_of(sim.advance(30)).attempts[-1].pause
    assert sim.incidents == [] and (pause.errand.name, pause.work) == ("waiting for requests", "requests")


@pytest.mark.parametrize(
    "stack",
    [
        ("train.py:7 in handle", "train.py:20 in serve", MAIN),
        ("torch/cuda/__init__.py:9 in synchronize", MAIN),
    ],
)
def test_a_source_that_hangs_inside_a_request_is_absent(stack):
    sim = request(request(request(server(Sim()))))
    sim[0].be_at(*stack)
    sim.start([1, 2, 3], **HANDED)
    assert sim.advance(2.5).verdict == ("absent", [0], [])


def test_so_is_any_other_rank_and_a_hang_in_the_model_is_idle():
    sim = request(server(Sim()))
    sim[2].be_at(*INBOX)
    sim.start([0, 1, 3], **HANDED)
    assert sim.advance(2.5).verdict == ("absent", [2], [])
    sim = request(server(Sim()))
    sim[2].be_at("torch/nn/modules/module.py:9 in _call_impl", MAIN)
    assert sim.advance(14).verdict[0] == "idle"


def test_a_long_wait_for_requests_hides_no_later_hang():
    sim = request(server(Sim()))
    for relay in sim.relays.values():
        relay.be_at(*INBOX)
    request(request(sim.advance(60)))
    sim[2].be_at("torch/nn/modules/module.py:9 in _call_impl", MAIN)
    assert sim.advance(14).verdict[0] == "idle" and "WORKLOAD" not in sim.incident.advice


@on_one_host_or_two
def test_a_server_that_becomes_slow_is_found_but_not_one_with_fewer_or_larger_requests(make):
    sim = server(make(2))
    for _ in range(15):
        request(sim)
    for _ in range(12):
        request(request(sim, idle=2.5), seconds=0.4, elements=64)
    assert sim.incidents == []
    for _ in range(42):
        request(sim, idle=0.5, seconds=0.4)
    assert sim.verdict == ("slowdown", [], []) and "400 ms instead of 100 ms" in sim.incident.summary
