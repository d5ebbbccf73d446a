"""Silence of ranks, hosts and the lead."""

from __future__ import annotations

from rankwatch.diagnosis.checks.unreachable import Silence, SilentLead
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.present.text import count, name_ranks
from rankwatch.present.wording.words import Words, words_for


@words_for.register
def _silence(finding: Silence, job: Job) -> Words:
    who, hosts, held_up = name_ranks(finding.sides[0].ranks), finding.hosts, len(finding.waiting)
    where = min(hosts) if len(hosts) == 1 else count(len(hosts), "host")
    effect = f", and {count(held_up, 'rank')} cannot go on" if held_up else ", while the job runs on"
    return Words(
        f"nothing is heard from {who} on {where}{effect if finding.is_effect_known else ''}",
        f"Check that {where} is up and on the network, and that its sidecar runs."
        if finding.of_whole_hosts
        else f"The relay of {who} was killed or is frozen, so no fault there can be seen.",
    )


@words_for.register
def _silent_lead(finding: SilentLead, job: Job) -> Words:
    lead, problem = f"the job's lead sidecar at {finding.address}", finding.problem
    if finding.refuses:
        return Words(
            f"{lead} refuses it, so only this host is checked",
            "A dedicated lead, and the sidecars that report to it, need --peer-tls mutual.",
            (f"It says: {problem}",),
        )
    return Words(
        f"{lead} does not answer, so only this host is checked",
        "Check that its host is up, that its sidecar runs, and that its port for peers is open.",
        (f"The last try: {problem}",) if problem else (),
    )
