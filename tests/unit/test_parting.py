"""The advice leads to where the ranks first parted, on one host and where each has its own."""

import itertools

import pytest

from support.fleet import Fleet
from support.sim import Sim


def through_a_helper(function):
    return "barrier", ["util.py:5 in sync", f"train.py:{len(function)} in {function}", "train.py:99 in main"]


EPOCH, PREVIEW, LOG = map(through_a_helper, ("end_epoch", "preview", "log"))
LOSS = "all_reduce", ["train.py:50 in main"]


@pytest.fixture(params=[1, 3])
def play(request):
    def play(odd, usual):
        """Rank 0 makes the first calls, and the others the second, until they collide or one side ends."""
        sim = Sim(3) if request.param == 1 else Fleet(3, 3)
        for index, (own, theirs) in enumerate(itertools.zip_longest(odd, usual)):
            made = zip(sim.relays.values(), (own, theirs, theirs), strict=True)
            calls = [relay.start(call[0], path=call[1]) if call else relay.finish() for relay, call in made]
            if not own or not theirs or own[0] != theirs[0]:
                return sim.advance(3).incident
            for call in calls:
                call.end()
            sim.advance(0.1 * (index % 20 == 0))
        raise AssertionError("they never collided")

    return play


@pytest.mark.parametrize("ending", [[LOSS], []])
def test_a_surplus_barrier_long_ago(play, ending):
    incident = play([LOSS, PREVIEW, *[EPOCH] * 400, *ending], [LOSS, *[EPOCH] * 400, *ending])
    assert incident.culprits == [0] and incident.advice.startswith(
        "They first parted at collective 2, where rank 0 made a call that ranks 1-2 did not, from"
        " train.py:7 in"
        " preview (through util.py:5 in sync)."
    )


def test_a_skipped_barrier(play):
    incident = play([*[EPOCH] * 9, LOSS], [*[EPOCH] * 4, PREVIEW, *[EPOCH] * 5, LOSS])
    assert (
        "collective 5, where ranks 1-2 made a call that rank 0 did not, from train.py:7 in preview"
        in incident.advice
    )


def test_one_call_too_many_from_a_line_that_all_use(play):
    incident = play([LOG, LOG, LOG, *[EPOCH] * 5, LOSS], [LOG, LOG, *[EPOCH] * 5, LOSS])
    assert "by collective 3: rank 0 made 1 more call than ranks 1-2 from train.py:3 in log" in incident.advice


def test_barriers_in_both_arms_of_a_branch_are_no_parting(play):
    first, rest = through_a_helper("download_first"), through_a_helper("wait_for_the_download")
    assert play([LOSS, first, EPOCH, EPOCH], [LOSS, rest, EPOCH, LOSS]).evidence.partings == []
    incident = play(
        [first, EPOCH, PREVIEW, EPOCH, first, EPOCH, LOSS], [rest, EPOCH, EPOCH, rest, EPOCH, LOSS]
    )
    assert "collective 3" in incident.advice and "in preview" in incident.advice


def test_a_branch_whose_first_calls_happen_to_pair_up(play):
    incident = play([LOSS, PREVIEW, LOG], [LOSS, EPOCH, LOSS])
    assert "collective 2, which rank 0 called from train.py:7 in preview" in incident.advice


def test_a_rank_that_is_some_steps_ahead():
    fleet = Fleet(3, 3).train(0.3)
    fleet[2].steps = 2
    fleet.start([2], "barrier")
    fleet.start([0, 1])
    assert fleet.advance(2).incident.advice.startswith("Rank 2 is 2 optimizer steps ahead of ranks 0-1.")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"op": "barrier"}, {}),
        ({"group": "a"}, {"group": "b"}),
        ({"op": "send", "peer": 1, "elements": 99}, {"op": "recv", "peer": 0}),
    ],
)
def test_a_tie_gives_both_lines(first, second):
    sim = Sim(2, groups={"a": [0, 1], "b": [0, 1]})
    sim[0].start(call_site="one.py:1 in f", **first)
    sim[1].start(call_site="two.py:2 in g", **second)
    incident = sim.advance(3).incident
    assert incident.suspects == [0, 1] and "one.py:1" in incident.advice and "two.py:2" in incident.advice
