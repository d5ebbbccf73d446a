"""A job whose relays are simulated, feeding a real sidecar's core on a fake clock."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from rankwatch.common.failures import classify
from rankwatch.daemon.settings import Settings
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.relay.stream import RelayStream
from rankwatch.history.attempts import Attempts
from rankwatch.history.clock import Now
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.proto import ring
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1.process_pb2 import Inspection

TICK = 0.1
WALL = 1_800_000_000
TIMEOUT_TEXT = "Timed out waiting 4000ms for recv operation to complete"
PEER_LOST_TEXT = "Connection closed by peer"

_instances = itertools.count()


class MemorySink:
    problem = ""

    def __init__(self):
        self.saved = {}

    def submit(self, incident_id, change):
        self.saved[incident_id] = change


class Host:
    """The sidecar and its clock."""

    def __init__(self, stall_after=2.0, stored=(), now=1000.0, attempts=(), carryovers=None, **settings):
        self.now = now
        self.jobs = []
        self.ever_blamed = set()
        settings = Settings(
            socket=Path("unused"), state_dir=Path("unused"), stall_after=stall_after, **settings
        )
        self.sidecar = Sidecar(
            settings, IncidentRegistry(stored, MemorySink(), Attempts(attempts), carryovers), self.clock
        )

    def restart(self, carryovers, down=1.0):
        """As after a kill. The relays come back with all that they have sent."""
        old, self.now = self.sidecar, self.now + down
        saved = [each.incident for each in old.registry.sinks.saved.values() if each]
        registry = IncidentRegistry(saved, old.registry.sinks, Attempts(old.registry.attempts), carryovers)
        self.sidecar = Sidecar(old.settings, registry, self.clock)
        for relay in (relay for job in self.jobs for relay in job.relays.values()):
            relay.connect()

    @property
    def clock(self):
        return Now(self.now, WALL + self.now)

    @property
    def incidents(self):
        return self.sidecar.registry.incidents()

    def tick(self):
        self.now += TICK
        for relay in (relay for job in self.jobs for relay in job.relays.values()):
            if relay.host is self:
                relay.flush()
        self.sidecar.check(self.clock)
        assert self.sidecar.health.check_errors == 0
        self.ever_blamed.update(rank for incident in self.incidents for rank in incident.culprits)

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.tick()

    def stamp(self):
        """Nanoseconds, never twice the same."""
        self.now += 1e-6
        return int(self.now * 1e9)


@dataclass(frozen=True)
class Op:
    relay: "Relay"
    lane: int
    sequence: int

    def end(self, flags=0):
        self._event(ring.END, flags=flags)

    def unobserved(self):
        self._event(ring.UNOBSERVED)

    def refuse(self):
        self.relay.counters[self.lane][0] -= 1
        self._event(ring.REFUSED)

    def fail(self, text):
        failure = self.relay.batch.failures.add(id=next(self.relay.ids), code=int(classify(text)), text=text)
        self._event(ring.FAILED, failure.id)

    def pending(self, flags=0):
        self.relay.event(ring.PENDING, self.lane, self.sequence, flags=flags)
        return self

    def _event(self, kind, reference=0, flags=0):
        self.relay.counters[self.lane][1] -= 1
        self.relay.event(kind, self.lane, self.sequence, reference, flags=flags)


class Relay:
    def __init__(self, job, rank, **hello):
        self.job, self.host, self.rank = job, job.host_of(rank), rank
        self.silent = self.losing = self.starved = False
        self.steps = 0
        self.working = None  # True or False once its relay can tell
        self.peers_starting = self.serves = False
        self._lull_ns, self._stack, self._sampled_at, self._moved_ns = 0, None, 0, self.host.stamp()
        self._usage = ingest.ProcessUsage()
        self.ids = itertools.count(1)
        self.counters = []
        self.batch = ingest.Batch()
        self._lanes, self._groups, self._sent = {}, {}, []
        self._lost, self._ever_lost, self._polled_ns = 0, False, 0
        fields = {
            "instance": f"instance-{next(_instances)}",
            "rendezvous": job.rendezvous,
            "job": job.name,
            "world_size": job.size,
            "placement": {"rank": rank, "host": f"node-{rank // 8}", "pid": job.first_pid + rank},
            "announced_ns": self.host.stamp(),
        }
        self.hello = ingest.Hello(**(fields | hello))
        self.connect()

    def connect(self):
        """A new stream, which begins with all that was sent before."""
        self.host = self.job.host_of(self.rank)
        self.hello.sent_ns = self.host.stamp()
        self.run, self.feed = self.host.sidecar.join(self.hello, self.job.caller, self.host.now)
        self.stream = RelayStream(self.run, self.feed, self.hello)
        self.host.sidecar.sources.append(self.stream)
        self.hello.run = self.run.id
        for batch in self._sent:
            batch.complete_until_ns = 0
            self._send(batch)

    def start(
        self, op="all_reduce", group="0", peer=None, tag=0, flags=ring.WAITED | ring.BLOCKING, **fields
    ):
        """By default the rank then blocks in the operation, as in a synchronous call on Gloo."""
        lane = self._lane(op, group, peer, tag)
        raced = ring.RACED if fields.pop("raced", False) else 0
        if op not in ("barrier", "new_group", "init_process_group"):
            fields = {"dtype": "float32", "element_size": 4, "elements": 8, "device": "cpu"} | fields
        if own := fields.pop("path", None):
            fields |= {"call_site": own[0], "path": self.batch.paths.add(id=next(self.ids), own=own).id}
        fields = {"call_site": "train.py:10 in step", "thread": "MainThread"} | fields
        signature = self.batch.signatures.add(id=next(self.ids), op=f"OP_{op.upper()}", **fields)
        counters = self.counters[lane]
        counters[:] = counters[0] + 1, counters[1] + 1
        self.event(ring.START, lane, counters[0], signature.id, self.steps, raced)
        started = Op(self, lane, counters[0])
        return started if flags is None else started.pending(flags)

    def event(self, kind, lane, sequence, reference=0, detail=0, flags=0):
        if self.losing:
            self._lost += 1 + len(self.batch.events.kinds)
            self.batch.ClearField("events")
            return
        events = self.batch.events
        columns = (
            events.kinds,
            events.lanes,
            events.sequences,
            events.references,
            events.details,
            events.flags,
        )
        for column, value in zip(columns, (kind, lane, sequence, reference, detail, flags), strict=True):
            column.append(value)
        events.times_ns.append(self.host.stamp())

    def leave(self, kind, error=None):
        leaving = self.batch.leavings.add(kind=f"LEAVING_KIND_{kind}", time_ns=self.host.stamp())
        if error:
            leaving.exception.type, _, leaving.exception.text = error.partition(": ")
            leaving.code = int(classify(error))

    def expect(self, label="", seconds=0):
        """With no arguments, it leaves the block."""
        now = self.host.stamp()
        self.batch.expectations.add(time_ns=now, label=label, until_ns=seconds and now + int(seconds * 1e9))

    def be_at(self, *sites, works=None):
        """Until its next call. Sites are `FILE:LINE in FUNCTION`, innermost first. Packages have folders."""
        self._stack, self.working = [], self.working if works is None else works
        for file, line, function in (re.split(":| in ", site) for site in sites):
            path = f"/site-packages/{file}" if "/" in file else file
            frame = {"file": path, "short_file": file, "line": int(line), "function": function}
            self._stack.append(frame | {"library": "/" in file})

    def signal(self):
        self.batch.stop_signal_ns = self.host.stamp()

    def die(self, status=None, **fields):
        self.batch.end.CopyFrom(ingest.ProcessEnd(time_ns=self.host.stamp(), exit_status=status, **fields))

    def finish(self):
        self.leave("DESTROYED")
        self.leave("EXITED")
        self.die(0)

    def raise_and_exit(self, error):
        self.leave("RAISED", error)
        self.leave("EXITED")
        self.die(1)

    def flush(self):
        if self.silent or self.feed.ended:
            return
        batch, self.batch = self.batch, ingest.Batch()
        batch.number, batch.complete_until_ns = len(self._sent) + 1, self.host.stamp()
        batch.polled_ns = self._polled_ns = self._polled_ns if self.starved else batch.complete_until_ns
        batch.optimizer_steps = self.steps
        batch.serves = self.serves
        self._add_lull(batch)
        self._add_usage(batch)
        batch.dropped_events, self._lost = self._lost, 0
        self._ever_lost = self._ever_lost or batch.dropped_events > 0
        for lane, (started, pending) in enumerate(self.counters if self._ever_lost else ()):
            batch.counters.add(lane=lane, started=started, pending=pending)
        self._sent.append(batch)
        self._send(batch)
        if self.feed.ended:
            self.feed.close(self.host.now)

    def _send(self, batch):
        self.stream.take(batch, self.host.now)
        self.host.sidecar.note_events(len(batch.events.kinds), self.host.now)

    def _add_lull(self, batch):
        if batch.events.kinds:
            if self._lull_ns:
                batch.lull.since_ns, batch.lull.until_ns = self._lull_ns, batch.events.times_ns[0]
                self._lull_ns, self._stack = 0, None
            self._moved_ns = batch.events.times_ns[-1]
        elif self._stack and batch.complete_until_ns - self._moved_ns >= 1e9:
            self._lull_ns = self._moved_ns
            if self.host.now - self._sampled_at >= 0.4:
                self._sampled_at, batch.lull.since_ns = self.host.now, self._lull_ns
                batch.lull.samples.add(time_ns=batch.complete_until_ns, frames=self._stack)

    def _add_usage(self, batch):
        if self.working is not None and (self.working or batch.events.kinds or not self._usage.worked_ns):
            self._usage.worked_ns = batch.complete_until_ns
        if self.peers_starting:
            self._usage.peers_starting_ns = batch.complete_until_ns
        if self._usage.ByteSize():
            batch.usage.CopyFrom(self._usage)

    def join(self, name, place, size, key="key"):
        """A group with a rendezvous of its own."""
        joint = {"key": key, "place": place, "size": size}
        group = self.batch.groups.add(id=len(self._groups), name=name, members=[self.rank], joint=joint)
        self._groups[name] = group.id
        self.use(name)

    def inspect(self, *sites, **fields):
        """Answers a request for stacks. Each site is FILE:LINE, innermost first."""
        frames = [
            {"file": site.split(":")[0], "line": int(site.split(":")[1]), "function": "f"} for site in sites
        ]
        self.feed.wanted_inspections.remove(self.rank)
        threads = [{"name": "MainThread", "frames": frames}]
        self.host.sidecar.take_inspection(self.run, Inspection(rank=self.rank, threads=threads, **fields))

    def was_suspended(self, seconds):
        until = self.host.stamp()
        self.batch.suspensions.add(since_ns=until - int(seconds * 1e9), until_ns=until)

    def use(self, group):
        self._lane("all_reduce", group, None, 0)

    def close(self, group):
        self.batch.closed_groups.add(group=self._group(group), time_ns=self.host.stamp())

    def _lane(self, op, group, peer, tag):
        if op in ("new_group", "init_process_group"):
            fields = {"kind": "LANE_KIND_GROUP_CREATION"}
        else:
            kind = {"send": "SEND", "recv": "RECEIVE_ANY" if peer is None else "RECEIVE"}.get(
                op, "COLLECTIVE"
            )
            fields = {"kind": f"LANE_KIND_{kind}", "group": self._group(group), "peer": peer, "tag": tag}
            fields["backend"] = self.job.backend
        key = tuple(fields.items())
        if key not in self._lanes:
            self._lanes[key] = self.batch.lanes.add(id=len(self._lanes), **fields).id
            self.counters.append([0, 0])
        return self._lanes[key]

    def _group(self, name):
        if name not in self._groups:
            self._groups[name] = self.batch.groups.add(
                id=len(self._groups),
                name=name,
                description="default_pg" if name == "0" else "",
                members=self.job.groups[name],
                timeout_seconds=self.job.timeout,
            ).id
        return self._groups[name]


class Sim:
    """`sim[2]` is the relay of rank 2."""

    def __init__(self, size=4, *, host=None, watched=None, name="train", port=29500, **options):
        self.host = host or Host()
        self.size, self.name, self.rendezvous = size, name, f"node-0:{port}|{size}|0"
        self.backend, self.timeout = options.pop("backend", "gloo"), options.pop("timeout", 600)
        self.caller = options.pop("caller", ADMINISTRATOR)
        self.first_pid = options.pop("first_pid", 5000)
        self.groups = {"0": list(range(size)), **options.pop("groups", {})}
        self.relays = {rank: Relay(self, rank, **options) for rank in watched or range(size)}
        self.host.jobs.append(self)

    def host_of(self, rank):
        return self.host

    def __getitem__(self, rank):
        return self.relays[rank]

    def start(self, ranks=None, op="all_reduce", group="0", **fields):
        ranks = [r for r in self.groups[group] if r in self.relays] if ranks is None else ranks
        return [self[rank].start(op, group, **fields) for rank in ranks]

    def together(self, op="all_reduce", group="0", times=1, **fields):
        for _ in range(times):
            for started in self.start(None, op, group, **fields):
                started.end()
        return self

    def advance(self, seconds):
        self.host.advance(seconds)
        return self

    def suspend(self, seconds):
        """With its relays."""
        for relay in self.relays.values():
            relay.silent = True
        self.advance(seconds)
        for relay in self.relays.values():
            relay.silent = False
            relay.was_suspended(seconds)
            self.advance(TICK)
        return self

    @property
    def incidents(self):
        return [
            incident
            for incident in self.host.incidents
            if incident.run == next(iter(self.relays.values())).run.id
        ]

    @property
    def incident(self):
        (incident,) = self.incidents
        assert self.host.ever_blamed <= {rank for each in self.host.incidents for rank in each.culprits}
        return incident

    @property
    def verdicts(self):
        return sorted((each.kind, list(each.culprits)) for each in self.incidents)

    def train(self, seconds, group="0"):
        for _ in range(round(seconds / TICK)):
            self.together(group=group).advance(TICK)
        return self

    @property
    def verdict(self):
        return self.incident.kind, list(self.incident.culprits), list(self.incident.suspects)
