import pytest

from rankwatch.proto import ring
from rankwatch.proto.sampling import is_sampled
from support.sim import Sim


def meet(sim, arrivals, transfer=0.001, **call):
    """Ranks start after their own delays, and end together."""
    began, operations = sim.host.now, []
    for rank, delay in sorted(arrivals.items(), key=lambda item: item[1]):
        sim.host.now = max(sim.host.now, began + delay)
        operations.append(sim[rank].start(**call))
    sim.host.now += transfer
    for each in operations:
        each.end(ring.WAITED)


def train(sim, seconds, step, optimizer=True):
    until, index = sim.host.now + seconds, 0
    while sim.host.now < until:
        for relay in sim.relays.values():
            relay.steps += optimizer
        step(index)
        sim.advance(0.1)
        index += 1
    return sim


@pytest.mark.parametrize("optimizer", [True, False])
@pytest.mark.parametrize(("delay", "accused"), [(0.009, False), (0.013, True)])
def test_a_rank_is_a_straggler_from_a_tenth_of_the_step(delay, accused, optimizer):
    sim = Sim(3)
    train(sim, 25, lambda _: meet(sim, {0: 0, 1: delay, 2: 0}), optimizer)
    assert [(each.kind, list(each.culprits)) for each in sim.incidents] == [("straggler", [1])] * accused


def test_steps_of_ten_seconds_are_judged_over_a_longer_window():
    sim = Sim(3, stall_after_seconds=60)
    train(sim, 150, lambda _: (sim.advance(8), meet(sim, {0: 0, 1: 2, 2: 0})))
    assert sim.verdict == ("straggler", [1], []) and sim.incident.open


def test_a_rank_that_is_very_late_now_and_then_is_not_one():
    sim = Sim(3)

    def step(index):
        meet(sim, {0: 0, 1: 0, 2: 0})
        if index % 10 == 0:
            meet(sim, {0: 0.9, 1: 0, 2: 0}, op="barrier")

    assert train(sim, 40, step).incidents == []
    assert sim[0].run.attribution.caused(0) > 15


def test_stages_that_hand_work_to_each_other_are_not_stragglers():
    sim = Sim(2)

    def step(_):
        for sender, seconds in ((0, 0.052), (1, 0.05)):
            receive = sim[1 - sender].start("recv", peer=sender)
            sim.host.now += seconds
            sim[sender].start("send", peer=1 - sender).end(ring.WAITED)
            receive.end(ring.WAITED)

    assert train(sim, 40, step).incidents == []


def test_with_an_unwatched_member_nobody_is_charged():
    sim = Sim(3, watched=[0, 1])
    assert train(sim, 25, lambda _: meet(sim, {0: 0, 1: 0.05})).incidents == []
    assert not sim[0].run.attribution.waited


@pytest.mark.parametrize(
    ("call", "size", "bus_factor"),
    [
        ({"op": "all_reduce"}, 4000, 1.5),
        ({"op": "all_gather"}, 4000, 0.75),
        ({"op": "reduce_scatter"}, 4000, 0.75),
        ({"op": "all_to_all"}, 4000, 0.75),
        ({"op": "broadcast", "root": 0}, 4000, 1),
        ({"op": "reduce", "root": 1}, 4000, 1),
        ({"op": "gather", "root": 1}, 16000, 0.75),
    ],
)
def test_bandwidth_is_by_the_definitions_of_nccl_tests_and_leaves_out_waiting(call, size, bus_factor):
    sim = Sim(4)
    meet(sim, {0: 0, 1: 0.5, 2: 0, 3: 0}, transfer=0.1, elements=1000, **call)
    ((_, op, algorithm, bus),) = sim.advance(0.1)[0].run.attribution.bandwidth.rates()
    assert (op, algorithm, bus) == (
        call["op"],
        pytest.approx(size / 0.1, 0.01),
        pytest.approx(algorithm * bus_factor),
    )


@pytest.mark.parametrize("operations_in_a_step", [2, 16, 48, 89])
def test_the_sample_reaches_every_place_in_a_step(operations_in_a_step):
    chosen = [sequence for sequence in range(100_000) if is_sampled(sequence, 16)]
    assert len(chosen) == pytest.approx(100_000 / 16, rel=0.05)
    assert len({sequence % operations_in_a_step for sequence in chosen}) == operations_in_a_step


def test_among_very_many_brief_waits_each_rank_is_still_charged_its_own():
    """Rank 1 is a little late for each of 200 operations in a step, and rank 2 very late for one."""
    sim = Sim(3)

    def step(_):
        for _ in range(200):
            meet(sim, {0: 0, 1: 0.0003, 2: 0}, transfer=0.0001, flags=None)
        meet(sim, {0: 0, 1: 0, 2: 0.02}, flags=None)

    attribution = train(sim, 20, step)[0].run.attribution
    steps = sim[0].steps
    assert attribution.caused(1) == pytest.approx(steps * 200 * 0.0003, rel=0.1)
    assert attribution.caused(2) == pytest.approx(steps * 0.02, rel=0.02)
    assert sim.verdict == ("straggler", [1], [])
