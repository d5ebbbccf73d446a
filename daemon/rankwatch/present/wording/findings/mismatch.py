"""Members that disagree."""

from __future__ import annotations

from rankwatch.diagnosis.checks.finding import Side
from rankwatch.diagnosis.checks.mismatch import CallsDiffer, MessageDiffers, Mismatch, SplitsDiffer
from rankwatch.diagnosis.checks.rivals import Rivals
from rankwatch.diagnosis.checks.shared_gpu import SharedGpu
from rankwatch.diagnosis.model.coverage import Source
from rankwatch.diagnosis.model.snapshot import ChannelKind, Job
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording.parting import place
from rankwatch.present.wording.phrases import (
    arguments,
    at,
    call_site,
    group_label,
    op_name,
    path_of,
)
from rankwatch.present.wording.words import Words, words_for

_MAX_SPLITS_NAMED = 8


@words_for.register
def _calls_differ(finding: CallsDiffer, job: Job) -> Words:
    odd, *rest, usual = finding.sides
    op, usual_op = op_name(odd.operation), op_name(usual.operation)
    is_many = finding.has_majority and len(usual.ranks) > 1
    others = count(len(usual.ranks), "other rank") if is_many else name_ranks(usual.ranks)
    theirs = f"passed {_passed(usual)}" if op == usual_op else f"called {usual_op}"
    own = f"called {op}" + (f" with {_passed(odd)}" if op == usual_op else "")
    more = f", and {count(sum(len(s.ranks) for s in rest), 'more rank')} differed too" if rest else ""
    headline = f"{name_ranks(odd.ranks)} {own} where {others} {theirs}{more}"
    return Words(headline, _advice(finding, job), _silently_wrong(finding))


@words_for.register
def _message_differs(finding: MessageDiffers, job: Job) -> Words:
    send, receive = finding.sides
    return Words(
        f"{name_ranks(send.ranks)} sent {_passed(send)} where {name_ranks(receive.ranks)} expected"
        f" {_passed(receive)}",
        f"Make the send{at(send.operation)} and the receive{at(receive.operation)} agree, or look for a"
        " message that one side skipped before.",
        _silently_wrong(finding),
    )


@words_for.register
def _splits_differ(finding: SplitsDiffer, job: Job) -> Words:
    bad = finding.splits
    lines = [
        f"rank {split.sender.rank} sends {count(split.sent, 'element')} to rank {split.receiver.rank},"
        f" which expects {split.expected:,}"
        for split in bad[:_MAX_SPLITS_NAMED]
    ]
    more = f", and {count(len(bad) - 1, 'more pair')} disagree" if len(bad) > 1 else ""
    return Words(
        f"in all_to_all, {lines[0]}{more}",
        f"Derive the receive splits{at(bad[0].receiver)} from the send splits{at(bad[0].sender)}: exchange"
        " the sizes first.",
        (*map(sentence, lines[1:]), *_silently_wrong(finding)),
    )


@words_for.register
def _shared_gpu(finding: SharedGpu, job: Job) -> Words:
    assert finding.focus
    who = f"{name_ranks(finding.sides[0].ranks)} of {group_label(finding.focus.channel)}"
    return Words(
        f"{who} are on one GPU, {finding.uuid}"
        if finding.uuid
        else f"NCCL found ranks on one GPU, as {name_ranks(finding.suspects)} reported",
        "Give each rank its own GPU: call torch.cuda.set_device(local_rank) before the first collective.",
    )


@words_for.register
def _rivals(finding: Rivals, job: Job) -> Words:
    who, where = (
        finding.suspects,
        " and ".join(f"pid {each.pid} on {each.host}" for each in finding.claimants),
    )
    return Words(
        f"more than one process joined init_process_group as {'each of ' * (len(who) > 1)}{name_ranks(who)}",
        f"Give init_process_group{at(finding.focus)} the global rank, not the local one, and check that each"
        " node has a node rank of its own.",
        (f"Rank {who[0]} is claimed by {where}.",),
    )


def _passed(side: Side) -> str:
    return arguments(side.operation.signature if side.operation else None)


def _silently_wrong(finding: Mismatch) -> tuple[str, ...]:
    note = "It finished without an error, so its results are wrong and nothing else will say so."
    return (note,) if finding.has_finished else ()


def _advice(finding: CallsDiffer, job: Job) -> str:
    odd, usual = finding.sides[0], finding.sides[-1]
    assert odd.operation and usual.operation
    sites = [call_site(side.operation) for side in finding.sides]
    if job.coverage.source is Source.LOGS and any(sites) and not all(sites):
        known = next(filter(None, sites))
        return (
            f"One side called from {known}, and the log lacks the other's stack. Look for a branch before it."
        )
    paths = [path_of(odd.operation), path_of(usual.operation)]
    site, usual_site = place(paths[0], paths), place(paths[1], paths)
    both = sentence(
        f"{name_ranks(odd.ranks)} called from {site}, and {name_ranks(usual.ranks)} from {usual_site}"
    )
    lines = f"All called from {site}. " if site == usual_site else f"{both} "
    lines = lines if any(path.own for path in paths) else ""
    who = name_ranks(finding.named) if usual.ranks[0] not in finding.named else ""
    if odd.operation.channel.kind is ChannelKind.CREATION:
        return f"{lines}Every rank must call new_group with the same ranks in the same order, members or not."
    if odd.operation.flow != usual.operation.flow:
        return f"{lines}Two threads share this group. Give the background thread a group of its own."
    if lines and site == usual_site:
        return f"{lines}Look for data or a branch that differs {f'on {who}' if who else 'between ranks'}."
    return (
        f"{lines}Look for a branch that only {who or 'one side'} took, or a loop that ran longer on one side."
    )
