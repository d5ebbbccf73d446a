"""One rank's timeline, and every rule by which a pause on it is normal.

Checks ask it whether a late rank is excused, stragglers whether an operation's time counts, and a job's
report adds up the same spells.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

MAX_SPELLS = 64
MAX_PLACES = 16  # the latest of one lull
SHORTEST_PAUSE_SECONDS = 2.0
# A rank's next operation may come this long after a pause.
_AFTER_A_PAUSE_SECONDS = 60.0
# A job is idle once it has paused this many times as long as it ever did.
_IDLE_FACTOR = 3

Interval = tuple[float, float]  # from, and until, which is infinite while it lasts


class Phase(enum.IntEnum):
    """What time goes to, other than training. Where phases overlap, the first of these has the time."""

    SUSPENDED = enum.auto()
    EXPECTED = enum.auto()
    HANG = enum.auto()
    CHECKPOINT = enum.auto()
    PAUSE = enum.auto()  # training stands still for something else that a rank does
    LONG_WAIT = enum.auto()  # a hang, unless it turns out to be a pause
    START_UP = enum.auto()
    SHUTDOWN = enum.auto()
    BACKGROUND_CHECKPOINT = enum.auto()  # training goes on beside it


@dataclass(slots=True, eq=False)
class Spell:
    """A pause by the job's own design: a block of `expected`, a checkpoint, or other work."""

    phase: Phase
    since: float
    label: str = ""
    limit_at: float = math.inf
    ended_at: float | None = None

    @property
    def until(self) -> float:
        return self.limit_at if self.ended_at is None else min(self.limit_at, self.ended_at)

    @property
    def has_ended_in_time(self) -> bool:
        return self.ended_at is not None and self.ended_at <= self.limit_at


@dataclass(slots=True)
class Lull:
    """A time in which a rank's training thread makes no call, as samples of its stack show it."""

    since: float
    work_places: tuple[str, ...] = ()
    rest_places: tuple[str, ...] = ()  # since it last worked
    is_at_a_file_lock: bool = False
    awaited_requests_until: float = -math.inf  # infinite while it may


@dataclass(slots=True, eq=False)
class Activity:
    lull: Lull | None = None
    serves: bool = False
    spells: list[Spell] = field(default_factory=list)  # the latest that hold training up, oldest first
    suspensions: list[Interval] = field(default_factory=list)  # the latest times in which it did not run
    worked_at: float | None = None  # also without communicating
    checkpointed_at: float = -math.inf  # when it was last seen to stage, write or read one
    longest_pause: float = 0.0  # in which it neither worked nor waited, and from which it came back
    peers_starting_at: float | None = None  # when a rank of its host was last seen on its way to initialising

    def begin(self, spell: Spell) -> None:
        latest = spell if spell.phase is Phase.EXPECTED else self.expected
        recent = spell.since - _AFTER_A_PAUSE_SECONDS
        kept = [each for each in self.spells if each is latest or each.until >= recent]
        self.spells = [*kept, spell][-MAX_SPELLS:]

    def work(self, at: float, has_waited: bool) -> None:
        """A server's waits for requests say nothing of how long a request may stand still."""
        if self.worked_at is not None and not (has_waited or self.serves):
            self.longest_pause = max(self.longest_pause, self.running_seconds(self.worked_at, at))
        self.worked_at = at

    @property
    def expected(self) -> Spell | None:
        """Its latest block of `expected`."""
        return next((each for each in reversed(self.spells) if each.phase is Phase.EXPECTED), None)

    @property
    def overrun(self) -> Spell | None:
        """The block of `expected` that it is in. Only past its limit can a finding name the rank."""
        spell = self.expected
        return spell if spell and spell.ended_at is None else None

    def is_expected_to_be_late(self, at: float, grace: float = 0.0) -> bool:
        """A rank that has left its block in time still needs a moment to get to those who wait."""
        spell = self.expected
        return spell is not None and at <= spell.until + (grace if spell.has_ended_in_time else 0)

    @property
    def busy_until(self) -> float:
        """The last sign, apart from its operations, that it was getting on."""
        resumed_at = spell.ended_at if (spell := self.expected) else None
        return max(self.worked_at or 0, self.peers_starting_at or 0, resumed_at or 0)

    @property
    def unusual_pause_seconds(self) -> float:
        return _IDLE_FACTOR * self.longest_pause

    def has_paused_lately(self, at: float) -> bool:
        return any(at - each.until <= _AFTER_A_PAUSE_SECONDS for each in self.spells)

    def excuses(self, started_at: float, previous_at: float) -> bool:
        """An operation that started within a spell, or came first on its track after one, is no measure."""
        return any(
            each.since <= started_at <= each.until
            or (
                each.has_ended_in_time
                and previous_at <= each.until < started_at <= each.until + _AFTER_A_PAUSE_SECONDS
            )
            for each in self.spells
        )

    def running_seconds(self, since: float, until: float) -> float:
        """A rank that does not run neither waits nor idles."""
        seconds = until - since
        for stopped_at, continued_at in self.suspensions:
            seconds -= max(min(until, continued_at) - max(since, stopped_at), 0.0)
        return seconds

    def was_suspended(self, since: float, until: float) -> bool:
        return any(
            since < continued_at and stopped_at < until for stopped_at, continued_at in self.suspensions
        )
