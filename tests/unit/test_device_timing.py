"""Who is charged when only a GPU's wait is timed, or only some of a rank's groups are."""

import itertools
from functools import partial

import pytest

from rankwatch.present.views.report import closing_lines
from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import finish, report_of, steps
from support.sim import Sim


def timed(relay, seconds, span=None, group="0", weight=1):
    operation = relay.start(group=group, flags=None)
    relay.batch.events.flags[-1] |= ring.BEING_TIMED
    operation.end(ring.COARSE)
    for duration, flags in [*([(span, ring.POSTED)] if span else []), (seconds, ring.WAITED)]:
        relay.event(ring.TIMED, operation.lane, operation.sequence, weight, int(duration * 1e9), flags)


def train(sim, step):
    for _ in range(250):
        for relay in sim.relays.values():
            relay.steps += 1
        step()
        sim.advance(0.1)
    return [(each.kind, list(each.culprits), list(each.suspects)) for each in sim.incidents]


@pytest.fixture(params=["one host", "two hosts"])
def job(request):
    return (
        partial(Sim, 4, backend="nccl")
        if request.param == "one host"
        else partial(Fleet, 4, 2, backend="nccl")
    )


@pytest.mark.parametrize(("its_span", "verdicts"), [(0.02, [("straggler", [3], [])]), (0.05, [])])
def test_a_short_wait_is_lateness_only_if_the_call_was_late_too(job, its_span, verdicts):
    sim = job()

    def step():
        for rank in range(4):
            timed(sim[rank], *((0.02, its_span) if rank == 3 else (0.05, 0.05)))

    assert train(sim, step) == verdicts


@pytest.mark.parametrize(("group", "verdict"), [("pair", ([], [3])), ("everyone", ([3], []))])
def test_a_rank_that_also_waits_for_others_untimed_is_only_a_suspect(job, group, verdict):
    sim = job(groups={"pair": [2, 3], "everyone": [0, 1, 2, 3]})

    def step():
        for operation in sim.start(group=group, flags=None):
            operation.end(ring.COARSE)
        for rank in range(4):
            timed(sim[rank], 0.02 if rank == 3 else 0.05)

    assert train(sim, step) == [("straggler", *verdict)]
    assert ("may only pass the delay on" in sim.incident.advice) == (group == "pair")


def with_a_gap(sim):
    sim[3].batch.measurement_gaps.append("a slow GPU is not named")
    return steps(sim, 60)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_report_clears_no_rank_whose_gpu_was_not_timed(job, has_ended):
    sim = with_a_gap(job())
    report = report_of(finish(sim) if has_ended else sim, host=0)
    assert report.notes == ["A slow GPU is not named. Waits for such a GPU may count as training."]
    assert list(closing_lines(report, "ID"))[-1] == "a slow GPU is not named; more: rankwatch report ID"


def test_a_slowdown_says_that_a_gpu_was_not_timed(job):
    sim = steps(with_a_gap(job()), 100, compute=0.4)
    assert sim.verdict == ("slowdown", [], [])
    assert "On rank 3, a slow GPU is not named." in sim.incident.evidence.notes


def test_a_seldom_used_group_that_the_sample_misses_is_not_untimed():
    sim, counter = Sim(4, backend="nccl", groups={"pair": [2, 3]}), itertools.count()
    for rank in (2, 3):
        timed(sim[rank], 0.001, group="pair", weight=2)
    sim.advance(11)

    def step():
        for operation in sim.start(group="pair", flags=None) if next(counter) % 40 == 20 else ():
            operation.end(ring.COARSE)
        for rank in range(4):
            timed(sim[rank], 0.02 if rank == 3 else 0.05)

    assert train(sim, step) == [("straggler", [3], [])]


def test_a_group_whose_first_timing_is_on_its_way_is_not_untimed():
    sim, counter, late = Sim(4, backend="nccl", groups={"pair": [2, 3]}), itertools.count(), []

    def step():
        number = next(counter)
        for operation in sim.start(group="pair", flags=None) if number in (5, 150) else ():
            operation.relay.batch.events.flags[-1] |= ring.BEING_TIMED
            late.append(operation)
        while late and number in (14, 159):
            operation = late.pop()
            operation.end(ring.COARSE)
            operation.relay.event(ring.TIMED, operation.lane, operation.sequence, 1, 1_000, ring.WAITED)
        for rank in range(4):
            timed(sim[rank], 0.02 if rank == 3 else 0.05)

    for rank in (2, 3):
        sim[rank].use("pair")
    assert train(sim, step) == [("straggler", [3], [])]
