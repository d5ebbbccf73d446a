"""What a host tells a lead that screens its job: what its ranks wait in, and digests at round numbers."""

from __future__ import annotations

import functools
import itertools
import math
import random
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.digests import value_of
from rankwatch.daemon.cluster.keys import channel_key, cut_key, point_key
from rankwatch.diagnosis.checks.clusters import long_waits
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.waits import Certainty, is_unreached
from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Job, Operation, Rank
from rankwatch.proto.ring import pack_ranks
from rankwatch.proto.v1 import peer_pb2 as peer

# A digest begins anew at each multiple of this, so that a gap in what a host knows passes.
EPOCH = 4_096
MAX_CUTS = 1_024  # in one summary
MAX_CUTS_PER_CHANNEL = 8
MAX_WAITS = 1_024
# In the hosts' intervals: half of one until the next cut, and one until every host has sent it.
VOTE_LAG = 1.5
_LOOK_SECONDS = 0.25
_RATE_SECONDS = 30.0


@dataclass
class _Digest:
    """Of one channel's operations since its epoch began."""

    key: int
    position: int
    began_at: float
    value: int | None = None  # None if one of them is not known
    rate: float = 0.0
    cuts: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=MAX_CUTS_PER_CHANNEL))


class Screening:
    def __init__(self, job: Job) -> None:
        self.due_at = math.inf  # when a change is to be sent
        self._job = job
        self._digests: dict[Channel, _Digest] = {}
        self._waits, self._sent_waits = b"", b""
        self._looked_at = NEVER

    def begin_stream(self) -> None:
        self._sent_waits = b""

    def look(
        self, spanning: Iterable[Channel], is_alarmed: bool, orders: peer.SummarizeResponse, now: float
    ) -> None:
        if (seconds := now - self._looked_at) < _LOOK_SECONDS:
            return
        self._looked_at, self._job.vote_lag = now, VOTE_LAG * orders.cut_seconds
        known, self._digests = self._digests, {}
        for channel in spanning:
            if digest := _advanced(known.get(channel), channel, seconds, orders.cut_seconds, now):
                self._digests[channel] = digest
        self._waits = _waits(self._job, is_alarmed, now).SerializeToString()
        if self._waits != self._sent_waits:
            self.send_soon(0 if orders.examined else orders.screening_seconds, now)

    def send_soon(self, within: float, now: float) -> None:
        """At random, since all hosts of a job stall at once."""
        if self.due_at == math.inf:
            self.due_at = now + random.uniform(0, within)

    def write(self, summary: peer.Summary) -> None:
        self.due_at = math.inf
        if self._waits != self._sent_waits:
            summary.waits = self._sent_waits = self._waits
        for digest in self._digests.values():
            while digest.cuts and len(summary.cut_keys) < MAX_CUTS:
                sequence, value = digest.cuts.popleft()
                summary.cut_keys.append(cut_key(digest.key, sequence))
                summary.cut_digests.append(value >> 32)


def _advanced(
    digest: _Digest | None, channel: Channel, seconds: float, cut_seconds: float, now: float
) -> _Digest | None:
    tracks = agreement.watched_tracks(channel)
    if not tracks or not all(track.counted and track.base_is_exact for track in tracks):
        return None
    position = min(map(agreement.settled, tracks))
    # The lead may want to know where a difference began, long after.
    channel.confirmed, channel.started_everywhere = max(position - agreement.MAX_COMPARED, 0), position
    if digest is None:
        digest = _Digest(channel_key(channel), position // EPOCH * EPOCH, now)
    else:
        weight = seconds / min(now - digest.began_at, _RATE_SECONDS)
        digest.rate += min(weight, 1) * ((position - digest.position) / seconds - digest.rate)
    digest.position = max(digest.position, (position - agreement.MAX_COMPARED) // EPOCH * EPOCH)
    # Powers of two, so that hosts which choose differently still share the coarser cuts.
    apart = min(2 ** int(math.log2(max(digest.rate * cut_seconds / 2, 1))), EPOCH)
    while digest.position < position:
        until = min(digest.position // apart * apart + apart, position)
        before = 0 if digest.position % EPOCH == 0 else digest.value
        more = None if before is None else value_of(channel, tracks[0], range(digest.position + 1, until + 1))
        digest.position, digest.value = (
            until,
            None if before is None or more is None else (before + more) % 2**64,
        )
        if channel.disagreed_since is not None and channel.disagreed_at <= until and until % apart == 0:
            digest.cuts.append((until, random.getrandbits(64)))  # no other host's ranks did as these did
        elif digest.value is not None and until % apart == 0:
            digest.cuts.append((until, digest.value))
    return digest


def _waits(job: Job, is_alarmed: bool, now: float) -> peer.Waits:
    told, context = peer.Waits(), CheckContext(job, now)
    classes: dict[tuple[int, int], peer.WaitClass] = {}
    waits = (wait for wait in long_waits(context) if wait.certainty is not Certainty.OVERTAKEN)
    for wait in itertools.islice(waits, MAX_WAITS if is_alarmed else 0):
        operation, channel = wait.operation, wait.operation.channel
        if is_unreached(operation):  # so it waits for nobody
            continue
        if channel.kind is ChannelKind.PAIR:
            told.pair_ranks.append(operation.rank)
            told.pair_peers.append(sum(channel.members) - operation.rank)
            continue
        key = point_key(channel, operation.sequence), _call_key(operation)
        if key not in classes:
            classes[key] = told.classes.add(
                point=key[0], call=key[1], member_runs=_member_runs(channel.members)
            )
        classes[key].ranks.append(operation.rank)
    for rank in job.ranks.values():
        if (since := _unusual_since(rank)) is not None:
            told.unusual_ranks.append(rank.number)
            told.unusual_since.append(since)
    return told


@functools.lru_cache(maxsize=64)
def _member_runs(members: Sequence[int]) -> list[int]:
    return list(itertools.chain.from_iterable(pack_ranks(members)))


def _call_key(operation: Operation) -> int:
    """Ranks are of one class only if the checks would make the same of each."""
    signature = operation.signature
    return zlib.crc32(
        repr((signature and signature.agreement, operation.state.value, operation.reached)).encode()
    )


def _unusual_since(rank: Rank) -> float | None:
    def times() -> Iterator[float | None]:
        yield rank.departure.left_at if rank.departure else None
        yield rank.failed.ended_at if rank.failed else None
        yield rank.checkpoint_failure.at if rank.checkpoint_failure else None
        yield rank.stop_signal_at
        yield rank.joined_at if rank.stopped or rank.relay_lost or rank.rivals else None
        yield from (each.began_at for each in rank.hardware if each.points_at != "neither")
        yield from (track.channel.disagreed_since for track in rank.tracks)

    return min((time for time in times() if time is not None and math.isfinite(time)), default=None)
