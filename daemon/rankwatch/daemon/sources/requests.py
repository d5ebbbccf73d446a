"""Finds the requests of a server in one rank's calls. Each begins with a call that hands it to the ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from rankwatch.diagnosis.model.calls import CallPath, Signature
from rankwatch.diagnosis.timing.requests import Request
from rankwatch.proto.ring import COARSE, END, START
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_REQUESTS = 64  # the latest, in one Progress
MAX_LINES = 1_024


class RankRequests:
    def __init__(self, time_of: Callable[[int], float]) -> None:
        # Of the user's, that lead to a request's work and not to its handing out.
        self.lines: set[str] = set()
        self.finished: deque[Request] = deque(maxlen=MAX_REQUESTS)
        self._time_of = time_of
        self._handed_by: Signature | None = None
        self._handing: tuple[int, int] | None = None  # its lane and sequence number
        self._began_ns = self._operations = self._bytes = 0
        self._paths: set[CallPath] = set()
        self._handing_lines: set[str] = set()

    def take(self, events: ingest.Events, signatures: Mapping[int, Signature], rank: int) -> None:
        columns = (
            events.kinds,
            events.lanes,
            events.sequences,
            events.times_ns,
            events.references,
            events.flags,
        )
        for kind, lane, sequence, time_ns, reference, flags in zip(
            *(each[:] for each in columns), strict=True
        ):
            if kind == END and (lane, sequence) == self._handing and not (flags & COARSE or self._began_ns):
                self._began_ns = time_ns
            elif kind == START and (signature := signatures.get(reference)):
                if signature.hands_out:
                    self._finish(signature, time_ns, rank)
                    self._handed_by, self._handing = signature, (lane, sequence)
                elif self._handed_by and signature.flow == self._handed_by.flow:
                    # On a GPU the end is seen late, but a host needs the request to make its first call.
                    self._began_ns = self._began_ns or time_ns
                    self._operations, self._bytes = self._operations + 1, self._bytes + signature.bytes
                    if len(self._paths) < MAX_LINES:
                        self._paths.add(signature.path)

    def _finish(self, next_one: Signature, time_ns: int, rank: int) -> None:
        if self._operations and len(self.lines) + len(self._handing_lines) < MAX_LINES:
            is_a_loop = not self._handing_lines.isdisjoint(next_one.path.own[:1])
            self._handing_lines.update(next_one.path.own)
            self.lines.update(line for path in self._paths for line in path.own if is_a_loop)
            self.lines -= self._handing_lines
        # The source waits for the next client before it calls, where the others wait in the call.
        if self._operations and next_one.root != rank:
            seconds = (time_ns - self._began_ns) / 1e9
            self.finished.append(Request(self._time_of(time_ns), seconds, self._operations, self._bytes))
        self._began_ns = self._operations = self._bytes = 0
        self._paths.clear()


def host_requests(ranks: Sequence[RankRequests]) -> peer.RequestTimes | None:
    """Takes what is new from the ranks. One rank's serve."""
    told = next((list(each.finished) for each in ranks if each.finished), None)
    for each in ranks:
        each.finished.clear()
    if told is None:
        return None
    ended_at, seconds, operations, sizes = zip(*told, strict=True)
    return peer.RequestTimes(
        ended_at=ended_at,
        seconds=seconds,
        operations=(min(each, 2**31) for each in operations),
        bytes=(min(each, 2**63) for each in sizes),
    )
