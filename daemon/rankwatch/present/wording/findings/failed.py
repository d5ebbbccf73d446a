"""Operations and checkpoints that failed, and operations that nobody finishes."""

from __future__ import annotations

from rankwatch.diagnosis.checks.checkpoint import CheckpointFailed
from rankwatch.diagnosis.checks.doubt import Doubt
from rankwatch.diagnosis.checks.failed import OperationFailed
from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.checks.signs import OF_A_MISSING_PEER, Sign
from rankwatch.diagnosis.checks.stalls.stuck import NobodyFinishes
from rankwatch.diagnosis.model.coverage import Source
from rankwatch.diagnosis.model.snapshot import ChannelKind, Job
from rankwatch.present.text import duration, name_ranks
from rankwatch.present.wording.coverage import look_at_the_silent, unseen_communication
from rankwatch.present.wording.phrases import (
    at,
    group_label,
    quote,
    waited_in,
)
from rankwatch.present.wording.remedies import REMEDIES
from rankwatch.present.wording.words import Words, words_for

_NO_SEQUENCE = (
    "Every rank timed out, and this backend does not print which collective each was in. They may have made"
    " different calls: give their Flight Recorder dumps too, or watch the next run with `rankwatch run`."
)


@words_for.register
def _operation_failed(finding: OperationFailed, job: Job) -> Words:
    failure, operation, reporters = finding.failure, finding.focus, finding.sides[0].ranks
    what, who = waited_in(operation), name_ranks(reporters)
    advice = REMEDIES[finding.sign].format(who=name_ranks(finding.culprits or reporters))
    if finding.sign is Sign.TIMEOUT_IN_A_SUSPENSION:
        suspended = duration(finding.suspended_seconds)
        return Words(f"the {what} timed out on {who} after being suspended for {suspended}", advice)
    if operation is None and failure.code in OF_A_MISSING_PEER:
        all_timed_out = finding.sign is Sign.TIMEOUT and len(reporters) == len(job.ranks)
        advice = _NO_SEQUENCE if all_timed_out and job.coverage.source is Source.LOGS else advice
        advice = unseen_communication(job, reporters) or advice
    headline = f"the {what} failed on {who} ({failure.code.label.replace('_', ' ')}): {quote(failure.text)}"
    return _of_logs(finding, job, headline) or Words(headline, advice)


@words_for.register
def _nobody_finishes(finding: NobodyFinishes, job: Job) -> Words:
    operation = finding.focus
    assert operation
    what, channel = waited_in(operation), operation.channel
    if operation.batch and channel.kind is ChannelKind.PAIR:  # which ends as one
        what = f"batch of sends and receives on {group_label(channel)}"
    who = "GPUs are inside" if finding.are_all_gpus_inside else "members have started"
    headline, advice = (
        f"all {who} the {what}, yet it does not finish",
        "Check the network between these ranks.",
    )
    if channel.is_setup:
        return Words(headline, REMEDIES[Sign.FAILED_MEETING])
    if channel.is_nccl and not finding.are_all_gpus_inside:
        advice = "It is not known whether every GPU has reached it, so one may still be in an earlier kernel."
    return _of_logs(finding, job, headline) or Words(
        headline, advice, advice_while_running="If it is only slow, this closes by itself."
    )


def _of_logs(finding: Finding, job: Job, headline: str) -> Words | None:
    """A log may lack the rank that the others waited for."""
    if Doubt.UNACCOUNTED in finding.doubts:
        who = name_ranks(finding.suspects)
        return Words(f"{who} reported no error, while {headline}", look_at_the_silent(finding, job))
    operation = finding.focus
    if job.coverage.source is not Source.LOGS or finding.named or not (operation and operation.failure):
        return None
    failed = (number for number, track in operation.channel.tracks.items() if track.rank.failed)
    return Words(
        f"{name_ranks(failed)} timed out in {waited_in(operation)}{at(operation)}",
        "No rank in this log is missing from it. Give the logs of the other hosts, if there are any, and"
        " check the network.",
    )


@words_for.register
def _checkpoint_failed(finding: CheckpointFailed, job: Job) -> Words:
    failure, error = finding.failure, finding.failure.exception
    who = "every rank" if finding.everywhere else name_ranks(finding.named)
    advice = f"Check the path, space and permissions of the storage on {who}, and the state dict."
    lost = " This checkpoint is incomplete, so keep the one before it." if failure.operation == "save" else ""
    return Words(
        f"the checkpoint {failure.operation} failed on {who} in phase {failure.phase}:"
        f" {error.type}: {quote(error.text)}",
        (f"Fix the {error.type} at {error.call_site}." if error.call_site else advice) + lost,
    )
