"""Carries a bounded sample of durations to the lead. Hosts that sample less choose a subset."""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from rankwatch.daemon.sources.decoding import OP_NAMES
from rankwatch.daemon.sources.validation import require, within
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN, Signature
from rankwatch.diagnosis.model.snapshot import Channel
from rankwatch.diagnosis.timing.collector import Timing, TimingCollector, TimingCopy
from rankwatch.proto.sampling import is_sampled
from rankwatch.proto.v1.ingest_pb2 import Op
from rankwatch.proto.v1.peer_pb2 import Timings

MAX_TIMINGS_PER_SUMMARY = 4_096

_BLOCKING, _POLLED, _IN_BACKGROUND, _EXCUSED, _MAY_INHERIT = 1, 2, 4, 8, 16
_OP_NUMBERS = {name.removeprefix("OP_").lower(): number for name, number in Op.items()}
_RATE_SECONDS = 2.0
# Another sample than that of device timing, so that the two multiply.
_SALT = 0x5BD1E995


class TimingSampler:
    def __init__(self) -> None:
        self._rates: dict[Channel, float] = {}

    def write(
        self,
        columns: Timings,
        taken: Iterable[TimingCopy],
        ids: Mapping[Channel, int],
        seconds: float,
        per_second: int,
        now: float,
    ) -> None:
        by_channel = defaultdict(list)
        for channel, sequence, timing, at in taken:
            if channel in ids and (timing.signature.op != "all_to_all" or timing.signature.needs_everyone):
                by_channel[channel].append((sequence, timing, at))
        fading = math.exp(-seconds / _RATE_SECONDS)
        self._rates = {channel: rate * fading for channel, rate in self._rates.items() if rate > 0.01}
        for channel, timings in by_channel.items():
            self._rates[channel] = self._rates.get(channel, 0.0) + len(timings) / _RATE_SECONDS
        share = max(per_second, 1) / max(len(self._rates), 1)
        for channel, timings in by_channel.items():
            period = 2 ** max(math.ceil(math.log2(self._rates[channel] / share)), 0)
            for sequence, timing, at in timings:
                if len(columns.ranks) < MAX_TIMINGS_PER_SUMMARY and is_sampled(sequence + _SALT, period):
                    _append(columns, ids[channel], sequence, timing, period)
                    columns.ages.append(max(now - at, 0.0))


def _append(columns: Timings, channel: int, sequence: int, timing: Timing, period: int) -> None:
    signature = timing.signature
    columns.channels.append(channel)
    columns.sequences.append(sequence)
    columns.ranks.append(timing.rank)
    columns.seconds.append(timing.seconds)
    columns.elsewhere.append(timing.elsewhere)
    aside = _IN_BACKGROUND * (signature.flow == BACKGROUND) | _EXCUSED * timing.excused
    how = _POLLED * timing.polled | _MAY_INHERIT * timing.may_inherit
    columns.flags.append(_BLOCKING * timing.blocking | how | aside)
    columns.steps.append(timing.step)
    columns.weights.append(min(timing.weight * period, 2**31))
    columns.ops.append(_OP_NUMBERS[signature.op])
    columns.bytes.append(min(signature.bytes, 2**63))
    columns.roots.append(-1 if signature.root is None else signature.root)
    columns.sites.append(zlib.crc32(signature.call_site.encode()))
    if timing.span or columns.spans:
        columns.spans.extend([0.0] * (len(columns.ranks) - 1 - len(columns.spans)) + [timing.span])


def read_timings(
    columns: Timings,
    ids: Sequence[Channel],
    own: Container[int],
    collector: TimingCollector,
    now: float,
    known_until: float,
) -> None:
    """An earlier stream has brought those that ended before `known_until`."""
    within(len(columns.ranks), MAX_TIMINGS_PER_SUMMARY, "timings in a summary")
    every = [getattr(columns, field.name) for field in Timings.DESCRIPTOR.fields]
    every[-2:] = (optional or [0.0] * len(columns.ranks) for optional in (columns.spans, columns.ages))
    require(len(set(map(len, every))) == 1, "the columns of the timings differ in length")
    for channel, sequence, rank, seconds, elsewhere, flags, step, weight, *call, span, age in zip(
        *every, strict=True
    ):
        valid = channel < len(ids) and rank in own and 0 <= seconds < math.inf and 0 <= elsewhere < math.inf
        require(valid and weight and 0 <= span < math.inf and 0 <= age < math.inf, "a timing is malformed")
        blocking, polled = bool(flags & _BLOCKING), bool(flags & _POLLED)
        signature = _signature(BACKGROUND if flags & _IN_BACKGROUND else MAIN, *call)
        excused, may_inherit = bool(flags & _EXCUSED), bool(flags & _MAY_INHERIT)
        timing = Timing(
            rank, seconds, elsewhere, blocking, step, signature, polled, weight, excused, span, may_inherit
        )
        if now - age > known_until:
            collector.add(ids[channel], sequence, timing, now - age)


@functools.lru_cache(maxsize=4_096)
def _signature(flow: int, op: int, size: int, root: int, site: int) -> Signature:
    name = OP_NAMES.get(op, "unspecified")
    return Signature(
        name, element_size=1, elements=size, root=None if root < 0 else root, call_site=str(site), flow=flow
    )
