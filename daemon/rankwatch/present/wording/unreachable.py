"""Silence of ranks, hosts and the lead."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.diagnosis.model.snapshot import Rank
from rankwatch.present.text import count, name_ranks
from rankwatch.present.wording.words import Words


def silence(silent: Sequence[Rank], held_up: int | None, of_whole_hosts: bool) -> Words:
    """`held_up` is the number of ranks that wait, or None while that is not known."""
    who, hosts = name_ranks(rank.number for rank in silent), {rank.placement.host for rank in silent}
    where = min(hosts) if len(hosts) == 1 else count(len(hosts), "host")
    effect = f", and {count(held_up, 'rank')} cannot go on" if held_up else ", while the job runs on"
    return Words(
        summary=f"Nothing is heard from {who} on {where}{'' if held_up is None else effect}.",
        advice=f"Check that {where} is up and on the network, and that its sidecar runs."
        if of_whole_hosts
        else f"The relay of {who} was killed or is frozen, so no fault there can be seen.",
    )


def silent_lead(address: str, problem: str, refuses: bool) -> Words:
    if refuses:
        return Words(
            summary=f"The job's lead sidecar at {address} refuses it, so only this host is checked.",
            advice="A dedicated lead, and the sidecars that report to it, need --peer-tls mutual.",
            notes=(f"It says: {problem}",),
        )
    return Words(
        summary=f"The job's lead sidecar at {address} does not answer, so only this host is checked.",
        advice="Check that its host is up, that its sidecar runs, and that its port for peers is open.",
        notes=(f"The last try: {problem}",) if problem else (),
    )
