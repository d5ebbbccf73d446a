"""Whether a finding is about a fault that is known already, and whether it says more of it."""

from __future__ import annotations

from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.proto.v1.query_pb2 import Incident, Place

_SLACK_SECONDS = 1.0  # by which two sidecars may differ on the length of one wait


def is_same_fault(new: Finding, old: Finding) -> bool:
    if policy_of(old.kind).is_about_pace:
        return (new.kind, new.named) == (old.kind, old.named)
    if not policy_of(old.kind).corrupts_results:
        return not new.involved.isdisjoint(old.involved) or not (new.involved and old.involved)
    if not policy_of(new.kind).corrupts_results:
        return False
    # One wrong branch can make a rank disagree in several groups.
    return _channel_of(new) == _channel_of(old) or not set(new.named).isdisjoint(old.named)


def supersedes(new: Finding, old: Finding) -> bool:
    """After a final finding, later failures are its consequences: they may add culprits, but no new kind."""
    if policy_of(old.kind).corrupts_results:
        same_place = place_of(new) == place_of(old)
        return new.kind == old.kind and same_place and bool(new.culprits or not old.culprits)
    if (new.is_aftermath or policy_of(new.kind).is_symptom) and old.culprits and not new.culprits:
        return False
    if not old.final or policy_of(new.kind).corrupts_results:
        return True
    if old.culprits:
        return new.kind == old.kind and bool(new.culprits)
    return new.kind == old.kind or bool(new.culprits)


def place_of(finding: Finding) -> Place | None:
    if (focus := finding.focus) is None:
        return None
    group = focus.channel.group
    return Place(group=group.name if group else "", backend=focus.channel.backend, sequence=focus.sequence)


def is_at(incident: Incident, finding: Finding) -> bool:
    evidence = incident.evidence
    return place_of(finding) == Place(
        group=evidence.group, backend=evidence.backend, sequence=evidence.sequence
    )


def names_alike(incident: Incident, finding: Finding) -> bool:
    return not set(finding.named).isdisjoint([*incident.culprits, *incident.suspects])


def _channel_of(finding: Finding) -> object:
    """Not the object itself, which a lead or a joint view may make anew."""
    if finding.focus is None:
        return None
    channel = finding.focus.channel
    return (
        channel.group and channel.group.name,
        channel.backend,
        channel.tag,
        channel.members[0],
        channel.members[-1],
    )


def is_another_wait(new: Finding, old: Finding) -> bool:
    """It has begun since, so the ranks have moved."""
    return (
        may_end(new)
        and may_end(old)
        and new.waited_seconds < old.waited_seconds
        and (place_of(new) != place_of(old))
    )


def is_a_later_wait(finding: Finding, incident: Incident, wall_time: float) -> bool:
    """Than that of an incident which an earlier sidecar left open."""
    if not (waited := finding.waited_seconds):
        return False
    is_elsewhere = may_end(finding) and finding.focus and not is_at(incident, finding)
    return waited + _SLACK_SECONDS < incident.evidence.waited_seconds or bool(
        is_elsewhere and wall_time - waited > incident.opened_at
    )


def may_end(finding: Finding) -> bool:
    return bool(finding.waited_seconds) and not finding.final
