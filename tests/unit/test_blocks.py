"""A batch taken in as blocks must leave the sidecar as its events would have, one at a time."""

import dataclasses
import random
from pathlib import Path

import pytest

from rankwatch.daemon.settings import Settings
from rankwatch.daemon.sources.relay import blocks
from rankwatch.daemon.sources.relay.stream import RelayStream
from rankwatch.daemon.sources.runs import HostRuns
from rankwatch.diagnosis.model.agreement import MAX_COMPARED
from rankwatch.diagnosis.model.history import history_before
from rankwatch.diagnosis.model.snapshot import Operation
from rankwatch.diagnosis.timing.collector import MAX_INCOMPLETE
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.proto import ring
from rankwatch.proto.v1 import ingest_pb2 as ingest
from support.sim import Host, Sim

LANES = 3
BACKGROUND_SIGNATURE, UNDEFINED_SIGNATURE = 7, 99


def definitions():
    batch = ingest.Batch(failures=[{"id": 50, "code": 1, "text": "late"}])
    for group in range(2):
        batch.groups.add(id=group, name=str(group), members=[0, 1])
        batch.lanes.add(id=group, kind=ingest.LANE_KIND_COLLECTIVE, group=group, backend="nccl")
    batch.lanes.add(id=2, kind=ingest.LANE_KIND_SEND, group=1, backend="nccl", peer=1)
    for number in range(1, BACKGROUND_SIGNATURE + 1):
        background = number == BACKGROUND_SIGNATURE
        batch.signatures.add(
            id=number, op=1 + number % 3, element_size=4, elements=number, background=background
        )
    return batch


def batches(seed):
    """Mostly plain, with each kind of oddity now and then."""
    chance = random.Random(seed)
    oddness, ahead = chance.choice([0, 0.001, 0.005]), chance.choice([0, 3, 30])
    usual_flags = chance.choice([ring.COARSE, ring.WAITED])
    started, pending, time_ns, step = [0] * LANES, [[] for _ in range(LANES)], 10**12, 0

    def odd():
        return chance.random() < oddness

    for _ in range(4):
        rows = []
        for _ in range(chance.randrange(40, 400)):
            lane, step = chance.choices(range(LANES), [6, 3, 1])[0], step + (chance.random() < 0.02)
            time_ns += 700_000_000 if odd() else chance.randrange(1, 900_000)
            started[lane] += 1
            signature = (
                chance.choice([BACKGROUND_SIGNATURE, UNDEFINED_SIGNATURE]) if odd() else chance.randint(1, 6)
            )
            rows.append((ring.START, lane, started[lane], time_ns, signature, step, ring.RACED * odd()))
            if odd():
                rows.append((ring.REFUSED, lane, started[lane], time_ns, 0, 0, 0))
                started[lane] -= 1
                continue
            pending[lane].append(started[lane])
            if chance.random() < 0.2:
                flags = chance.choice([ring.BATCHED, ring.WAITED, ring.POSTED]) if odd() else 0
                rows.append((ring.PENDING, lane, started[lane], time_ns, 0, started[lane], flags))
            while len(pending[lane]) > ahead:
                sequence, time_ns = (
                    pending[lane].pop(-1 if odd() else 0),
                    time_ns + chance.randrange(1, 90_000),
                )
                kind = chance.choice([ring.FAILED, ring.UNOBSERVED]) if odd() else ring.END
                rows.append(
                    (
                        kind,
                        lane,
                        sequence,
                        time_ns,
                        50 * (kind == ring.FAILED),
                        sequence,
                        usual_flags * (not odd()),
                    )
                )
        yield ingest.Batch(events=dict(zip(blocks.Columns._fields, zip(*rows, strict=True), strict=True)))


def plain(operation):
    values = {field.name: getattr(operation, field.name) for field in dataclasses.fields(Operation)}
    batch, signature = operation.batch, operation.signature
    return values | {
        "track": None,
        "signature": signature and signature.elements,
        "batch": batch and batch.started_at,
    }


def outcome(seed):
    """All that is known after each batch, and how many operations are in blocks."""
    runs, states, in_stretches = HostRuns(Settings(socket=Path("unused"), state_dir=Path("unused"))), [], 0
    hello = ingest.Hello(instance="i", rendezvous="r", job="j", world_size=2)
    run, feed = runs.join(hello, ADMINISTRATOR, 1000.0)
    timings, rank, stream = [], feed.rank, RelayStream(run, feed, hello)
    run.attribution.collector.copies = timings
    stream.take(definitions(), 1000.0)
    for batch in batches(seed):
        stream.take(batch, 1000.0)
        states.append(
            (rank.active_at[:], rank.overtaken_before[:], rank.recovered, rank.failed and plain(rank.failed))
        )
        for lane in stream.definitions.lanes.values():
            track = lane.track
            states.append((track.started, track.finished, track.channel.finished, track.last_end_unobserved))
            states.append((list(track.pending), sorted(each.sequence for each in track.operations())))
            states.append([plain(each) for n in range(track.started + 2) if (each := track.operation(n))])
            states.append([each and each.elements for each in map(track.signature, range(track.started + 2))])
            for op, totals in sorted(lane.totals_by_op.items()):
                durations = {
                    how: (each.counts[:], round(each.seconds, 6)) for how, each in totals.durations.items()
                }
                states.append((op, totals.started, totals.bytes, durations))
    for channel, sequence, each, _ in timings:
        states.append(
            (
                channel.group.name,
                sequence,
                round(each.seconds, 9),
                round(each.elsewhere, 9),
                each.blocking,
                each.step,
            )
        )
    in_stretches = sum(len(each.signatures) for track in rank.tracks for each in track.blocks)
    return states, in_stretches


