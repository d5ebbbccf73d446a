"""Random jobs: hosts, groups, schedules, run-ahead, late deliveries and lost events."""

import random
from collections import deque
from dataclasses import dataclass, replace

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from rankwatch.proto import ring
from support.fleet import Fleet
from support.sim import TICK, Sim

STALL_AFTER = 2.0
# No healthy rank computes, or relay lags, for longer than this many ticks.
LONGEST_PAUSE = 4

KINDS = ["absent", "exited", "mismatch"]
FAULTS = st.sampled_from(KINDS)
# Shrinking a failure would take many minutes.
seeded = settings(derandomize=True, deadline=None, database=None, phases=[Phase.generate], max_examples=150)


@dataclass(frozen=True)
class Step:
    """One collective, or one message from the first member to the second."""

    group: str
    members: tuple
    op: str
    elements: int


@dataclass(frozen=True)
class Plan:
    size: int
    groups: dict
    steps: list
    run_ahead: int
    loss: float
    seed: int
    hosts: int


@st.composite
def plans(draw):
    size = draw(st.integers(2, 7))
    subsets = st.lists(st.integers(0, size - 1), min_size=2, unique=True)
    groups = {"0": list(range(size))}
    groups |= {
        f"g{index}": sorted(members) for index, members in enumerate(draw(st.lists(subsets, max_size=4)))
    }
    steps = []
    for _ in range(draw(st.integers(1, 30))):
        name = draw(st.sampled_from(sorted(groups)))
        op = draw(st.sampled_from(["all_reduce", "all_gather", "broadcast", "message"]))
        members = draw(st.permutations(groups[name]))[:2] if op == "message" else groups[name]
        steps.append(Step(name, tuple(members), op, draw(st.integers(1, 3))))
    steps.append(Step("0", tuple(range(size)), "all_reduce", 1))
    run_ahead, loss = draw(st.sampled_from([1, 3, 100])), draw(st.sampled_from([0, 0, 0.05, 0.3]))
    return Plan(
        size, groups, steps, run_ahead, loss, draw(st.integers(0, 2**16)), draw(st.integers(1, min(size, 3)))
    )


class Cluster:
    """Each rank enqueues its steps up to `run_ahead` ahead of its device, which runs them in order."""

    def __init__(self, plan, *faults, signalled=False):
        """Each fault is its kind, its rank, and the step at which it strikes."""
        self.plan, self.faults = plan, {(rank, at): kind for kind, rank, at in faults}
        self.struck = set()
        options = {"groups": plan.groups, "backend": "gloo" if plan.run_ahead == 1 else "nccl"}
        self.sim = Fleet(plan.size, plan.hosts, **options) if plan.hosts > 1 else Sim(plan.size, **options)
        self.random = random.Random(plan.seed)
        self.todo = [
            deque(i for i, s in enumerate(plan.steps) if rank in s.members) for rank in range(plan.size)
        ]
        self.queued = [deque() for _ in range(plan.size)]
        self.busy, self.lag = [0] * plan.size, [0] * plan.size
        self.gone = set()
        if signalled:
            for relay in self.sim.relays.values():
                relay.signal()
            self.sim.train(2.5)

    def run(self):
        quiet = 0
        while quiet < (STALL_AFTER + 4) / TICK or any(self.busy):
            order = self.random.sample(range(self.plan.size), self.plan.size)
            for rank in order:
                self._disturb_relay(rank)
            moved = [self._enqueue(rank) for rank in order] + [self._execute(rank) for rank in order]
            quiet = 0 if any(moved) else quiet + 1
            self.sim.advance(TICK)
        return self.sim

    def _disturb_relay(self, rank):
        relay = self.sim[rank]
        relay.losing = self.random.random() < self.plan.loss
        self.lag[rank] = (
            self.lag[rank] - 1 if self.lag[rank] else self.random.choice([0, 0, 1, LONGEST_PAUSE])
        )
        relay.silent = self.lag[rank] > 0

    def _enqueue(self, rank):
        moved = False
        self.busy[rank] -= self.busy[rank] > 0
        while self.todo[rank] and not self.busy[rank] and len(self.queued[rank]) < self.plan.run_ahead:
            index = self.todo[rank].popleft()
            fault = self.faults.pop((rank, index), None)
            self.struck.add((fault, index))
            if fault == "pauses":
                self.todo[rank].appendleft(index)
                self.busy[rank] = round(3 * STALL_AFTER / TICK)
                return True
            if fault in ("absent", "exited"):
                self.todo[rank].clear()
                if fault == "exited":
                    self.sim[rank].die(-9)
                    self.gone.add(rank)
                return True
            self.queued[rank].append((index, self._start(rank, self.plan.steps[index], fault)))
            self.busy[rank] = self.random.choice([0, 0, 0, 1, LONGEST_PAUSE])
            moved = True
        return moved

    def _start(self, rank, step, odd):
        fields = {"elements": step.elements, "dtype": "int32" if odd else "float32"}
        synchronous = self.plan.run_ahead == 1
        fields["flags"] = ring.WAITED | ring.BLOCKING if synchronous else ring.WAITED
        if step.op == "message":
            op, peer = ("send", step.members[1]) if rank == step.members[0] else ("recv", step.members[0])
            return self.sim[rank].start(op, step.group, peer=peer, **fields)
        root = step.members[0] if step.op == "broadcast" else None
        return self.sim[rank].start(step.op, step.group, root=root, **fields)

    def _execute(self, rank):
        if not self.queued[rank]:
            return False
        index = self.queued[rank][0][0]
        members = self.plan.steps[index].members
        ready = all(self.queued[m] and self.queued[m][0][0] == index and m not in self.gone for m in members)
        if not ready or ("mismatch", index) in self.struck:
            return False
        for member in members:
            self.queued[member].popleft()[1].end()
        if not self.plan.steps[index + 1 :]:
            for member in members:
                self.sim[member].finish()
        return True


