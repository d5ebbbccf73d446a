"""Jobs that are bound by input, compute and communication are told apart."""

import math

import pytest

from rankwatch.daemon.evaluate.carrying import CARRIED_MODULES
from rankwatch.daemon.sources.step_shares import read_shares
from rankwatch.history.carryovers import CarryoverFiles
from rankwatch.history.step_splits import add_step_splits, conclude
from rankwatch.proto import ring
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import JobReport
from rankwatch.proto.v1.step_split_pb2 import StepShares
from support.fleet import Fleet
from support.pace import report_of
from support.sim import TICK, Host, Sim

on_one_host_and_two = pytest.mark.parametrize(
    "make", [lambda: Sim(2), lambda: Fleet(2, hosts=2)], ids=["one host", "two hosts"]
)


def arrive(sim, loading, computing, call, sampled=True, has_loader=True, workers=False):
    """Each rank loads, computes and then calls. All times are in ticks, by rank."""
    started, ends = [], [a + b for a, b in zip(loading, computing, strict=True)]
    for rank, relay in sim.relays.items():
        relay.began = relay.host.stamp()
        if sampled:
            loaded = relay.began + int(loading[rank] * TICK * 1e9)
            relay.batch.step_samples.times.add(
                since_ns=relay.began, until_ns=loaded, awaits_input=True, awaits_workers=workers
            )
            relay.batch.step_samples.has_loader = has_loader
    for tick in range(1, max(ends) + 1):
        sim.advance(TICK)
        started += [call(relay) for rank, relay in sim.relays.items() if ends[rank] == tick]
    return started


def train(sim, count=12, loading=(0, 0), computing=(1, 1), transfer=0, call=None, end=None, **seen):
    for number in range(count):
        turn = loading(number) if callable(loading) else loading
        work = computing(number) if callable(computing) else computing
        started = arrive(sim, turn, work, call or (lambda relay: relay.start()), **seen)
        sim.advance(transfer * TICK)
        for operation in started:
            (end or (lambda each: each.end(ring.WAITED)))(operation)
        for relay in sim.relays.values():
            relay.steps += 1
            if seen.get("sampled", True):
                relay.batch.step_samples.times.add(since_ns=relay.began, until_ns=relay.host.stamp())
    return sim


def split_of(sim):
    return report_of(sim.advance(2)).step_split


def ticks(split):
    return [
        round(each / TICK, 1)
        for each in (split.input_seconds, split.communication_seconds, split.rest_seconds)
    ]


@on_one_host_and_two
@pytest.mark.parametrize(
    ("bound_by", "parts"), [("input", [3, 1, 1]), ("communication", [1, 3, 1]), ("compute", [1, 1, 3])]
)
def test_the_three_kinds_are_told_apart(make, bound_by, parts):
    split = split_of(train(make(), loading=[parts[0]] * 2, transfer=parts[1], computing=[parts[2]] * 2))
    assert (split.bound_by, ticks(split), list(split.caveats)) == (bound_by, parts, [])
    assert [(each.group, each.op) for each in split.communication] == [("default_pg", "all_reduce")]
    assert split.summary.startswith(f"The job is bound by {bound_by}: of a step of 500 ms, ")


def slow_in_turn(usual):
    return lambda number: (usual + 4, usual) if number % 2 else (usual, usual + 4)


@on_one_host_and_two
@pytest.mark.parametrize("loading", [(0, 4), slow_in_turn(0)], ids=["always one", "in turn"])
def test_waiting_for_a_peer_that_waits_for_input_is_inputs_fault(make, loading):
    assert ticks(split_of(train(make(), loading=loading, transfer=1))) == [4, 1, 1]


@on_one_host_and_two
@pytest.mark.parametrize(
    ("loading", "workers", "verdicts"),
    [((2, 3), True, []), ((0, 3), True, [("straggler", [1])]), ((2, 3), False, [("straggler", [1])])],
    ids=["out of phase", "slower workers", "no workers"],
)
def test_a_late_rank_costs_nothing_while_its_peer_waits_for_workers_too(make, loading, workers, verdicts):
    sim = train(make(), 60, loading=loading, workers=workers)
    assert sim.verdicts == verdicts
    assert (report_of(sim).split.waits > 3) == bool(verdicts)


def test_waiting_for_a_peer_that_computes_is_computes_fault():
    assert ticks(split_of(train(Sim(2), loading=(1, 1), computing=slow_in_turn(1)))) == [1, 0, 5]


def test_of_ddps_buckets_only_the_wait_after_the_last_counts():
    sim = Sim(2)
    for _ in range(10):
        buckets = [sim.advance(2 * TICK).start(flags=None, elements=size) for size in (8, 9, 10)]
        sim.advance(TICK)
        for operation in (each for bucket in buckets for each in bucket):
            operation.end()
        for relay in sim.relays.values():
            relay.steps += 1
    assert ticks(split_of(sim)) == [0, 1, 6]


