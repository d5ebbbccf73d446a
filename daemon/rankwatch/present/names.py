"""The names of a job, of its owner and of an incident's hosts."""

from __future__ import annotations

import os

from rankwatch.common.credentials import kubernetes_namespace
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Incident


def owner_name(owner: Owner) -> str:
    return f"{owner.namespace}/{owner.user}" if owner.namespace else owner.user


def full_name(job: str, owner: Owner) -> str:
    """Tells apart two owners' jobs of one name. Releases before 0.2 stored no owner."""
    return f"{job}@{owner_name(owner)}" if owner.user else job


def is_own(owner: Owner) -> bool:
    """Of this process. So is a record without an owner."""
    return not owner.user or (owner.uid, owner.namespace) == (os.geteuid(), kubernetes_namespace())


def job_name(job: str, owner: Owner) -> str:
    return job if is_own(owner) else full_name(job, owner)


def hosts_of(incident: Incident) -> list[str]:
    """Of its culprits, or else of its suspects. Earlier releases stored them only in the evidence."""
    role = "culprit" if incident.culprits else "suspect"
    own = (rank for rank in incident.evidence.ranks if rank.role == role and rank.job in ("", incident.job))
    return list(incident.hosts) or sorted({rank.placement.host for rank in own} - {""})
