"""Sorts ranks into runs: one for each initialisation of each job."""

from __future__ import annotations

import itertools
import math
import re
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.common.addresses import host_name
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.daemon.settings import Settings
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.live import Clock, Feed
from rankwatch.daemon.sources.validation import MAX_RANKS, MAX_RIVALS, require, validate_hello, within
from rankwatch.diagnosis.model.prune import prune
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import Channel, Job, Rank
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.diagnosis.timing.collector import MAX_UNSETTLED, TimingCopy
from rankwatch.history.owners import Caller, owner_key
from rankwatch.present.names import full_name
from rankwatch.proto.membership import MAX_ADDRESSES, is_address, run_of
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1.ingest_pb2 import Hello
from rankwatch.proto.v1.owner_pb2 import Owner

MAX_RUNNING_JOBS = 256
MAX_ENDED_JOBS = 256
KEEP_ENDED_SECONDS = 300.0
# A relay reconnects within a second, so one that stays away this long is gone.
LOST_AFTER_SECONDS = 30.0

_RUN_ID = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True)
class Membership:
    """What rank 0 has told the job's ranks."""

    run: str
    secret: str = field(repr=False)
    addresses: tuple[str, ...]


class HostRun:
    def __init__(
        self, run_id: str, name: str, owner: Owner, hello: Hello, settings: Settings, now: float
    ) -> None:
        self.id = run_id
        self.owner = owner
        self.label = name  # in metrics, where all owners' jobs meet
        self.name, self.wanted_name = name, short(hello.job)
        self.membership: Membership | None = None
        self._told_by_rank_0 = False
        self._has_peers = bool(settings.peer_listen or settings.lead)
        self.rendezvous = _rendezvous(hello)
        self.earlier_rendezvous = _earlier_rendezvous(hello)
        self.announced_at = now  # by the first rank that was heard
        self.launch = short(hello.launch)
        self.job = Job(
            hello.world_size, hello.stall_after_seconds or settings.stall_after, first_heard_at=now
        )
        self.job.is_helper, self.job.idle_after = (
            hello.helper,
            hello.idle_after_seconds or settings.idle_after,
        )
        self.earlier_run = ""  # the `incident_key` of the run that its processes had before
        self.is_rival = False  # its processes claim ranks that others have, in whose run that is reported
        self.attribution = WaitAttribution(self.job.stall_after)
        self.timings_for_the_lead: deque[TimingCopy] = deque(maxlen=MAX_UNSETTLED)
        self.started_at = math.inf  # of its first process, or of the command that launched it
        self.is_first_of_launch = False
        self.is_resumed = False  # an earlier sidecar has watched it
        self.feeds: dict[int, Feed] = {}
        self.ended_at: float | None = None
        self.replaced = False  # a later run has its name, and its series

    @property
    def first_left_at(self) -> float:
        times = [feed.rank.departure.left_at for feed in self.feeds.values() if feed.rank.departure]
        times += [feed.closed_at for feed in self.feeds.values() if feed.closed_at is not None]
        return min(times, default=math.inf)

    @property
    def has_communicated(self) -> bool:
        return any(channel.finished for channel in self.job.channels.values() if not channel.is_setup)

    @property
    def incident_key(self) -> str:
        """The `run` of the incidents that a lead opens."""
        return self.membership.run if self.membership else self.id

    def learn_membership(self, rank: int, told: ingest.Membership) -> None:
        if not self._has_peers:
            return
        addresses = tuple(told.lead_addresses)
        valid = 0 < len(addresses) <= MAX_ADDRESSES and all(map(is_address, addresses))
        require(valid and 0 < len(told.secret) <= 128, "a membership needs a secret and the lead's HOST:PORT")
        self.attribution.collector.copies = self.timings_for_the_lead
        # Other ranks may first have read what an earlier try left in the store.
        if rank == 0 or not self._told_by_rank_0:
            self.membership, self._told_by_rank_0 = (
                Membership(run_of(told.secret), told.secret, addresses),
                rank == 0,
            )

    def can_inspect(self, number: int) -> bool:
        return self._inspector_of(number) is not None

    def ask_for_stacks(self, number: int) -> None:
        if feed := self._inspector_of(number):
            feed.wanted_inspections.append(number)

    def _inspector_of(self, number: int) -> Feed | None:
        """A rank that never joined has no relay, so that of a sibling looks for it."""
        siblings = self.feeds.values() if number in self.job.expected else ()
        candidates = [self.feeds[number]] if number in self.feeds else siblings
        return next((feed for feed in candidates if feed.closed_at is None and not feed.ended), None)

    def prune(self, now: float) -> set[Channel]:
        """Returns the channels that are gone."""
        if channels := prune(self.job, now):
            self.attribution.forget(channels)
            for feed in self.feeds.values():
                feed.times.forget(channels)
        return channels

    def is_over(self, now: float) -> bool:
        """Also gives up on the ranks whose relays are lost."""
        over = not is_gathering(self.job, now)
        for feed in self.feeds.values():
            if not feed.ended:
                lost = feed.closed_at is not None and now - feed.closed_at > LOST_AFTER_SECONDS
                feed.rank.watched = feed.rank.watched and not lost
                over = over and lost
        return over

    def has_process_of(self, hello: Hello) -> bool:
        return any(feed.is_of_process(hello) for feed in self.feeds.values())

    def is_followed_by(self, hello: Hello) -> bool:
        """The rank belongs to a restart of this job, and not to another job of the same name."""
        gone = [feed for feed in self.feeds.values() if feed.rank.departure or feed.closed_at is not None]
        if len(gone) == len(self.feeds):
            return True
        same_address = self.rendezvous.rpartition("|")[0] == _rendezvous(hello).rpartition("|")[0]
        same_process = any(feed.rank.placement.pid == hello.placement.pid for feed in gone)
        return bool(gone) and (same_address or same_process)


