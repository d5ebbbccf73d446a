"""`mismatch` of another sort: two ranks of one NCCL group on one GPU, which NCCL refuses."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from rankwatch.common.failures import SHARED_GPU
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Side, Verdict
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Operation


@dataclass(frozen=True, kw_only=True)
class SharedGpu(Finding):
    uuid: str  # that of its first side. Empty where only NCCL's error tells


def check_shared_gpu(context: CheckContext) -> Verdict:
    for channel in context.job.channels.values():
        # Once an operation has finished, NCCL has accepted the group.
        untried = channel.is_nccl and channel.kind is ChannelKind.COLLECTIVE and not channel.finished
        if untried and channel not in context.mismatched and (shared := _sharing(channel)):
            ranks = sorted(op.rank for each in shared.values() for op in each)
            return _finding(next(iter(shared)), ranks, list(shared.values()))
    # With `device_id`, NCCL finds it inside init_process_group, before any tensor has shown its device.
    told = [
        rank.number
        for rank in context.ranks
        if rank.failed and rank.failed.failure and re.search(SHARED_GPU, rank.failed.failure.text)
    ]
    if told and (operation := context.job.ranks[told[0]].failed) and not context.mismatched:
        return _finding("", sorted(told), [[operation]])
    return None


def _sharing(channel: Channel) -> dict[str, list[Operation]]:
    by_uuid = defaultdict(list)
    for track in channel.tracks.values():
        first = track.operation(track.base + 1)
        if first and first.signature and (uuid := track.rank.exclusive_gpus.get(first.signature.device)):
            by_uuid[uuid].append(first)
    return {uuid: operations for uuid, operations in by_uuid.items() if len(operations) > 1}


def _finding(uuid: str, ranks: list[int], sides: list[list[Operation]]) -> Finding:
    """Nothing says which of them was meant to have the GPU, so they are suspects."""
    return SharedGpu(
        kind="mismatch",
        final=True,
        suspects=tuple(ranks),
        focus=sides[0][0],
        sides=tuple(Side(tuple(sorted(op.rank for op in side)), side[0]) for side in sides),
        points_at="code",
        uuid=uuid,
    )
