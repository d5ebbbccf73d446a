"""What a relay may keep back for its next batch, and what it may not."""

import os
import signal
import time

import pytest

from rankwatch.client.relay.batches import BatchReader
from rankwatch.client.relay.trainer import Trainer
from rankwatch.common.handover import Descriptors
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.hooks.ring.relay_process import make_ring
from rankwatch.proto import ring as layout


@pytest.fixture
def ring():
    made, fd = make_ring()
    os.close(fd)
    return made


@pytest.fixture
def signal_pipe():
    ends = os.pipe2(os.O_NONBLOCK)
    yield ends
    for fd in ends:
        os.close(fd)


@pytest.fixture
def trainer(ring, signal_pipe, monkeypatch):
    """The thread that watches it never gets a turn."""
    monkeypatch.setattr("rankwatch.client.relay.trainer.start_thread", lambda name, work: None)
    return Trainer(os.getpid(), ring, Descriptors(-1, signal_pipe[0], signal_pipe[0]))


@pytest.mark.parametrize(
    ("calls", "news", "flowing"),
    [
        (100, None, True),
        (0, None, False),
        (3, None, False),
        (3_000, None, False),
        (100, lambda recorder, trainer: recorder.blind_spot("a reason"), False),
        (100, lambda recorder, trainer: recorder.define_signature(1, {"parts": [1] * 150_000}), False),
        (100, lambda recorder, trainer: setattr(trainer, "stop_signal_ns", 5), False),
        (100, lambda recorder, trainer: setattr(trainer, "end", object()), False),
    ],
)
def test_only_a_rank_that_is_busy_and_has_no_other_news_is_flowing(ring, trainer, calls, news, flowing):
    recorder = Recorder(ring)
    lane, reader = recorder.new_lane("COLLECTIVE"), BatchReader(ring, trainer)
    reader.next_batch()
    for _ in range(calls):
        recorder.end(layout.END, lane, recorder.start(lane, 1))
    if news:
        news(recorder, trainer)
    assert (reader.is_flowing(), reader.is_flowing()) == (flowing, False)


def test_a_batch_is_not_complete_without_a_signal_that_came_before_it(ring, trainer, signal_pipe):
    reader = BatchReader(ring, trainer)
    assert reader.next_batch().stop_signal_ns == 0
    os.write(signal_pipe[1], bytes([signal.SIGTERM]))
    left_at = ring.words[layout.SIGNAL_UNREAD_NS] = time.monotonic_ns()
    batch = reader.next_batch()
    assert batch.stop_signal_ns == left_at < batch.complete_until_ns


def test_suspensions_are_looked_for_only_once_that_is_asked(trainer, monkeypatch):
    def after_a_gap():
        later = time.monotonic_ns() + 5 * 10**9
        monkeypatch.setattr(time, "monotonic_ns", lambda: later)
        return trainer.suspensions()

    assert trainer.suspensions() == after_a_gap() == []
    trainer.watch_for_suspensions()
    ((since, until),) = after_a_gap()
    assert until - since == 5 * 10**9
