"""Compares hosts' digests, and narrows a difference between examined hosts down to its first operation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.digests import MASK, MAX_PARTS, bounds, channel_key, range_key
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.sources.validation import require
from rankwatch.diagnosis.model.agreement import MAX_COMPARED
from rankwatch.diagnosis.model.reconcile import BACK_IN_STEP
from rankwatch.diagnosis.model.snapshot import Channel
from rankwatch.proto.v1.peer_pb2 import Digests, Summary

MAX_DIGESTS_KEPT = 2_000_000  # of each of two ages

# Members that no host reports for this long are taken to be unwatched.
_ASSEMBLY_SECONDS = 5.0


class DigestTable:
    """The first digest that has come for each key, and the sums of balances that lack some members."""

    def __init__(self) -> None:
        self._values: dict[int, int] = {}
        self._balances: dict[int, tuple[int, int]] = {}
        self.age()

    def age(self) -> None:
        """What came before the last call is forgotten."""
        self._older_values, self._values = self._values, {}
        self._older_balances, self._balances = self._balances, {}

    def differing(self, keys: list[int], values: list[int]) -> dict[int, int]:
        """The keys for which another digest came first, each with that one."""
        require(len(keys) == len(values), "the columns of the digests differ in length")
        if len(self._values) + len(self._balances) >= MAX_DIGESTS_KEPT:
            self.age()
        firsts = list(map(self._values.setdefault, keys, map(self._older_values.get, keys, values)))
        if firsts == values:
            return {}
        return {key: first for key, first, own in zip(keys, firsts, values, strict=True) if first != own}

    def unbalanced(self, told: Digests) -> list[int]:
        """The keys for which these were the last members, and the sum is wrong."""
        found, columns = (
            [],
            (told.balances[:], told.members_here[:], told.members[:], told.may_be_positive[:]),
        )
        for key, balance, here, members, may_be_positive in zip(told.balance_keys[:], *columns, strict=False):
            heard, total = self._balances.pop(key, self._older_balances.pop(key, (0, 0)))
            heard, total = heard + here, total + balance & MASK
            if heard < members:
                self._balances[key] = heard, total
            elif heard == members and total > (MASK // 2 if may_be_positive else 0):
                found.append(key)
        return found


@dataclass(eq=False, slots=True)
class Comparison:
    """Of one channel."""

    channel: Channel
    key: int
    began_at: float
    positions: dict[Host, tuple[int, int]] = field(default_factory=dict)  # members there, and their sequence
    confirmed: int = 0
    differs_until: int | None = None  # the first difference lies after `confirmed`, up to here
    differs_at: int | None = None
    differed_since: float = math.inf
    judged_at: float = math.inf  # when the checks first came to a verdict with the difference in view
    in_step: int = 0  # operations since the latest difference


class Comparer:
    """Works in rounds: it asks the examined hosts for digests of what all have started, and awaits them."""

    def __init__(self, examines_all: bool) -> None:
        self.comparisons: dict[Channel, Comparison] = {}
        self.differing: set[Comparison] = set()
        self.round = 0
        self._examines_all = examines_all
        self._moved: set[Comparison] = set()
        self._asked: dict[Comparison, list[int]] = {}  # the bounds of the parts
        self._awaited: set[Host] = set()
        self._table, self._differing_keys = DigestTable(), set[int]()

    @property
    def is_comparing(self) -> bool:
        return bool(self._asked)

    def move(self, host: Host, channel: Channel, members: int, sequence: int, now: float) -> None:
        if (each := self.comparisons.get(channel)) is None:
            each = self.comparisons[channel] = Comparison(channel, channel_key(channel), now)
        # A newly examined host may have differed long ago. Hosts are at unequal places, and forget.
        if not self._examines_all and host not in each.positions and each.differs_at is None:
            each.confirmed, each.differs_until = max(sequence - MAX_COMPARED * 3 // 4, 0), None
            self._asked.pop(each, None)
        each.positions[host] = members, sequence
        self._moved.add(each)

    def take(self, host: Host, summary: Summary) -> None:
        if summary.round == self.round and host in self._awaited:
            self._awaited.remove(host)
            told = summary.asked_digests
            self._differing_keys.update(self._table.differing(told.keys[:], told.values[:]))
            self._differing_keys.update(self._table.unbalanced(told))

    def forget(self, host: Host, channels: Iterable[Channel]) -> None:
        for each in filter(None, map(self.comparisons.get, channels)):
            each.positions.pop(host, None)

    def remove(self, channels: Iterable[Channel]) -> None:
        for each in [self.comparisons.pop(channel) for channel in channels if channel in self.comparisons]:
            self._asked.pop(each, None)
            self._moved.discard(each)
            self.differing.discard(each)

    def dismiss(self, each: Comparison) -> None:
        """Its channel is back in step, or the details showed no fault where the digests differed."""
        each.differs_at = None
        self.differing.discard(each)

    def advance(self, live: Collection[Host], now: float) -> None:
        if not self._awaited.isdisjoint(live):
            return
        for each, edges in self._asked.items():
            self._conclude(each, edges, now)
        for host in self._awaited:
            host.ranges = {}
        self.round += 1
        self._asked, self._awaited, self._table, self._differing_keys = {}, set(), DigestTable(), set()
        self._moved = {each for each in self._moved if self._ask(each, live, now)}
        is_narrowing = any(len(edges) > 2 for edges in self._asked.values())
        for host in self._awaited:
            host.urgent |= is_narrowing
            host.wake()

    def _ask(self, each: Comparison, live: Collection[Host], now: float) -> bool:
        """False if nothing will happen to it before a host moves on."""
        positions = {host: position for host, position in each.positions.items() if host in live}
        if len(positions) < 2:
            return len(each.positions) > 1
        after, until = each.confirmed, each.differs_until or min(at for _, at in positions.values())
        if until <= after:
            return False
        is_assembled = sum(members for members, _ in positions.values()) == len(each.channel.members)
        if is_assembled or not self._examines_all or now - each.began_at >= _ASSEMBLY_SECONDS:
            after = max(after, until - MAX_COMPARED)
            parts = min(until - after, MAX_PARTS) if each.differs_until else 1
            self._asked[each] = bounds(after, until, parts)
            self._awaited.update(positions)
            for host in positions:
                host.ranges[host.ids[each.channel]] = after, until, parts
        return True

    def _conclude(self, each: Comparison, edges: list[int], now: float) -> None:
        parts = itertools.pairwise(edges)
        bad = next((part for part in parts if range_key(each.key, *part) in self._differing_keys), None)
        each.confirmed, each.differs_until = edges[-1], None
        if each.differs_at is not None:
            each.in_step = 0 if bad else each.in_step + edges[-1] - edges[0]
            if each.in_step >= BACK_IN_STEP and now - each.judged_at > _ASSEMBLY_SECONDS:
                self.dismiss(each)
        elif bad and bad[1] - bad[0] > 1:
            each.confirmed, each.differs_until = bad
        elif bad:
            each.differs_at = each.confirmed = bad[1]
            each.differed_since, each.judged_at, each.in_step = now, math.inf, 0
            self.differing.add(each)