def test_blocks_say_what_single_events_say(monkeypatch):
    seeds = range(120)
    quick = [outcome(seed) for seed in seeds]
    monkeypatch.setattr(blocks, "SHORTEST_STRETCH", 10**6)
    for seed, (states, _) in zip(seeds, quick, strict=True):
        assert (states, 0) == outcome(seed), seed
    assert sum(in_stretches > 0 for _, in_stretches in quick) > 80


def burst(sim, calls, odd_rank=None, odd_call=None, op="all_reduce", usual=None, **odd):
    for rank, relay in sim.relays.items():
        for number in range(1, calls + 1):
            fields = (usual or {}) | (odd if (rank, number) == (odd_rank, odd_call) else {})
            relay.start(op, flags=None, **fields).end(ring.COARSE)


def test_a_mismatch_within_a_stretch_is_found_with_its_evidence():
    sim = Sim(4, backend="nccl").advance(0.2)
    burst(sim, 500, odd_rank=2, odd_call=200, dtype="int32")
    assert sim.advance(1).verdict == ("mismatch", [2], [])
    assert all(rank.tracks[0].blocks for rank in sim[0].run.job.ranks.values())
    odd_side = sim.incident.evidence.sides[0]
    assert (sim.incident.evidence.sequence, odd_side.recent[-1].sequence) == (200, 199)


def test_splits_that_are_equal_on_all_ranks_may_still_not_fit():
    sim = Sim(2, backend="nccl").advance(0.2)
    burst(sim, 100, op="all_to_all", usual={"send_splits": [3, 5], "receive_splits": [3, 5]})
    assert sim.advance(1).verdict[0] == "mismatch"


def test_calls_within_a_stretch_are_counted_by_their_path():
    sim = Sim(4, backend="nccl").advance(0.2)
    burst(sim, 500, odd_rank=1, odd_call=77, call_site="train.py:99 in evaluate")
    (channel,) = sim.advance(1)[0].run.job.channels.values()
    assert channel.agreed == 500 and channel.histories[1].before > 77
    uses = {path.own[0]: use for path, use in history_before(channel.tracks[1], 501).uses.items()}
    assert uses == {"train.py:10 in step": (499, 1, 500), "train.py:99 in evaluate": (1, 77, 77)}


def test_stretches_are_forgotten_also_where_a_peer_never_catches_up():
    sim = Sim(2, backend="nccl", host=Host(stall_after=600)).advance(0.2)
    sim[1].use("0")
    for _ in range(30):
        for _ in range(1_000):
            sim[0].start(flags=None).end(ring.COARSE)
        sim.advance(0.1)
    (track,) = sim[0].feed.rank.tracks
    assert MAX_COMPARED <= len(list(track.operations())) <= MAX_COMPARED + 2_000 and track.operation(1)


def meetings_of(seed):
    """Of four ranks in pairs and all together, whose relays cut their batches at different places."""
    chance, groups = random.Random(seed), {"0": [0, 1, 2, 3], "low": [0, 1], "high": [2, 3]}
    sim, met = Sim(4, groups=groups, host=Host(stall_after=600)), []
    for group, members in groups.items():
        for rank in members:
            sim[rank].use(group)
    collector = sim.advance(0.2)[0].run.attribution.collector
    for _ in range(600):
        group = chance.choice(list(groups))
        for rank in groups[group]:
            operation = sim[rank].start(group=group, flags=None, raced=chance.random() < 0.002)
            sim.host.now += chance.choice([0.0001] * 20 + [0.002])
            operation.end(ring.WAITED * (chance.random() > 0.01))
            if chance.random() < 0.01:
                sim[rank].flush()
        if chance.random() < 0.02:
            met += collector.take_complete()
    for relay in sim.relays.values():
        relay.flush()
    found = [
        (
            each.channel.group.name,
            sorted(timing._replace(signature=None) for timing in each.timings),
            stands_for,
        )
        for each, stands_for in [*met, *collector.take_complete()]
    ]
    return sorted(found)


@pytest.mark.parametrize("seed", range(5))
def test_members_meet_in_stretches_as_they_do_one_operation_at_a_time(seed, monkeypatch):
    monkeypatch.setattr("rankwatch.diagnosis.timing.collector._LONGEST_PERIOD", 1)
    quick = meetings_of(seed)
    monkeypatch.setattr(blocks, "SHORTEST_STRETCH", 10**6)
    assert len(quick) == 600 and quick == meetings_of(seed)


@pytest.mark.parametrize("seed", range(5))
def test_only_brief_meetings_are_sampled_from_stretches(seed, monkeypatch):
    def not_brief(found):
        return [each for each in found if any(timing.seconds > 0.001 or timing.polled for timing in each[1])]

    sampled = meetings_of(seed)
    monkeypatch.setattr("rankwatch.diagnosis.timing.collector._LONGEST_PERIOD", 1)
    assert len(sampled) < 500 and not_brief(sampled) == not_brief(meetings_of(seed)) != []


def test_durations_that_wait_for_a_member_are_bounded():
    sim = Sim(2, host=Host(stall_after=600)).advance(0.2)
    sim[1].use("0")
    for rank in (0, 1):
        for _ in range(8):
            for _ in range(1_000):
                operation = sim[rank].start(flags=None)
                sim.host.now += 0.001 * (1 + (rank == 0))
                operation.end(ring.WAITED)
            sim.advance(0.1)
    charged = sim[0].run.attribution.waited[0] / 0.001
    assert MAX_INCOMPLETE <= round(charged) <= MAX_INCOMPLETE + 1_000
