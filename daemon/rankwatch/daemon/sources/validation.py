"""Refuses messages that are malformed or past a limit, before anything is taken from them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rankwatch.common import limits
from rankwatch.proto.v1 import ingest_pb2 as ingest

MAX_RANKS = 1_024  # on one sidecar
MAX_MEMBERSHIPS_PER_JOB = 4 * 1024 * 1024
# Of one rank.
MAX_RIVALS = 8
MAX_BLIND_SPOTS = 24
MAX_DEVICES_PER_RANK = 64
MAX_CHECKPOINTS_AT_ONCE = 16


class Refusal(Exception):
    """Ends one stream. The text goes to the relay, and from there into the trainer's log."""

    REASON: str  # in the metrics
    STATUS: str  # gRPC's


class Malformed(Refusal):
    REASON = "malformed"
    STATUS = "INVALID_ARGUMENT"


class PastLimit(Refusal):
    REASON = "limit"
    STATUS = "RESOURCE_EXHAUSTED"


class NotAllowed(Refusal):
    REASON = "not_allowed"
    STATUS = "PERMISSION_DENIED"


class OtherRelease(Refusal):
    REASON = "release"
    STATUS = "INVALID_ARGUMENT"


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Malformed(problem)


def within(number: int, limit: int, what: str) -> None:
    if number > limit:
        raise PastLimit(f"{number:,} {what} are more than the limit of {limit:,}")


def require_ranks(ranks: Sequence[int], world_size: int, what: str) -> None:
    within(len(ranks), limits.MAX_WORLD_SIZE, f"ranks in {what}")
    if ranks and max(ranks) >= world_size:
        raise Malformed(f"{what} names rank {max(ranks)} in a job of {world_size} ranks")


def validate_hello(hello: ingest.Hello) -> None:
    require(
        hello.instance and hello.rendezvous and hello.job, "a Hello needs an instance, rendezvous and job"
    )
    require(hello.world_size, "a Hello needs a world size")
    within(hello.world_size, limits.MAX_WORLD_SIZE, "ranks in a job")
    require_ranks([hello.placement.rank], hello.world_size, "the Hello")
    require_ranks(hello.local_ranks, hello.world_size, "local_ranks")
    for name in ("stall_after_seconds", "idle_after_seconds"):
        require(0 <= getattr(hello, name) < math.inf, f"{name} must be finite and not negative")


def validate_batch(batch: ingest.Batch, world_size: int, largest_joint_group: int) -> None:
    events = batch.events
    columns = events.lanes, events.sequences, events.times_ns, events.references, events.details, events.flags
    require(all(len(c) == len(events.kinds) for c in columns), "the columns of the events differ in length")
    within(len(events.kinds), limits.MAX_EVENTS_PER_BATCH, "events in a batch")
    for group in batch.groups:
        require_ranks(group.members, world_size, "a group")
        require(len(set(group.members)) == len(group.members), "a group names a member twice")
        require(0 <= group.timeout_seconds < math.inf, "a group's timeout must be finite and not negative")
    for signature in batch.signatures:
        require_ranks(signature.members, world_size, "a signature")
        require_ranks([signature.root], max(world_size, largest_joint_group), "a signature's root")
    require(0 <= batch.usage.cpu_seconds < math.inf, "cpu_seconds must be finite and not negative")
