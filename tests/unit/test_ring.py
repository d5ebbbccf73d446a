import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.common.limits import MAX_LANES_PER_RANK
from rankwatch.daemon.sources.decoding import signature_of
from rankwatch.diagnosis.model.snapshot import Operation
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.hooks.ring.relay_process import make_ring
from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import ingest_pb2 as ingest


@pytest.fixture
def recorder():
    ring, fd = make_ring()
    os.close(fd)
    return Recorder(ring)


def test_a_full_ring_overwrites_and_counts_the_loss(recorder):
    lane, total = recorder.new_lane("COLLECTIVE"), layout.EVENT_CAPACITY + 100
    for _ in range(total):
        recorder.start(lane, 7)
        recorder.issued(lane)
    events = recorder.ring.read_events(0, total)
    assert events.columns()["sequences"] == list(range(events.dropped + 1, total + 1))
    assert set(events.columns()["references"]) == {7}
    assert events.dropped == 101 and recorder.ring.counters(lane.id) == (total, total)


def test_sizes_that_never_repeat_keep_the_table_small_and_every_signature_in_use_readable(recorder):
    for elements in range(60_000):
        recorder.define_signature(elements, {"elements": elements, "call_site": "train.py:188 in train_step"})
    readable = {fields["id"]: fields["elements"] for _, fields in recorder.ring.definitions.read(0)[0]}
    assert 0 < len(recorder.signature_ids) < len(readable) < 30_000
    assert all(readable[number] == elements for elements, number in recorder.signature_ids.items())


def test_past_the_limit_on_lanes_the_rank_says_what_cannot_be_seen(recorder):
    lanes = [recorder.new_lane("SEND") for _ in range(MAX_LANES_PER_RANK + 2)]
    assert all(lanes[:-2]) and lanes[-2:] == [None, None]
    assert [kind for kind, _ in recorder.ring.facts.read(0)[0]].count("blind_spot") == 1


@given(st.lists(st.integers(0, 50), unique=True))
def test_packed_ranks_unpack(ranks):
    assert layout.unpack_ranks(layout.pack_ranks(ranks)) == ranks


def test_a_named_flag_is_one_bit_of_its_own_and_a_field_of_the_operation():
    for flags in layout.FLAGS_BY_NAME.values():
        assert flags.keys() <= {field.name for field in dataclasses.fields(Operation)}
        assert len(set(flags.values()) & {1 << bit for bit in range(8)}) == len(flags)


def test_every_field_of_a_signature_reaches_the_model():
    message = ingest.Signature()
    fields = [
        each for each in message.DESCRIPTOR.fields if each.name not in ("id", "op", "path", "background")
    ]
    for field in fields:
        told = {str: "a\nb", bool: True, int: 3, float: 0.5}.get(type(getattr(message, field.name)), (3, 4))
        signature = signature_of(ingest.Signature(**{field.name: told}), {})
        assert getattr(signature, field.name) == ("a b" if told == "a\nb" else told)
