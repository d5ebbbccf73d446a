"""A job in which nothing happens."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.diagnosis.model.snapshot import Rank
from rankwatch.present.wording.phrases import unseen_communication
from rankwatch.present.wording.words import Words

_USUAL_CAUSES = "a stale lock file, a hung file system, or a key that nobody sets in the store"


def no_progress(ranks: Sequence[Rank]) -> Words:
    unsure = any(track.pending or track.has_unknown_pending for rank in ranks for track in rank.tracks)
    return Words(
        summary=f"No rank makes progress, and none {'is seen to wait' if unsure else 'waits'} in an"
        " operation.",
        advice=unseen_communication(ranks) or f"Find out what they wait for, such as {_USUAL_CAUSES}.",
        advice_while_running="If the job pauses by design, raise RANKWATCH_IDLE_AFTER for it.",
    )
