"""Notes where ranks that agree in a collective came to it from different lines or optimizer steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from rankwatch.daemon.model.snapshot import Channel, Divergence, Operation

MAX_DIVERGENCES = 8


def note_divergences(channel: Channel, operations: list[Operation]) -> None:
    first = operations[0]
    step, signature = first.step, first.signature
    assert signature is not None
    same_step = same_site = True
    for operation in operations:
        other = operation.signature
        assert other is not None
        same_step = same_step and operation.step == step
        same_site = same_site and other.call_site == signature.call_site and other.caller == signature.caller
    if not same_step or channel.step_offsets:
        offsets = () if same_step else tuple(operation.step - step for operation in operations)
        if offsets != channel.step_offsets:
            # Ranks that catch up again, as pipeline stages do, have not diverged.
            if same_step:
                channel.divergences = [
                    divergence for divergence in channel.divergences if divergence.kind != "step"
                ]
            elif not channel.step_offsets:
                _add_divergence(channel, "step", operations, lambda op: str(op.step))
            channel.step_offsets = offsets
    # Barriers and rooted collectives are often, and rightly, called from a branch on the rank.
    if not same_site and not signature.is_rooted and not signature.op.endswith("barrier"):
        _add_divergence(channel, "call_site", operations, _place)


def _place(operation: Operation) -> str:
    signature = operation.signature
    if signature is None or not signature.call_site:
        return "torch's own code"
    return f"{signature.call_site} (from {signature.caller})" if signature.caller else signature.call_site


def _add_divergence(
    channel: Channel, kind: str, operations: list[Operation], value_of: Callable[[Operation], str]
) -> None:
    if kind == "call_site" and len(channel.divergences) >= MAX_DIVERGENCES:
        return
    ranks = defaultdict(list)
    for operation in operations:
        ranks[value_of(operation)].append(operation.rank)
    if len(ranks) > 1 and all(set(ranks) != set(known.ranks_by_value) for known in channel.divergences):
        by_value = {value: tuple(sorted(numbers)) for value, numbers in ranks.items()}
        channel.divergences.append(Divergence(kind, operations[0].sequence, by_value))
