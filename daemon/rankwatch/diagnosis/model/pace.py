"""What is known of a job's pace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class ChannelName(NamedTuple):
    """Stands for a channel in totals, which outlive the snapshot when a sidecar restarts."""

    name: str  # these three are its group's
    description: str
    joint: bool
    size: int
    others: tuple[object, ...]  # which tell apart the channels that share the above


@dataclass(frozen=True, slots=True)
class Lateness:
    """The rank that has made the others wait longest in the last `seconds`."""

    rank: int
    seconds: float
    caused: float  # for the average other rank
    own_wait: float
    usual_wait: float  # the median of the others
    steps: int
    late_steps: int  # those in which it was the cause
    waiting: tuple[int, ...]
    longest: float = 0.0  # the most of `caused` that fell at once


@dataclass(frozen=True, slots=True)
class Pausing:
    """A rank that has been late again and again in the last `seconds`, while the others have not."""

    rank: int
    seconds: float
    caused: float
    pauses: int
    waiting: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slowing:
    """The steps since `since_step` are slower than those before. Seconds are for each step."""

    since_step: int
    steps: int
    before: float
    now: float
    in_collectives: float  # of the difference, less waiting for late ranks
    collective: tuple[ChannelName, str] | None  # the channel and op that took most of that
    extra: float  # over all those steps, where `now` is of the latest
    is_easing: bool = False  # the very latest steps are not slow


@dataclass(frozen=True, slots=True)
class SlowRequests:
    """A server's latest requests, which take longer than earlier ones of their size."""

    requests: int
    seconds: float  # over which they came
    lost_seconds: float
    before: float  # these two are of a typical one
    now: float
