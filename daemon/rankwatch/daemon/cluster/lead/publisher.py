"""Gives every host of a job a copy of the lead's incidents."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from typing import Any

from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.proto.v1.query_pb2 import Incident

MAX_PUBLISHED = 16
# With more hosts than this, their copies of an incident have its long lists of ranks cut.
MAX_HOSTS_WITH_WHOLE_COPIES = 64
RANKS_IN_A_CUT_COPY = 64


class Publisher:
    def __init__(self, hosts: Mapping[str, Host]) -> None:
        self.latest: dict[str, bytes] = {}  # for hosts that connect later
        self._hosts = hosts

    def publish(self, incident: Incident) -> None:
        copy = _cut(incident) if len(self._hosts) > MAX_HOSTS_WITH_WHOLE_COPIES else incident
        data = copy.SerializeToString()
        _put(self.latest, incident.id, data)
        for host in self._hosts.values():
            if host.connected and not host.is_own:
                _put(host.incidents, incident.id, data)
                if copy is incident:  # many hosts get it with their next orders instead
                    host.wake()


def _put(incidents: dict[str, bytes], incident_id: str, data: bytes) -> None:
    incidents.pop(incident_id, None)
    incidents[incident_id] = data
    if len(incidents) > MAX_PUBLISHED:
        del incidents[next(iter(incidents))]


def _cut(incident: Incident) -> Incident:
    copy = Incident()
    copy.CopyFrom(incident)
    evidence = copy.evidence
    del evidence.chain[:-8]
    lists: list[MutableSequence[Any]] = [
        copy.waiting,
        *(s.ranks for s in evidence.sides),
        *(s.hosts for s in evidence.sides),
    ]
    lists += [each for link in evidence.chain for each in (link.waiters, link.awaited)]
    for ranks in [*lists, *(each.ranks for each in evidence.consequences)]:
        del ranks[RANKS_IN_A_CUT_COPY:]
    evidence.notes.append(
        f"{len(incident.waiting):,} ranks wait. This copy cuts long lists; the lead has them whole."
    )
    return copy
