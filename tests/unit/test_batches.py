"""When a relay may keep events back for its next batch."""

import os
from types import SimpleNamespace

import pytest

from rankwatch.client.relay.batches import BatchReader
from rankwatch.hooks.recorder import Recorder
from rankwatch.hooks.relay_process import make_ring
from rankwatch.proto import ring as layout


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
def test_only_a_rank_that_is_busy_and_has_no_other_news_is_flowing(calls, news, flowing):
    ring, fd = make_ring()
    os.close(fd)
    recorder, trainer = Recorder(ring), SimpleNamespace(end=None, stop_signal_ns=0, usage=lambda: None)
    lane, reader = recorder.new_lane("COLLECTIVE"), BatchReader(ring, trainer)
    reader.next_batch()
    for _ in range(calls):
        recorder.end(layout.END, lane, recorder.start(lane, 1))
    if news:
        news(recorder, trainer)
    assert (reader.is_flowing(), reader.is_flowing()) == (flowing, False)