@pytest.mark.parametrize("waited", [0, 1])
def test_an_asynchronous_call_counts_from_the_wait(waited):
    sim = Sim(2)
    for _ in range(10):
        started = sim.start(flags=ring.POSTED)
        sim.advance(3 * TICK)
        for operation in started * waited:
            operation.pending(ring.WAITED | ring.BLOCKING)
        sim.advance(TICK)
        for operation in started:
            operation.end()
            operation.relay.steps += 1
    assert ticks(split_of(sim)) == [0, waited, 4 - waited]


def test_many_brief_calls_add_up():
    sim = Sim(2)
    for _ in range(10):
        for _ in range(40):
            started = sim.start(flags=None)
            sim.host.now += TICK / 20
            for operation in started:
                operation.end(ring.WAITED)
        for relay in sim.relays.values():
            relay.steps += 1
        sim.advance(TICK)
    assert ticks(split_of(sim)) == [0, 2, 1]


def test_a_pause_is_no_part_of_a_step():
    sim = train(Sim(2), computing=(2, 2))
    sim[0].expect("evaluation", 60)
    train(sim, 1, loading=(50, 0))
    sim[0].expect()
    assert ticks(split_of(train(sim, computing=(2, 2)))) == [0, 0, 2]


@pytest.mark.parametrize(
    ("seen", "caveat", "words"),
    [
        ({"sampled": False}, "not_sampled", "ptrace is denied"),
        ({"has_loader": False}, "no_loader", "no DataLoader"),
    ],
)
def test_input_that_cannot_be_seen_is_not_called_compute(seen, caveat, words):
    sim = Sim(2)
    sim[0].batch.step_samples.problem = "ptrace is denied" * (caveat == "not_sampled")
    split = split_of(train(sim, computing=(3, 3), transfer=1, **seen))
    assert (split.bound_by, list(split.caveats), split.HasField("input_seconds")) == ("", [caveat], False)
    assert "75% is compute or input" in split.summary and words in split.summary


def test_communication_can_be_the_answer_without_samples():
    assert split_of(train(Sim(2), transfer=3, sampled=False)).bound_by == "communication"


def test_a_wait_for_an_unwatched_rank_is_not_called_communication():
    split = split_of(train(Sim(3, watched=[0, 1]), transfer=3))
    assert (split.bound_by, list(split.caveats)) == ("", ["unwatched_ranks"])


def test_a_job_without_an_optimizer_says_so():
    split = split_of(Sim(2).train(3))
    assert (split.steps, list(split.caveats)) == (0, ["no_optimizer"]) and "no optimizer" in split.summary


def on_gpu(op="all_reduce", timed=None):
    def call(relay):
        operation = relay.start(op, flags=None)
        relay.batch.events.flags[-1] = ring.BEING_TIMED * bool(timed)
        return operation

    def end(operation):
        operation.end(ring.COARSE)
        if timed:
            nanoseconds = int(timed * TICK * 1e9)
            operation.relay.event(ring.TIMED, operation.lane, operation.sequence, 1, nanoseconds, ring.WAITED)

    return {"call": call, "end": end, "transfer": 3}


@pytest.mark.parametrize(
    ("options", "bound_by", "words"),
    [
        (on_gpu(timed=3), "communication", "75% is exposed communication (all_reduce in default_pg)"),
        (on_gpu(), "", "100% is compute or untimed communication"),
        (on_gpu("all_gather", timed=3), "", "may overlap with compute"),
        (on_gpu(timed=3) | {"loading": (5, 5)}, "input", "the GPU may be busy"),
    ],
)
def test_on_a_gpu_only_device_timing_counts(options, bound_by, words):
    split = split_of(train(Sim(2, backend="nccl"), **options))
    assert split.bound_by == bound_by and words in split.summary


def test_the_split_outlives_its_sidecar(tmp_path):
    carryovers = CarryoverFiles(tmp_path, CARRIED_MODULES)
    sim = train(Sim(2, host=Host(carryovers=carryovers)), 40, loading=(3, 3))
    before = split_of(sim)
    carryovers.close()
    for relay in sim.relays.values():
        for batch in relay._sent:
            batch.ClearField("step_samples")  # a relay sends them once
    sim.host.restart(carryovers)
    after = split_of(sim)
    assert (after.steps, ticks(after)) == (before.steps, [3, 0, 1])


def test_attempts_are_weighed_by_their_steps():
    attempts = [
        Attempt(step_split={"steps": 30, "seconds": 1, "input_seconds": 0.8}),
        Attempt(
            step_split={"steps": 10, "seconds": 1, "input_seconds": 0, "communication": [{"seconds": 0.4}]}
        ),
        Attempt(step_split={"caveats": ["no_optimizer"]}),
    ]
    for each in attempts:
        conclude(each.step_split)
    report = JobReport()
    add_step_splits(report, attempts)
    assert (report.step_split.bound_by, report.step_split.steps, ticks(report.step_split)) == (
        "input",
        40,
        [6, 1, 3],
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"seconds": math.nan},
        {"until": math.inf},
        {"steps": 0},
        {"ranks": 0},
        {"communication": [{"seconds": -1}]},
    ],
)
def test_a_hosts_nonsense_is_left_out(wrong):
    sound = {"step": 5, "steps": 1, "until": 10, "seconds": 1, "ranks": 1}
    assert len(list(read_shares(StepShares(steps=[sound | wrong, sound]), 0))) == 1
