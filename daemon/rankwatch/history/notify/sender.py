"""Which host of a job sends a notice. Each comes to the same answer without asking the others."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from rankwatch.proto.v1.query_pb2 import Incident


@dataclass(frozen=True)
class LocalRanks:
    """The part of a job that one sidecar, or one `rankwatch run`, has."""

    ranks: Container[int]
    world_size: int


def sidecar_sends(incident: Incident, local: LocalRanks | None) -> bool:
    """The one that judged it does. But every host finds that the lead is silent."""
    if incident.mirrored:
        return False
    lead_is_silent = incident.kind == "unreachable" and not incident.evidence.sides
    return not (lead_is_silent and local) or local.world_size - 1 in local.ranks


def launcher_sends(incident: Incident, local: LocalRanks | None, is_the_leads: bool) -> bool:
    """A lead may have no launcher beside it, so its verdicts go by rank."""
    if local and is_the_leads:
        return _sending_rank(incident, local.world_size) in local.ranks
    return sidecar_sends(incident, local)


def _sending_rank(incident: Incident, world_size: int) -> int:
    """Rank 0, unless its launcher may be gone."""
    evidence = incident.evidence
    if incident.kind == "unreachable":
        silent = {rank for side in evidence.sides for rank in side.ranks}
        return next((rank for rank in range(world_size) if rank not in silent), 0)
    # A pod that is killed takes its launcher along, while the node's sidecar lives on.
    killed = {
        rank.placement.rank
        for rank in evidence.ranks
        if rank.role != "waiting" and rank.departure and rank.placement.pod and not rank.exception.type
    }
    return world_size - 1 if 0 in killed and world_size - 1 not in killed else 0
