"""Holds the native tap to the events of the Python tap."""

from collections import Counter

import pytest

from rankwatch.common.failures import FailureCode
from rankwatch.proto import ring as layout
from support.conformance import ROUNDS, calls_in_python, endings
from support.waiting import until


def test_every_operation(on_both):
    seen, jobs = on_both("conformance.every_operation", size=3, rank=1)
    assert endings(seen) == {"END": 14 * ROUNDS} and seen["native"][-1].step == ROUNDS - 1
    assert calls_in_python(jobs, 1) == {"python": 14, "native": 0}
    assert all(each.signature.call_site.startswith("conformance.py:") for each in seen["native"])


def test_calls_that_differ_in_one_thing_are_told_apart(on_both):
    seen, jobs = on_both("conformance.one_thing_differs")
    assert len({(each.lane.id, each.signature.id) for each in seen["native"][-13:]}) == 13
    assert calls_in_python(jobs) == {"python": 13, "native": 0}


def test_calls_whose_sizes_are_new_need_no_python(on_both):
    seen, jobs = on_both("conformance.sizes_change", size=3)
    # A call is learnt once it has been taken, and an old Gloo takes no all-to-all of lists.
    never_taken = sum(each.ending == "REFUSED" for each in seen["native"][-28:-14])
    assert calls_in_python(jobs) == {"python": 14, "native": never_taken} and never_taken <= 1
    last_round = [each.signature for each in seen["native"][-14:]]
    assert last_round[4].parts == [ROUNDS, ROUNDS + 1, ROUNDS]
    assert last_round[10].send_splits == [2 * ROUNDS**2, 0, 4 * ROUNDS**2]


def test_a_new_thread_is_not_taken_for_an_old_one(on_both):
    seen, _ = on_both("conformance.threads_come_and_go")
    assert [each.signature.thread for each in seen["native"]] == [f"saver-{n // 3}" for n in range(45)]


def test_new_code_is_not_taken_for_old_code(on_both):
    seen, _ = on_both("conformance.code_comes_and_goes")
    sites = [f"generated.py:{1 + number // 3} in <module>" for number in range(120)]
    assert [each.signature.call_site for each in seen["native"]] == sites


def test_a_new_group_is_not_taken_for_an_old_one(on_both):
    seen, _ = on_both("conformance.groups_come_and_go")
    assert [(each.lane.group, each.sequence) for each in seen["native"]] == [
        (1 + n // 3, 1 + n % 3) for n in range(45)
    ]


@pytest.mark.parametrize("program", ["unwaited", "forks", "is_interrupted_in_a_wait"])
def test_ends_are_found_however_the_caller_goes_on(on_both, program):
    seen, jobs = on_both(f"conformance.{program}")
    assert endings(seen) == {"END": ROUNDS} and calls_in_python(jobs)["native"] == 0


def test_a_receive_is_posted_and_then_waited_for(on_both):
    seen, jobs = on_both("conformance.waits_late_and_long")
    for operations in seen.values():
        assert operations[-1].pending[-2:] == [
            layout.END_HIDDEN | layout.POSTED,
            layout.WAITED | layout.BLOCKING,
        ]
        assert (operations[-1].ending, operations[-1].end_flags) == ("END", layout.COARSE)
        assert Counter(each.end_flags for each in operations).most_common(1)[0][0] == layout.WAITED
    assert calls_in_python(jobs)["native"] == 0


def test_a_refused_call_takes_no_number(on_both):
    seen, _ = on_both("conformance.is_refused")
    assert [each.sequence for each in seen["native"] if each.ending == "END"] == list(range(1, ROUNDS + 1))


@pytest.mark.parametrize("where", ["wait", "a_receive", "the_call"])
def test_a_known_call_fails_with_its_code_and_text(on_both, where):
    seen, jobs = on_both(f"conformance.times_out_in_{where}")
    assert endings(seen) == {"END": ROUNDS - 1, "FAILED": 1} and calls_in_python(jobs)["native"] == 0
    assert (
        seen["native"][-1].failure.code == FailureCode.TIMEOUT and "3000" in seen["native"][-1].failure.text
    )


def test_signatures_that_are_forgotten_are_defined_again(on_both):
    def keep_up(ranks, wire):
        """Flat out, a trainer can overwrite signatures before its relay has started."""
        for elements in (5_000, 10_000):
            until(lambda: sum(len(each.signatures) for each in wire.batches[0]) > elements, "the relay")  # noqa: B023
            ranks.allow(f"read-{elements}")
        ranks.succeed()

    seen, _ = on_both("conformance.never_repeats_a_size", size=1, finish=keep_up)
    assert [each.signature.elements for each in seen["native"][::2]] == list(range(1, 15_000))
    assert len({each.signature.id for each in seen["native"][1::2]}) > 1


def test_checkpoints(on_both, folder):
    seen, jobs = on_both("conformance.saves_and_loads", CHECKPOINT=str(folder / "checkpoint"))
    phases = [each.signature.checkpoint_phase for each in seen["native"]]
    assert phases[-3:] == ["save:write", "save:finish", ""] and "load:global_plan" in phases
    assert calls_in_python(jobs) == {"python": len(phases) // ROUNDS, "native": 0}
