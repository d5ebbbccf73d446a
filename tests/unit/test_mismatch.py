import pytest

from support.sim import PEER_LOST_TEXT, Sim


@pytest.mark.parametrize(
    ("usual", "odd", "said"),
    [
        (
            {},
            {"op": "broadcast", "root": 0},
            "Rank 2 called broadcast where 3 other ranks called all_reduce.",
        ),
        ({}, {"elements": 9}, "float32[9]"),
        ({}, {"dtype": "int32"}, "int32[8]"),
        ({"reduce_op": "sum"}, {"reduce_op": "max"}, "op=max"),
        ({"op": "broadcast", "root": 0}, {"op": "broadcast", "root": 1}, "root=1"),
        (
            {"op": "all_gather", "parts": [1, 1, 2, 4]},
            {"op": "all_gather", "parts": [4, 2, 1, 1]},
            "[4,2,1,1]",
        ),
    ],
)
def test_the_minority_is_named_at_once(usual, odd, said):
    sim = Sim().together(times=3)
    sim.start([0, 1, 3], **usual)
    sim.start([2], **odd)
    assert sim.advance(0.1).verdict == ("mismatch", [2], [])
    assert said in sim.incident.summary
    assert (sim.incident.severity, sim.incident.evidence.sequence) == ("critical", 4)


def test_a_tie_has_only_suspects():
    sim = Sim()
    sim.start([0, 1])
    sim.start([2, 3], elements=9)
    assert sim.advance(0.1).verdict == ("mismatch", [], [0, 1, 2, 3])


def test_an_early_majority_is_not_believed_while_others_can_overturn_it():
    sim = Sim(5)
    sim.start([0, 1], elements=9)
    sim.start([2])
    sim.advance(3)
    sim.start([3, 4])
    assert sim.advance(0.1).verdict == ("mismatch", [0, 1], [])


def test_unwatched_members_could_be_the_majority():
    sim = Sim(8, watched=[0, 1, 2]).advance(2)
    sim.start([0, 1])
    sim.start([2], elements=9)
    assert sim.advance(1.5).verdict == ("mismatch", [], [0, 1, 2])


def test_a_refused_call_takes_no_number():
    sim = Sim()
    refused = sim[1].start(elements=9, flags=None)
    others = sim.start([0, 2, 3])
    sim.advance(0.2)
    refused.refuse()
    for started in [*others, sim[1].start()]:
        started.end()
    assert sim.advance(3).incidents == []


def test_racing_threads_make_suspects():
    sim = Sim()
    sim.start([0, 1, 3])
    sim[2].start(elements=9, raced=True)
    assert sim.advance(0.1).verdict == ("mismatch", [], [0, 1, 2, 3])


def test_the_deaths_that_it_causes_are_evidence():
    sim = Sim(3)
    ops = [*sim.start([0, 2]), sim[1].start(elements=6007)]
    sim[0].die(-6)
    ops[1].fail(PEER_LOST_TEXT)
    sim[2].raise_and_exit(f"RuntimeError: {PEER_LOST_TEXT}")
    assert sim.advance(3).verdict == ("mismatch", [1], [])
    consequences = [(list(each.ranks), each.code) for each in sim.incident.evidence.consequences]
    assert consequences == [([2], "peer_lost"), ([0], "")]


def test_uneven_all_to_all_is_healthy():
    sim = Sim(3)
    for rank in range(3):
        sim[rank].start("all_to_all", elements=rank, send_splits=[rank] * 3, receive_splits=[0, 1, 2]).end()
    assert sim.advance(3).incidents == []


@pytest.mark.parametrize(
    ("expected", "verdict"), [([3, 1, 1], ("mismatch", [], [0, 1])), ([3, 1, 3], ("mismatch", [1], []))]
)
def test_all_to_all_names_the_pair(expected, verdict):
    sim = Sim(3)
    for rank in range(3):
        sim[rank].start("all_to_all", send_splits=[1], receive_splits=expected if rank == 1 else [1]).end()
    assert sim.advance(0.1).verdict == verdict
    assert "rank 0 sends 1 element to rank 1, which expects 3" in sim.incident.summary


@pytest.mark.parametrize(
    ("backend", "room", "wrong"), [("gloo", 4, True), ("gloo", 9, False), ("nccl", 9, True)]
)
def test_a_message_must_fit_its_receive(backend, room, wrong):
    sim = Sim(2, backend=backend)
    sim[0].start("send", peer=1).end()
    sim[1].start("recv", peer=0, elements=room).end()
    assert [list(each.suspects) for each in sim.advance(0.1).incidents] == [[0, 1]] * wrong


def test_ranks_disagree_on_the_members_of_a_new_group():
    sim = Sim(3).together("init_process_group")
    sim.start([0, 1], "new_group", members=[0, 1])
    sim.start([2], "new_group", members=[1, 2])
    assert sim.advance(0.1).verdict == ("mismatch", [2], [])
    assert "ranks=[1-2]" in sim.incident.summary


def test_where_they_parted_is_shown_though_the_hang_comes_late():
    sim = Sim().together(times=5)
    sim[1].steps = 1
    for rank in range(4):
        sim[rank].start(call_site="train.py:30 in validate" if rank == 1 else "train.py:10 in step").end()
    assert sim.together(times=300).advance(3).incidents == []
    sim.start([0, 2, 3])
    sim.start([1], "barrier")
    evidence = sim.advance(0.1).incident.evidence
    assert [(divergence.kind, divergence.sequence) for divergence in evidence.partings] == [
        ("call_site", 6),
        ("step", 6),
    ]
    assert (
        "rank 1 made a call that ranks 0,2-3 did not, from train.py:30 in validate"
        in evidence.partings[0].text
    )
    assert [call.sequence for call in evidence.sides[0].recent] == [302, 303, 304, 305, 306]


def test_a_silent_mismatch_stays_open_and_recurrences_join_it():
    sim = Sim()
    for _ in range(2):
        for rank in range(4):
            sim[rank].start(dtype="int32" if rank == 3 else "float32").end()
        for _ in range(50):
            sim.together(times=3).advance(0.1)
    assert sim.verdict == ("mismatch", [3], [])
    assert sim.incident.open and sim.incident.evidence.sequence == 1
    assert any(note.startswith("Again at collective 152") for note in sim.incident.evidence.notes)
    sim.start([0, 2, 3])
    assert [(each.kind, list(each.culprits)) for each in sim.advance(3).incidents] == [
        ("absent", [1]),
        ("mismatch", [3]),
    ]


def test_a_reduce_op_that_is_not_known_agrees_with_any():
    sim = Sim()
    for started in [*sim.start([0, 1, 2], reduce_op="max"), sim[3].start()]:
        started.end()
    assert sim.advance(1).incidents == []
