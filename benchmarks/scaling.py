"""Times the checks on every kind of incident at two sizes, and fails where the cost outgrows the ranks.

The job has tensor groups of 8, data groups across them, expert groups of an eighth of the job with even
splits, and expert groups of 64 with uneven ones.
"""

from __future__ import annotations

import argparse
import gc
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from harness import print_table

from rankwatch.common.failures import FailureCode
from rankwatch.daemon.cluster.digests import digest
from rankwatch.diagnosis.checks import diagnose_all
from rankwatch.diagnosis.checks.slowdown import check_slowdown
from rankwatch.diagnosis.checks.straggler import check_straggler
from rankwatch.diagnosis.model import snapshot as model
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.pace import Lateness, Slowing
from rankwatch.diagnosis.model.reconcile import reconcile
from rankwatch.diagnosis.model.snapshot import Departure, Operation, State
from rankwatch.history.incidents.evidence import describe
from rankwatch.proto.v1.query_pb2 import Incident

SIZES = 1_024, 10_240
MOST_GROWTH = 15.0
NOW, FAULT_AT, ODD = 1_000.0, 900.0, 523
ALL_REDUCE = Signature("all_reduce", "float32", 4, 8, call_site="train.py:10 in step")
BROADCAST = Signature("broadcast", "int64", 8, 1, root=0, call_site="train.py:20 in save")
EVEN = Signature("all_to_all", "bfloat16", 2, 8, send_splits=(4,), receive_splits=(4,))


