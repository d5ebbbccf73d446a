"""The facts that a log can give. Each rank is global, and each place is a rank within a group."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.model.snapshot import Frame


class GroupName(NamedTuple):
    name: str
    description: str = ""
    is_shared: bool = True  # all members call it this. Older versions print each rank's own count of groups


DEFAULT_GROUP = GroupName("0", "default_pg")


@dataclass(slots=True)
class Timeout:
    """The watchdog gave up on an operation."""

    group: GroupName | None
    place: int
    sequence: int
    op: str
    elements_in: int
    elements_out: int
    seconds: float
    began_at: float | None = field(compare=False)
    frames: list[Frame] = field(default_factory=list, compare=False)  # innermost first


@dataclass(frozen=True, slots=True)
class Status:
    """How far a rank had got in one group."""

    place: int
    enqueued: int
    completed: int


@dataclass(frozen=True, slots=True)
class Error:
    """An exception or an abort that ended a process."""

    type: str
    text: str
    code: FailureCode
    frames: tuple[Frame, ...] = ()  # innermost first
    in_cpp: bool = False
    after_timeout: bool = field(default=False, compare=False)
    after_cancellation: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Exit:
    """A row of torchrun's table."""

    status: int
    pid: int
    host: str
    is_first: bool = field(compare=False)  # that its own launcher noticed
    at: float | None = field(default=None, compare=False)


@dataclass(slots=True)
class RankLog:
    file: str
    timeouts: list[Timeout] = field(default_factory=list)
    statuses: dict[GroupName, Status] = field(default_factory=dict)
    error: Error | None = None
    exit: Exit | None = None
    last_at: float | None = None  # of its own lines
    is_guessed: bool = False  # its lines give only its place in a group that they do not name


@dataclass(slots=True)
class Attempt:
    """One launch of a job, or as much of one as a stretch of one file shows."""

    file: str
    ranks: dict[int, RankLog] = field(default_factory=dict)
    least_world_size: int = 0
    began_at: float | None = None  # the earliest time that surely belongs to it
    last_at: float | None = None
    timed_out_at: float | None = None  # first. 0 if the line gives no time
    launcher: int | None = None  # the pid of the torchrun that reported a failure
    has_table: bool = False
    is_cancelled: bool = False
    is_restarted: bool = False  # a later part of its file is surely another attempt
    unowned_errors: list[Error] = field(default_factory=list)  # of no known rank
    remarks: list[str] = field(default_factory=list)  # lines of NCCL and Slurm, to be quoted

    @property
    def shows_trouble(self) -> bool:
        return bool(self.ranks or self.launcher is not None or self.is_cancelled)

    def note_time(self, at: float | None, waited: float = 0.0) -> None:
        if at is not None:
            self.began_at = min(at - waited, self.began_at or at)
            self.last_at = max(at, self.last_at or at)
