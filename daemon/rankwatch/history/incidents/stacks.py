"""Asks for ranks' stacks in rounds, and merges the equal ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from rankwatch.common.limits import MAX_WORKER_STACKS
from rankwatch.diagnosis.model.snapshot import NEVER, Job
from rankwatch.present.wording.activity import activity_of, not_all_asked, stacks_left_out
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.process_pb2 import Inspection, Worker
from rankwatch.proto.v1.query_pb2 import StackGroup, Stacks

# Of a larger job, an even sample is taken.
MAX_STACKS = 4_096
MAX_GROUPS = 32
MAX_HOSTS_PER_GROUP = 16
MAX_WORKER_PIDS = 16
ANSWER_SECONDS = 5.0

_STACKS_PER_SECOND = 500


class Subject(Protocol):
    """A host's part of a run, or a whole job as its lead sees it."""

    id: str
    name: str
    launch: str
    owner: Owner
    job: Job

    @property
    def incident_key(self) -> str: ...

    def can_inspect(self, number: int) -> bool: ...

    def ask_for_stacks(self, number: int) -> None: ...


class StackRound:
    """One request to each of some ranks."""

    def __init__(self, subject: Subject, limit: int = MAX_STACKS) -> None:
        self.inspections: dict[int, Inspection] = {}
        self.asked: set[int] = set()
        self.asked_at = NEVER
        self._subject = subject
        self._limit = limit

    def ask(self, numbers: Iterable[int], now: float) -> None:
        for number in numbers:
            if (
                number not in self.asked
                and len(self.asked) < self._limit
                and self._subject.can_inspect(number)
            ):
                self._subject.ask_for_stacks(number)
                self.asked.add(number)
                self.asked_at = now

    def ask_everyone(self, now: float) -> None:
        there = sorted(number for number, rank in self._subject.job.ranks.items() if rank.departure is None)
        self.ask(there[:: -(-len(there) // MAX_STACKS) or 1], now)

    def take(self, inspection: Inspection) -> bool:
        if wanted := inspection.rank in self.asked:
            self.inspections[inspection.rank] = inspection
        return wanted

    def is_awaited(self, now: float) -> bool:
        in_time = now - self.asked_at < ANSWER_SECONDS + len(self.asked) / _STACKS_PER_SECOND
        return in_time and any(map(self._subject.can_inspect, self.asked - self.inspections.keys()))


class StackSurvey:
    """The stacks of all ranks, for whoever asks. Those who ask while they are being taken share them."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._round: StackRound | None = None
        self._receivers: dict[object, Callable[[Stacks], None]] = {}

    def request(self, asker: object, receive: Callable[[Stacks], None], now: float) -> None:
        self._receivers[asker] = receive
        if self._round is None:
            self._round = StackRound(self._subject)
            self._round.ask_everyone(now)

    def take(self, inspection: Inspection) -> None:
        if self._round:
            self._round.take(inspection)

    def advance(self, now: float) -> None:
        if self._round and not self._round.is_awaited(now):
            stacks = merge(self._subject.job, self._round.inspections, self._round.asked)
            receivers, self._receivers, self._round = self._receivers, {}, None
            for receive in receivers.values():
                receive(stacks)


def merge(job: Job, inspections: Mapping[int, Inspection], asked: Iterable[int]) -> Stacks:
    alike: dict[object, list[Inspection]] = defaultdict(list)
    for _, inspection in sorted(inspections.items()):
        if inspection.threads and inspection.threads[0].frames:
            alike[_place(inspection)].append(inspection)
    groups = sorted(alike.values(), key=len, reverse=True)
    answered, asked = {each.rank for group in groups for each in group}, set(asked)
    stacks = Stacks(
        taken_at=max((each.taken_at for each in inspections.values()), default=0),
        groups=[_group(job, group) for group in groups[:MAX_GROUPS]],
        unanswered=sorted(asked - answered),
    )
    problems = (inspections[number].stack_problem for number in stacks.unanswered if number in inspections)
    rest = [[each.rank for each in group] for group in groups[MAX_GROUPS:]]
    stacks.notes.extend(stacks_left_out(rest, stacks.unanswered, next(filter(None, problems), "")))
    if len(asked) < job.world_size:
        stacks.notes.append(not_all_asked(len(asked), job.world_size, MAX_STACKS))
    return stacks


def odd_ones_out(stacks: Stacks) -> list[int]:
    """Those elsewhere than most."""
    sizes = [len(group.ranks) for group in stacks.groups]
    if not sizes or 2 * sizes[0] <= sum(sizes) + len(stacks.unanswered):
        return []
    return sorted(number for group in stacks.groups[1:] for number in group.ranks)


def _place(inspection: Inspection) -> object:
    """A library that polls is now at one of its lines and now at another."""
    frames = inspection.threads[0].frames
    return inspection.state == "stopped", *(
        (each.short_file or each.file, each.function, 0 if each.library else each.line) for each in frames
    )


def _group(job: Job, alike: list[Inspection]) -> StackGroup:
    hosts = {job.ranks[each.rank].placement.host for each in alike if each.rank in job.ranks}
    group = StackGroup(
        ranks=[each.rank for each in alike], hosts=sorted(hosts)[:MAX_HOSTS_PER_GROUP], inspection=alike[0]
    )
    workers: dict[object, Worker] = {}
    for worker in (worker for each in alike for worker in each.workers):
        key = (
            () if worker.waits_for_work else tuple((frame.short_file, frame.line) for frame in worker.frames)
        )
        merged = workers.setdefault(key, Worker(frames=worker.frames, waits_for_work=worker.waits_for_work))
        merged.pids.extend(worker.pids[: MAX_WORKER_PIDS - len(merged.pids)])
    del group.inspection.workers[:]
    group.inspection.workers.extend(
        sorted(workers.values(), key=lambda each: each.waits_for_work)[:MAX_WORKER_STACKS]
    )
    activity = activity_of(group.inspection)
    group.activity = activity.words if activity else ""
    return group
