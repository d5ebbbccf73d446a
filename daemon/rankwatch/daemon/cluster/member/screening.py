"""What a host tells a lead that cannot examine all ranks: what they wait in, and digests of round ranges."""

from __future__ import annotations

import functools
import itertools
import math
import random
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rankwatch.daemon.cluster import digests
from rankwatch.daemon.cluster.digests import Digest, point_key
from rankwatch.diagnosis.checks.clusters import long_waits
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.waits import Certainty, is_unreached
from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Job, Operation, Rank
from rankwatch.proto.ring import pack_ranks
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_DIGESTS = 8_192  # in one summary
MAX_WAITS = 1_024
# In heartbeats: the time over which hosts spread a change, and until all have spoken of an operation.
SPREAD, VOTE_LAG = 0.6, 2.5
_SIZES = [2**power for power in range(13)]
_LOOK_SECONDS = 0.25


def round_ranges(after: int, position: int, per_heartbeat: float) -> Iterator[tuple[int, int]]:
    """Some that end after there. Each is as long as the largest power of two that divides its end.

    A host spaces the ends by its own rate, in powers of two, so any two hosts share the wider-spaced ones.
    A channel that has come to rest is covered to its end.
    """
    while after < position:
        most = max(per_heartbeat * 2 / 3, (position - after) / 2, 1)
        apart = min(2 ** int(math.log2(most)), _SIZES[-1])
        if (after := after // apart * apart + apart) <= position:
            yield after - min(after & -after, _SIZES[-1]), after


@dataclass
class _Digested:
    """One channel."""

    position: int  # up to which this host's members have been compared with each other
    written_position: int
    until: int
    # Running sums at the sequence numbers at which ranges still to come begin, unless a gap lies between.
    sums: dict[int, Digest] = field(default_factory=dict)


class Screening:
    def __init__(self, job: Job) -> None:
        self.due_at = math.inf  # when a change is to be sent
        self._job = job
        self._channels: dict[Channel, _Digested] = {}
        self._waits, self._sent_waits = b"", b""
        self._looked_at = self._written_at = NEVER
        self._heartbeat = 0.0

    def begin_stream(self) -> None:
        self._sent_waits = b""

    def look(
        self, spanning: Iterable[Channel], is_alarmed: bool, orders: peer.SummarizeResponse, now: float
    ) -> None:
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at, self._heartbeat = now, orders.heartbeat_seconds
        self._job.vote_lag = VOTE_LAG * self._heartbeat
        known, self._channels = self._channels, {}
        for channel in spanning:
            if tracks := digests.comparable_tracks(channel):
                position = max(min(map(agreement.settled, tracks)), 0)
                # The lead may want to know where a difference began, long after.
                channel.confirmed = max(position - agreement.MAX_COMPARED, 0)
                each = self._channels[channel] = known.get(channel) or _Digested(0, position, 0)
                channel.started_everywhere = each.position = position
        self._waits = _waits(self._job, is_alarmed, now).SerializeToString()
        if self._waits != self._sent_waits:
            self.send_soon(orders, now)

    def send_soon(self, orders: peer.SummarizeResponse, now: float) -> None:
        """At random, since all hosts of a job stall at once."""
        if self.due_at == math.inf:
            self.due_at = now + random.uniform(0, SPREAD * orders.heartbeat_seconds * orders.screened_out)

    def write(self, summary: peer.Summary, now: float) -> None:
        self.due_at = math.inf
        if self._waits != self._sent_waits:
            summary.waits = self._sent_waits = self._waits
        if (seconds := now - self._written_at) >= self._heartbeat / 2 > 0:
            self._written_at = now
            for channel, each in self._channels.items():
                moved, each.written_position = each.position - each.written_position, each.position
                _write_digests(summary.round_digests, channel, each, moved / seconds * self._heartbeat)


def _write_digests(told: peer.Digests, channel: Channel, each: _Digested, per_heartbeat: float) -> None:
    if each.until < (oldest := each.position - agreement.MAX_COMPARED):
        each.until, each.sums = oldest, {}
    for begin, end in round_ranges(each.until, each.position, per_heartbeat):
        if len(told.keys) == MAX_DIGESTS:
            return
        after, each.until = each.until, end
        if (more := digests.digest(channel, after, end)) is None:
            each.sums = {}
            continue
        if channel.disagreed_since is not None and after < channel.disagreed_at <= end:
            more = more.plus(Digest(random.getrandbits(64)))  # no other host's ranks did as these did
        total = each.sums[end] = each.sums.setdefault(after, Digest()).plus(more)
        if begin in each.sums:
            key = digests.range_key(digests.channel_key(channel), begin, end)
            digests.write_digest(told, channel, key, total.minus(each.sums[begin]))
        each.sums = {at: each.sums[at] for at in {end // n * n for n in _SIZES} if at in each.sums}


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