class HostRuns:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._own_name = host_name()
        self.host = settings.host_name or self._own_name
        self._runs: dict[str, HostRun] = {}

    def __iter__(self) -> Iterator[HostRun]:
        """Oldest first."""
        return iter(list(self._runs.values()))

    def current(self) -> list[HostRun]:
        return [run for run in self if not run.replaced]

    def is_of_an_earlier_sidecar(self, run_id: str) -> bool:
        return bool(_RUN_ID.fullmatch(run_id)) and run_id not in self._runs

    def connected_ranks(self) -> int:
        return sum(feed.closed_at is None for run in self for feed in run.feeds.values())

    def join(self, hello: Hello, caller: Caller, now: float, earlier_name: str = "") -> tuple[HostRun, Feed]:
        """Only its owner's runs have any bearing on a rank. `earlier_name` is from before a restart."""
        validate_hello(hello)
        within(self.connected_ranks() + 1, MAX_RANKS, "ranks on one sidecar")
        clock = Clock()
        clock.observe(hello.sent_ns, now)
        announced_at = clock.at(hello.announced_ns)
        owner = caller.owner
        run = self._find(hello, owner, announced_at) or self._begin(
            hello, owner, announced_at, now, earlier_name
        )
        require(hello.world_size == run.job.world_size, "the world size is not that of the rank's job")
        number = hello.placement.rank
        caller.add_as_reader(run.owner)
        self._note_history(run, hello)
        if earlier := run.feeds.get(number):
            earlier.close(now)
        else:
            within(len(run.feeds) + 1, MAX_RANKS, "ranks of one job on one sidecar")
        launched_ns = hello.launched_ns if run.is_first_of_launch else 0
        times = filter(None, (hello.announced_ns, hello.started_ns, launched_ns))
        run.started_at = min(run.started_at, now, *map(clock.at, times))
        run.job.expected.update(hello.local_ranks)
        run.job.expected_have_hooks = hello.switched_on_by_environment and (
            run.job.expected_have_hooks or not run.feeds
        )
        run.ended_at = None
        feed = run.feeds[number] = Feed(
            run.job, hello, clock, run.attribution.collector, self._host_of(hello)
        )
        if holder := self._holder(run, hello):
            rivals = [each for each in holder.rivals if each != feed.rank.placement]
            holder.rivals = [*rivals, feed.rank.placement][:MAX_RIVALS]
            run.is_rival = run.replaced = True
        return run, feed

    def _host_of(self, hello: Hello) -> str:
        """A sidecar that was started outside Slurm learns its host's name there from the jobs."""
        reported = short(hello.placement.host)
        if self._settings.host_name or reported == self._own_name:
            return self.host
        if hello.placement.slurm_job and reported:
            self.host = reported
        return reported

    def forget_ended(self, now: float) -> list[HostRun]:
        ended = sorted((run for run in self if run.ended_at is not None), key=lambda run: run.ended_at or 0)
        old = [run for run in ended if now - (run.ended_at or now) > KEEP_ENDED_SECONDS]
        forgotten = max(old, ended[:-MAX_ENDED_JOBS], key=len)
        for run in forgotten:
            del self._runs[run.id]
        return forgotten

    def _of(self, owner: Owner) -> list[HostRun]:
        return [run for run in self if owner_key(run.owner) == owner_key(owner)]

    def _find(self, hello: Hello, owner: Owner, announced_at: float) -> HostRun | None:
        number = hello.placement.rank
        alike = [run for run in self._of(owner) if run.rendezvous == _rendezvous(hello)]
        for run in alike:
            if number in run.feeds and run.feeds[number].instance == short(hello.instance):
                return run
        free = [run for run in alike if number not in run.feeds]
        named = [run for run in free if run.id == hello.run]
        # A rank that began after a member had left belongs to the job's next try.
        return next(itertools.chain(named, (run for run in free if announced_at <= run.first_left_at)), None)

    def _holder(self, own: HostRun, hello: Hello) -> Rank | None:
        """A live process with the same rank at the same address, in a job that has not got going."""
        number = hello.placement.rank
        if hello.world_size == 1:  # it meets nobody, so its address says nothing
            return None
        for run in itertools.takewhile(lambda run: run is not own, self._of(own.owner)):
            feed = run.feeds.get(number) if run.rendezvous == own.rendezvous and not run.is_rival else None
            if feed and feed.closed_at is None and run.first_left_at == math.inf and not run.has_communicated:
                return feed.rank
        return None

    def _note_history(self, own: HostRun, hello: Hello) -> None:
        runs = [run for run in self._of(own.owner) if run is own or run.has_process_of(hello)]
        for earlier, later in itertools.pairwise(runs):
            earlier.job.is_superseded = later.job.is_reinitialised = True
            later.earlier_run = earlier.incident_key

    def _begin(
        self, hello: Hello, owner: Owner, announced_at: float, now: float, earlier_name: str
    ) -> HostRun:
        running = sum(run.ended_at is None for run in self)
        within(running + 1, MAX_RUNNING_JOBS, "running jobs on one sidecar")
        resumed = self.is_of_an_earlier_sidecar(hello.run)
        run_id = hello.run if resumed else secrets.token_hex(8)
        own = self._of(owner)
        later = _next_run(own, hello, announced_at)
        name = later.name if later else _take_name(own, hello, earlier_name)
        run = HostRun(run_id, name, owner, hello, self._settings, now)
        if any(each.label == name and each.ended_at is None for each in self if each not in own):
            run.label = full_name(name, owner)
        run.announced_at, run.replaced = announced_at, later is not None
        run.is_resumed = resumed
        run.is_first_of_launch = not resumed and all(each.launch != run.launch for each in own)
        runs = list(self)
        runs.insert(runs.index(later) if later else len(runs), run)
        self._runs = {each.id: each for each in runs}
        return run