@seeded
@given(plans(), st.booleans())
def test_without_a_fault_no_incident_ever_opens(plan, signalled):
    cluster = Cluster(plan, signalled=signalled)
    assert cluster.run().incidents == []
    assert not any(cluster.todo) and not any(cluster.queued)


@pytest.mark.parametrize("fault", KINDS)  # as one test, it can outlast its time limit on a busy machine
@settings(seeded, max_examples=134)
@given(plans(), st.booleans(), st.data())
def test_with_one_fault_no_innocent_rank_is_ever_named(fault, plan, signalled, data):
    at = data.draw(st.integers(0, len(plan.steps) - 1))
    members = plan.steps[at].members
    culprit = data.draw(st.sampled_from(members))
    sim = Cluster(plan, (fault, culprit, at), signalled=signalled).run()
    assert sim.host.ever_blamed <= {culprit}
    assert len(sim.incidents) <= 1
    if not plan.loss:
        tie = fault == "mismatch" and len(members) == 2
        assert sim.verdict == ((fault, [], sorted(members)) if tie else (fault, [culprit], []))


@seeded
@given(plans(), st.data())
def test_when_a_long_pause_ends_no_other_rank_is_named(plan, data):
    at = data.draw(st.integers(0, len(plan.steps) - 1))
    culprit = data.draw(st.sampled_from(plan.steps[at].members))
    cluster = Cluster(plan, ("pauses", culprit, at))
    sim = cluster.run()
    assert not any(cluster.todo) and not any(cluster.queued)
    assert sim.host.ever_blamed <= {culprit}
    assert not any(each.open for each in sim.incidents)
    if not plan.loss:
        assert all((each.kind, each.culprits) == ("absent", [culprit]) for each in sim.incidents)


def fault_in(plan, kind, data):
    at = data.draw(st.integers(0, len(plan.steps) - 1))
    return kind, data.draw(st.sampled_from(plan.steps[at].members)), at


@seeded
@given(plans(), FAULTS, FAULTS, st.data())
def test_with_two_faults_no_third_rank_is_ever_named(plan, first, second, data):
    faults = fault_in(plan, first, data), fault_in(plan, second, data)
    assume(faults[0][2] != faults[1][2])  # in one collective, two could outvote the rest
    sim = Cluster(plan, *faults).run()
    assert sim.host.ever_blamed <= {rank for _, rank, _ in faults}
    assert len(sim.incidents) <= 2 and (sim.incidents or plan.loss)


@settings(seeded, max_examples=60)
@given(plans(), plans(), st.sampled_from(["absent", "exited"]), st.data())
def test_faults_in_separate_groups_are_two_incidents(plan, other, kind, data):
    def moved(members):
        return tuple(plan.size + member for member in members)

    size = plan.size + other.size
    groups = {f"a{name}": members for name, members in plan.groups.items()}
    groups |= {f"b{name}": moved(members) for name, members in other.groups.items()}
    steps = [replace(step, group=f"a{step.group}") for step in plan.steps]
    steps += [replace(step, group=f"b{step.group}", members=moved(step.members)) for step in other.steps]
    both = replace(plan, size=size, groups=groups, steps=steps, loss=0)
    _, rank, at = fault_in(other, "mismatch", data)
    faults = fault_in(plan, kind, data), ("mismatch", plan.size + rank, len(plan.steps) + at)
    incidents = {each.kind: each for each in Cluster(both, *faults).run().incidents}
    assert incidents.keys() == {kind, "mismatch"} and incidents[kind].culprits == [faults[0][1]]
    assert faults[1][1] in [*incidents["mismatch"].culprits, *incidents["mismatch"].suspects]