class Scene:
    """A job whose ranks have each finished one collective in every group."""

    def __init__(self, size: int, expert_size: int = 0) -> None:
        self.size, self.job = size, model.Job(size, stall_after=10.0)
        self.ranks = [
            model.Rank(n, model.Placement(f"node-{n // 8}"), heard_until=NOW, polled_at=NOW)
            for n in range(size)
        ]
        self.job.ranks = dict(enumerate(self.ranks))
        self.tracks: dict[tuple[str, int], model.Track] = {}
        blocks = {"world": size, "tensor": 8, "expert": expert_size or size // 8, "uneven": 64}
        groups = [
            (name, range(at, at + each)) for name, each in blocks.items() for at in range(0, size, each)
        ]
        for name, members in [*groups, *(("data", range(at, size, 8)) for at in range(8))]:
            group = model.Group(f"{name}{members[0]}", name, tuple(members), 600.0)
            channel = self.job.channels[group] = model.Channel(
                model.ChannelKind.COLLECTIVE, group, "nccl", group.members
            )
            for number in members:
                track = channel.tracks[number] = self.tracks[name, number] = model.Track(
                    self.ranks[number], channel
                )
                self.ranks[number].tracks.append(track)
            self.finish(self.start(name, members, at=FAULT_AT - 1))
            channel.agreed = 1

    def others(self) -> list[int]:
        return [number for number in range(self.size) if number != ODD]

    def start(
        self,
        group: str,
        numbers: Iterable[int],
        call: Signature = ALL_REDUCE,
        at: float = FAULT_AT,
        **fields: Any,
    ) -> list[Operation]:
        started = []
        for number in numbers:
            track = self.tracks[group, number]
            track.started += 1
            started.append(Operation(track, track.started, call, at, taken=True, **fields))
            track.pending[track.started] = track.recent[track.started] = started[-1]
            track.rank.active_at = [at, at]
        return started

    def finish(self, operations: Iterable[Operation], state: State = State.FINISHED) -> None:
        for each in operations:
            each.state, each.ended_at = state, each.started_at + 0.01
            del each.track.pending[each.sequence]
            each.track.last_end_unobserved = state is State.UNOBSERVED
            if state is State.FINISHED:
                each.track.finished = each.channel.finished = each.sequence

    def fail(self, operations: list[Operation], code: FailureCode, after: float) -> None:
        self.finish(operations, State.FAILED)
        for each in operations:
            each.failure, each.ended_at, each.track.rank.failed = (
                model.Failure(code, "it failed"),
                FAULT_AT + after,
                each,
            )

    def leave(
        self, numbers: Iterable[int], at: float = FAULT_AT + 1, signalled: bool = False, **how: Any
    ) -> None:
        for number in numbers:
            rank, left_at = self.ranks[number], at + number / self.size / 10
            rank.departure, rank.heard_until = Departure(left_at, ended_at=left_at, **how), math.inf
            rank.stop_signal_at = left_at - 0.01 if signalled else None


SCENES: dict[str, tuple[str | None, Callable[[Scene], object]]] = {}


def scene(kind: str | None) -> Callable[[Callable[[Scene], object]], None]:
    return lambda stage: SCENES.update({stage.__name__.replace("_", " "): (kind, stage)})


@scene(None)
def healthy(s: Scene) -> None:
    s.finish(s.start("expert", range(s.size), EVEN, at=NOW - 1))


@scene(None)
def clean_exit(s: Scene) -> None:
    s.leave(range(s.size), destroyed=False, exited_at=FAULT_AT + 1)


@scene(None)
def cancellation(s: Scene) -> None:
    s.start("world", s.others())
    s.leave(range(s.size), signalled=True, exit_status=-15)


@scene(None)
def whole_job_killed(s: Scene) -> None:
    s.start("world", range(s.size))
    s.leave(range(s.size), exit_status=-9)


@scene("mismatch")
def mismatch(s: Scene) -> None:
    s.start("world", s.others())
    s.start("world", [ODD], BROADCAST)


@scene("mismatch")
def even_splits_that_differ(s: Scene) -> None:
    odd = Signature("all_to_all", "bfloat16", 2, 8, send_splits=(5,), receive_splits=(5,))
    s.finish(s.start("expert", s.others(), EVEN) + s.start("expert", [ODD], odd))


@scene("mismatch")
def uneven_splits_that_differ(s: Scene) -> None:
    for number in range(s.size):
        sent, expected = (1 + number % 64 + (number == ODD),) * 64, tuple(range(1, 65))
        call = Signature("all_to_all", "bfloat16", 2, send_splits=sent, receive_splits=expected)
        s.finish(s.start("uneven", [number], call))


@scene("absent")
def absent_through_groups(s: Scene) -> None:
    mates = [number for number in s.others() if number // 8 == ODD // 8]
    s.start("tensor", mates)
    s.start("data", sorted(set(s.others()) - set(mates)))


@scene("absent")
def absent_with_hidden_ends(s: Scene) -> None:
    s.start("world", s.others(), end_hidden=True)


@scene("absent")
def absent_with_unobserved_ends(s: Scene) -> None:
    s.finish(s.start("world", s.others()), State.UNOBSERVED)


@scene("absent")
def half_are_absent(s: Scene) -> None:
    s.start("world", range(0, s.size, 2))


@scene("absent")
def absent_until_all_time_out(s: Scene) -> None:
    s.fail(s.start("world", s.others()), FailureCode.TIMEOUT, 60)
    s.leave(s.others(), FAULT_AT + 61, exit_status=-6)


@scene("absent")
def absent_until_all_are_aborted(s: Scene) -> None:
    s.start("world", s.others())
    s.leave(s.others(), FAULT_AT + 61, exit_status=-6)


@scene("deadlock")
def deadlock(s: Scene) -> None:
    s.start("world", s.others())
    s.start("data", [ODD])


@scene("stuck")
def stuck_all_to_all(s: Scene) -> None:
    s.start("expert", range(s.size), EVEN, reached=True)


@scene("stuck")
def a_gpu_never_arrives(s: Scene) -> None:
    s.start("world", s.others(), reached=True)
    s.start("world", [ODD], reached=False)


@scene("stuck")
def half_the_gpus_never_arrive(s: Scene) -> None:
    for half in (0, 1):
        s.start("world", range(half, s.size, 2), reached=bool(half))


@scene("exited")
def one_dies(s: Scene) -> None:
    s.fail(s.start("world", s.others()), FailureCode.PEER_LOST, 1.5)
    s.leave([ODD], exit_status=-9)


@scene("exited")
def all_raise(s: Scene) -> None:
    s.leave(range(s.size), raised=True, exception=model.RaisedException("ValueError", "bad"), exit_status=1)


@scene("exited")
def half_the_containers_die(s: Scene) -> None:
    s.start("world", range(s.size))
    s.leave(range(s.size // 2), with_relay=True)


@scene("failed")
def the_network_fails(s: Scene) -> None:
    s.fail(s.start("world", range(s.size)), FailureCode.NETWORK, 1)


@scene("idle")
def idle(s: Scene) -> None:
    for rank in s.ranks:
        rank.activity.worked_at = FAULT_AT


@scene("unreachable")
def a_host_is_silent(s: Scene) -> None:
    s.start("world", range(8, s.size))
    for rank in s.ranks[:8]:
        rank.heard_until = FAULT_AT


@scene("straggler")
def straggler(s: Scene) -> None:
    s.finish(s.start("world", range(s.size), at=NOW - 1))
    s.job.lateness = Lateness(ODD, 15.0, 5.0, 0.0, 5.0, 100, 100, tuple(s.others()))


@scene("slowdown")
def slowdown(s: Scene) -> None:
    s.finish(s.start("world", range(s.size), at=NOW - 1))
    s.job.slowing = Slowing(100, 200, 0.1, 0.2, 0.0, None, 0.1)


def judge(job: model.Job) -> list[str]:
    """One pass of all that a sidecar does with a job."""
    reconcile(job, NOW)
    findings = [*diagnose_all(job, NOW).findings, check_straggler(job), check_slowdown(job, False, False)]
    for finding in filter(None, findings):
        describe(Incident(), finding, job, {})
    return [finding.kind for finding in findings if finding]


def seconds_for(name: str, size: int, repeats: int) -> float:
    """The least CPU time, since other work only adds to it."""
    (kind, stage), staged, times = SCENES[name], Scene(size), []
    stage(staged)
    gc.collect()
    for _ in range(repeats):
        began = time.process_time()
        kinds = judge(staged.job)
        times.append(time.process_time() - began)
        if kinds != [kind] * bool(kind):
            raise SystemExit(f"{name} at {size:,} ranks gives {kinds}, not {kind}")
    return min(times)


def all_to_all_rows() -> list[list[str]]:
    rows = []
    for name, splits in (("even", lambda _: (4,)), ("uneven", lambda size: (4,) * size)):
        stuck, running = Scene(2_048, 2_048), Scene(256, 256)
        calls = [
            Signature("all_to_all", send_splits=splits(size), receive_splits=splits(size))
            for size in (2_048, 256)
        ]
        stuck.start("expert", range(2_048), calls[0])
        for _ in range(100):
            running.finish(running.start("expert", range(8), calls[1]))
        channel = running.tracks["expert", 0].channel
        channel.tracks = {number: channel.tracks[number] for number in range(8)}
        began = time.process_time()
        judge(stuck.job)
        judged = time.process_time()
        digest(channel, 1, 101)
        rows.append([name, f"{1000 * (judged - began):.0f}", f"{10 * (time.process_time() - judged):.3f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=list(SCENES), help="by default all")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, too_costly = parser.parse_args(), []
    gc.disable()
    print_table(
        "Milliseconds of CPU to judge a job", ["", *(f"{size:,} ranks" for size in SIZES), "Growth"], []
    )
    for name in arguments.scenes:
        small, large = (seconds_for(name, size, arguments.repeats) for size in SIZES)
        print(f"| {name} | {1000 * small:.1f} | {1000 * large:.1f} | {large / small:.1f} |", flush=True)
        too_costly += [name] * (large > MOST_GROWTH * small)
    header = ["Splits", "Judging it stuck at 2,048 members, ms", "A host's digest at 256 members, ms"]
    print_table("One all-to-all", header, all_to_all_rows())
    if too_costly:
        raise SystemExit(f"The cost grows more than {MOST_GROWTH:g} times for: {', '.join(too_costly)}")


if __name__ == "__main__":
    main()
