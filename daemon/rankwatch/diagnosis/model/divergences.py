"""Notes where ranks that agree in a collective came to it after different numbers of optimizer steps."""

from __future__ import annotations

from collections import defaultdict

from rankwatch.diagnosis.model.snapshot import Channel, Divergence, Operation


def note_divergences(channel: Channel, operations: list[Operation]) -> None:
    step = operations[0].step
    if all(operation.step == step for operation in operations):
        # Ranks that catch up again, as pipeline stages do, have not diverged.
        channel.divergences, channel.step_offsets = [], ()
        return
    if not channel.step_offsets:
        ranks = defaultdict(list)
        for operation in operations:
            ranks[str(operation.step)].append(operation.rank)
        by_step = {value: tuple(sorted(numbers)) for value, numbers in ranks.items()}
        channel.divergences = [Divergence(operations[0].sequence, by_step)]
    channel.step_offsets = tuple(operation.step - step for operation in operations)
