"""Compares one channel across hosts by digests, and narrows a difference down to its first operation."""

from __future__ import annotations

import math
from collections.abc import Callable

from rankwatch.daemon.cluster.digests import bounds, differ
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.member.reporter import MAX_PARTS
from rankwatch.diagnosis.model.agreement import MAX_COMPARED
from rankwatch.diagnosis.model.reconcile import BACK_IN_STEP
from rankwatch.diagnosis.model.snapshot import NEVER, Channel

# Members that no host reports for this long are taken to be unwatched.
_ASSEMBLY_SECONDS = 5.0
# Digests can differ where details do not, as with a peer of the first release. Each time costs all hosts
# their details, so after this many the channel is left alone for a while.
_MAX_FALSE_ALARMS = 3
_PAUSE_SECONDS = 60.0


class Comparison:
    def __init__(self, channel: Channel, now: float, is_of_a_sample: bool = False) -> None:
        self.channel = channel
        self._is_of_a_sample = is_of_a_sample
        self.confirmed = 0
        self.differs_at: int | None = None
        self.differed_since = now
        self.judged_at = math.inf  # when the checks first came to a verdict with the difference in view
        self.paused_until = NEVER
        self._positions: dict[Host, tuple[int, int]] = {}
        self._began_at = now
        self._range: tuple[int, int, int] | None = None
        self._awaited: set[Host] = set()
        self._answers: list[list[tuple[int, int]]] = []
        self._members_asked = self._in_step = self._false_alarms = 0

    @property
    def is_settled(self) -> bool:
        """Nothing will happen to it before a host moves on."""
        behind = len(self._positions) > 1 and min(at for _, at in self._positions.values()) > self.confirmed
        return self.differs_at is None and not self._range and not behind

    def moved(self, host: Host, members: int, sequence: int) -> None:
        # A host that joins the sample may have differed long ago. Hosts are at unequal places, and forget.
        if self._is_of_a_sample and host not in self._positions and self.differs_at is None:
            self.confirmed, self._range = max(sequence - MAX_COMPARED * 3 // 4, 0), None
        self._positions[host] = members, sequence

    def forget(self, host: Host) -> None:
        self._positions.pop(host, None)
        self._awaited.discard(host)

    def answered(
        self, host: Host, sequence_range: tuple[int, int, int], parts: list[tuple[int, int]], now: float
    ) -> None:
        if sequence_range == self._range and host in self._awaited:
            self._awaited.remove(host)
            self._answers.append(parts)
            self._members_asked += self._positions.get(host, (0, 0))[0]
            if not self._awaited:
                self._conclude(now)

    def advance(self, is_live: Callable[[Host], bool], now: float) -> bool:
        """Begin the next range if there is one. True while there is something left to compare."""
        if self._range:
            if not any(map(is_live, self._awaited)):
                self._conclude(now)
            return True
        live = {host: position for host, position in self._positions.items() if is_live(host)}
        if len(live) < 2 or now < self.paused_until:
            return False
        until = min(sequence for _, sequence in live.values())
        if until <= self.confirmed:
            return False
        assembled = sum(members for members, _ in live.values()) == len(self.channel.members)
        assembled = assembled or self._is_of_a_sample
        if assembled or now - self._began_at >= _ASSEMBLY_SECONDS:
            self._ask(set(live), max(self.confirmed, until - MAX_COMPARED), until, 1)
        return assembled

    def dismiss(self, now: float) -> None:
        """The details showed no fault where the digests differed."""
        self.differs_at = None
        self._false_alarms += 1
        if self._false_alarms >= _MAX_FALSE_ALARMS:
            self._false_alarms, self.paused_until = 0, now + _PAUSE_SECONDS

    def _ask(self, hosts: set[Host], after: int, until: int, parts: int) -> None:
        self._range, self._awaited, self._answers, self._members_asked = (after, until, parts), hosts, [], 0
        version = min((host.digest_version for host in hosts), default=0)
        for host in hosts:
            host.ranges[host.ids[self.channel]] = *self._range, version
            if parts > 1:
                host.ask_for_summary()

    def _conclude(self, now: float) -> None:
        assert self._range is not None
        edges, self._range = bounds(*self._range), None
        everyone = self._members_asked == len(self.channel.members)
        bad = next(
            (
                i
                for i, part in enumerate(zip(*self._answers, strict=True))
                if differ(self.channel, part, everyone)
            ),
            None,
        )
        if self.differs_at is not None:
            self._in_step = self._in_step + edges[-1] - edges[0] if bad is None else 0
            self.confirmed = edges[-1]
            if self._in_step >= BACK_IN_STEP and now - self.judged_at > _ASSEMBLY_SECONDS:
                self.differs_at = None
        elif bad is None:
            self.confirmed = edges[-1]
        elif (length := edges[bad + 1] - edges[bad]) == 1:
            self.differs_at = self.confirmed = edges[bad + 1]
            self.differed_since, self.judged_at, self._in_step = now, math.inf, 0
        else:
            self.confirmed = edges[bad]
            hosts = {host for host in self._positions if host.connected}
            self._ask(hosts, edges[bad], edges[bad + 1], min(length, MAX_PARTS))
