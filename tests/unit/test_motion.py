"""Whether a busy rank computes or spins."""

import itertools

import pytest

from rankwatch.client.relay.loops import Place
from rankwatch.client.relay.motion import CpuUse, Motion


def computes(lines, seconds, kernel_share=0.0, faults_a_second=0, file="train.py"):
    motion, lines = Motion(0), itertools.cycle(lines)
    for now in range(seconds):
        use = CpuUse(now * (1 - kernel_share), now * kernel_share, now * faults_a_second)
        motion.add_look([Place(file, next(lines)), Place("queue.py", 171)], use, now)
    return motion.is_computing(seconds)


@pytest.mark.parametrize("places", [1, 3, 8])
def test_a_tight_loop_counts_as_work_for_five_minutes(places):
    assert computes(range(places), 290) and not computes(range(places), 320)


def test_a_wide_loop_counts_for_good():
    assert computes(range(20), 2_000)


def test_so_does_one_that_is_nearly_always_in_one_call():
    assert computes([line for rare in range(1, 20) for line in [0] * 200 + [rare]], 10_000)


def test_a_poll_at_one_place_is_no_work_unless_its_time_goes_to_page_faults():
    assert not computes([1], 5, kernel_share=0.3)
    assert computes([1], 5, kernel_share=0.3, faults_a_second=20_000)
    assert computes([1, 2], 5, kernel_share=0.3)


@pytest.mark.parametrize(
    ("loop", "is_work"),
    [
        ("while True:\n    pass", False),
        ("while not state.done:\n    continue", False),
        ("while not stop.is_set():\n    pass", False),
        ("while not (folder / 'done').exists():\n    pass", False),
        ("while True:\n    try: return inbox.get_nowait()\n    except Empty: continue", False),
        ("while True:\n    hash(data)", True),
        ("while len(found) < limit:\n    found = found + [0]", True),
        ("while step():\n    pass", True),
        ("while total < limit:\n    total += total % 7", True),
        ("while (\n", True),
    ],
)
def test_an_empty_loop_is_no_work(tmp_path, loop, is_work):
    (file := tmp_path / "train.py").write_text(loop)
    assert computes([1, 2], 5, file=str(file)) == is_work


def test_where_no_stack_can_be_read_a_busy_rank_works():
    motion = Motion(0)
    motion.add_look([], CpuUse(1_000, 1_000, 0), 1_000)
    assert motion.is_computing(1_001)


@pytest.mark.parametrize(
    ("line", "has_gpu", "faults_a_second", "is_work"),
    [
        ("total += loss.item()", True, 0, False),
        ("total += loss.item()", True, 40, True),
        ("total += loss.item()", False, 0, True),
        ("digest = sha256(data)", True, 0, True),
    ],
)
def test_a_wait_for_a_gpu_spins_but_a_loop_around_one_works(
    tmp_path, line, has_gpu, faults_a_second, is_work
):
    (file := tmp_path / "train.py").write_text(line)
    motion = Motion(0, has_gpu)
    for now in range(5):
        motion.add_look([Place(str(file), 1)], CpuUse(now, 0, 0, now * faults_a_second, now), now)
    assert motion.is_computing(5) == is_work
