"""Finishes the stream of a relay that has died, from the descriptors that it handed over."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import stat
from collections.abc import Callable, Iterable, Iterator

from rankwatch.common.handover import Descriptors
from rankwatch.common.process_state import STOP_SIGNALS, exit_status, is_readable, tells_of_a_stop
from rankwatch.daemon.sources.live import Feed
from rankwatch.daemon.sources.validation import Malformed, Refusal
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring
from rankwatch.proto.ring_reader import RingReader
from rankwatch.proto.v1.ingest_pb2 import Batch, ProcessEnd, RingPosition

# A process has an exit status only once it has been reaped.
_REAPING_SECONDS = 0.3
# A trainer whose heartbeat stops within this time of its relay's end was killed along with it.
_TOGETHER_SECONDS = 0.5
_F_GET_SEALS = 1034  # which not every build of Python names
_MAX_BATCHES = 16  # twice what a full ring makes


def are_plausible(descriptors: Descriptors) -> bool:
    """Any local user can send descriptors, and reading other kinds of file could block."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptors.ring, _F_GET_SEALS)  # only shared memory has seals
        pipes = descriptors.signals, descriptors.unforwarded_signals
        return all(stat.S_ISFIFO(os.fstat(fd).st_mode) and not os.get_blocking(fd) for fd in pipes) and (
            descriptors.process < 0 or "pidfd" in os.readlink(f"/proc/self/fd/{descriptors.process}")
        )
    return False


class Recovery:
    def __init__(self, feed: Feed, descriptors: Descriptors) -> None:
        self._feed = feed
        self._descriptors = descriptors
        self._gone_at: float | None = None

    def close(self) -> None:
        for fd in self._descriptors:
            if fd >= 0:
                os.close(fd)

    def finish(
        self, take: Callable[[Batch, float], None], position: RingPosition, lanes: Iterable[int], now: float
    ) -> None:
        """Gives the rest of the ring to `take` once both relay and trainer are gone. Raises Refusal."""
        feed = self._feed
        if feed.closed_at is None or not self._is_gone():
            return
        self._gone_at = now if self._gone_at is None else self._gone_at
        status = exit_status(self._descriptors.process)
        if status is None and now - self._gone_at < _REAPING_SECONDS:
            return
        ring = self._copy_of_the_ring()
        relay_ended_ns = feed.clock.ranks_time(feed.closed_at)
        ended_ns = max(relay_ended_ns, ring.words[layout.POLLED_NS])
        try:
            reader, end = RingReader(ring, position, lanes), ProcessEnd(time_ns=ended_ns, exit_status=status)
            for batch in self._last_batches(ring, reader, end, now):
                take(batch, now)
        except Refusal:
            raise
        except Exception as error:
            raise Malformed(f"the ring that a relay left cannot be read: {type(error).__name__}") from error
        if departure := feed.rank.departure:
            departure.with_relay = departure.vanished and ended_ns - relay_ended_ns < _TOGETHER_SECONDS * 1e9

    def _is_gone(self) -> bool:
        if self._descriptors.process >= 0:
            return is_readable(0, self._descriptors.process)
        hangup = select.poll()
        hangup.register(self._descriptors.signals, select.POLLHUP)
        return bool(hangup.poll(0))

    def _copy_of_the_ring(self) -> Ring:
        """Not mapped, since its owner could shrink it."""
        memory = bytearray(layout.RING_BYTES)
        with contextlib.suppress(OSError):
            os.preadv(self._descriptors.ring, [memory], 0)
        return Ring(memory)

    def _last_batches(self, ring: Ring, reader: RingReader, end: ProcessEnd, now: float) -> Iterator[Batch]:
        now_ns = self._feed.clock.ranks_time(now)
        for _ in range(_MAX_BATCHES if reader.position.restarts == ring.words[layout.RESTARTS] else 0):
            yield (batch := reader.read(now_ns))
            if batch.complete_until_ns:
                break
        end.still_running = bool(ring.words[layout.RETIRED])
        reader.add_abort_message(end)
        stop_signal_ns = ring.words[layout.STOP_SIGNAL_NS]
        if not stop_signal_ns and (-end.exit_status in STOP_SIGNALS or self._has_unread_stop_signal()):
            stop_signal_ns = ring.words[layout.SIGNAL_UNREAD_NS] or end.time_ns
        yield Batch(stop_signal_ns=stop_signal_ns, end=end)

    def _has_unread_stop_signal(self) -> bool:
        pipes = self._descriptors.signals, self._descriptors.unforwarded_signals
        return any(is_readable(0, fd) and tells_of_a_stop(os.read(fd, 65_536)) for fd in pipes)
