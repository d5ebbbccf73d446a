"""Counts a rank's collectives by call path, so that a surplus or skipped one can be found long afterwards."""

from __future__ import annotations

from collections import Counter

from rankwatch.diagnosis.model.calls import CallHistory, PathUse, Signature
from rankwatch.diagnosis.model.snapshot import ChannelKind, Track

# For each track. Past this, counting begins again.
MAX_PATHS = 256
_MAX_SCANNED = 32_768


def remember(track: Track, before: int) -> None:
    """The operations up to there are about to be forgotten."""
    channel, number = track.channel, track.rank.number
    if channel.kind is ChannelKind.COLLECTIVE and before > track.base + 1:
        history = channel.histories.setdefault(number, CallHistory(track.base + 1, track.base + 1))
        _extend(history, track, before)


def history_before(track: Track, before: int) -> CallHistory | None:
    """As far back as there is no gap. None if later operations are counted in already."""
    kept = track.channel.histories.get(track.rank.number) or CallHistory(track.base + 1, track.base + 1)
    if kept.before > before:
        return None
    history = CallHistory(kept.first, kept.before, dict(kept.uses))
    _extend(history, track, before)
    return history


def recent_history(track: Track, first: int, before: int) -> CallHistory:
    history = CallHistory(first, first)
    _extend(history, track, before)
    return history


def _extend(history: CallHistory, track: Track, before: int) -> None:
    sequences = range(max(history.before, before - _MAX_SCANNED), before)
    if not sequences:
        return
    signatures = signatures_of(track, sequences)
    known = signatures[::-1].index(None) if None in signatures else len(signatures)
    if before - known != history.before or len(history.uses) > MAX_PATHS:
        history.first, history.uses = before - known, {}
    signatures, sequences = signatures[len(signatures) - known :], range(before - known, before)
    lasts = dict(zip(signatures, sequences, strict=True))
    firsts = dict(zip(signatures[::-1], sequences[::-1], strict=True))
    for signature, calls in Counter(signatures).items():
        assert signature is not None
        earlier = history.uses.get(signature.path) or PathUse(0, before, 0)
        history.uses[signature.path] = PathUse(
            earlier.calls + calls, min(earlier.first, firsts[signature]), max(earlier.last, lasts[signature])
        )
    history.before = before


def signatures_of(track: Track, sequences: range) -> list[Signature | None]:
    found: list[Signature | None] = []

    def add_singles(until: int) -> None:
        operations = map(track.recent.get, range(sequences.start + len(found), until))
        found.extend(operation.signature if operation else None for operation in operations)

    for block in track.blocks:
        if block.last >= sequences.start and block.first < sequences.stop:
            add_singles(block.first)
            found += block.signatures[max(sequences.start - block.first, 0) : sequences.stop - block.first]
    add_singles(sequences.stop)
    return found