# Each initialisation has its own relays, so a process's runs may be heard of in any order.


def _next_run(runs: list[HostRun], hello: Hello, announced_at: float) -> HostRun | None:
    named = (run for run in runs if run.earlier_rendezvous == _rendezvous(hello))
    later = [run for run in named if announced_at < run.announced_at]
    return _of_same_job(later, hello, may_be_unheard=hello.world_size > 1)


def _last_run(current: list[HostRun], hello: Hello) -> HostRun | None:
    named = [run for run in current if run.rendezvous == _earlier_rendezvous(hello)]
    return _of_same_job(named, hello, may_be_unheard=all(run.job.world_size > 1 for run in named))


def _take_name(runs: list[HostRun], hello: Hello, earlier_name: str) -> str:
    holders, wanted = {run.name: run for run in runs if not run.replaced}, short(hello.job)
    if last := _last_run(list(holders.values()), hello):
        last.replaced = True
        return last.name
    name, number = earlier_name or wanted, 1
    while (holder := holders.get(name)) and not holder.is_followed_by(hello):
        number += 1
        name = f"{wanted}-{number}"
    if holder:
        holder.replaced = True
    return name


def _of_same_job(runs: list[HostRun], hello: Hello, may_be_unheard: bool) -> HostRun | None:
    """Jobs of one rank can share an address, so only the process tells them apart."""
    alike = [run for run in runs if run.wanted_name == short(hello.job)]
    with_process = (run for run in alike if run.has_process_of(hello))
    return next(itertools.chain(with_process, alike if may_be_unheard else ()), None)


def _earlier_rendezvous(hello: Hello) -> str | None:
    return printable(hello.earlier_rendezvous, MAX_TEXT_CHARS) or None


def _rendezvous(hello: Hello) -> str:
    return printable(hello.rendezvous, MAX_TEXT_CHARS)
