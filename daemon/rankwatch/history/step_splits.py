"""Says what a split step is bound by, and adds up the splits of several attempts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rankwatch.diagnosis.timing import step_shares as shares
from rankwatch.diagnosis.timing.timeline import OTHER_LABELS
from rankwatch.present.wording.step_split import step_split_summary
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import JobReport
from rankwatch.proto.v1.step_split_pb2 import ExposedCommunication, StepSplit

MAX_LISTED = 16
_INPUT_UNSEEN = {shares.NOT_SAMPLED, shares.NO_LOADER}


def conclude(split: StepSplit) -> None:
    """From its steps, seconds, input, list of communication and caveats, it fills in the rest."""
    parts = sorted(split.communication, key=lambda each: -each.seconds)
    exposed = sum(each.seconds for each in parts)
    # Each is an estimate, and on a GPU they can overlap.
    scale = min(split.seconds / (exposed + split.input_seconds or 1), 1.0)
    if split.HasField("input_seconds"):
        split.input_seconds *= scale
    if others := parts[MAX_LISTED:]:
        seconds, may_overlap = sum(each.seconds for each in others), any(each.may_overlap for each in others)
        parts[MAX_LISTED:] = [
            ExposedCommunication(group=OTHER_LABELS, seconds=seconds, may_overlap=may_overlap)
        ]
    del split.communication[:]
    for each in parts:
        split.communication.add(
            group=each.group, op=each.op, may_overlap=each.may_overlap, seconds=each.seconds * scale
        )
    split.communication_seconds = exposed * scale
    split.rest_seconds = max(split.seconds - split.input_seconds - split.communication_seconds, 0.0)
    split.caveats.sort()
    split.bound_by = _bound_by(split) if split.steps else ""
    split.summary = step_split_summary(split)


def _bound_by(split: StepSplit) -> str:
    """The largest part, unless what could not be seen might make another the largest."""
    waited, exposed, rest = split.input_seconds, split.communication_seconds, split.rest_seconds
    doubtful = sum(each.seconds for each in split.communication if each.may_overlap)
    if shares.UNWATCHED_RANKS in split.caveats:
        doubtful = exposed
    if waited > max(exposed, rest):
        return "input"
    if exposed > rest:
        return "communication" if exposed - doubtful > max(rest + doubtful, waited) else ""
    return "" if {*_INPUT_UNSEEN, shares.UNTIMED} & {*split.caveats} else "compute"


def add_step_splits(into: Attempt | JobReport, attempts: Sequence[Attempt]) -> None:
    """Sets its split to the mean over the steps of all the attempts. It may be one of them."""
    splits = [each.step_split for each in attempts if each.HasField("step_split")]
    if not splits:
        return
    measured = [each for each in splits if each.steps]
    total = StepSplit()
    if len(measured) > 1:
        _average(total, measured)
        conclude(total)
    else:
        total.CopyFrom((measured or splits)[-1])
    total.ClearField("recent")
    if isinstance(into, Attempt) and into.step_split.HasField("recent"):
        total.recent.CopyFrom(into.step_split.recent)
    into.step_split.CopyFrom(total)


def _average(total: StepSplit, splits: list[StepSplit]) -> None:
    steps = sum(each.steps for each in splits)
    total.steps, total.seconds = min(steps, 2**63), sum(each.seconds * each.steps for each in splits) / steps
    exposed, caveats = defaultdict[tuple[str, str, bool], float](float), defaultdict[str, int](int)
    for split in splits:
        for each in split.communication:
            exposed[each.group, each.op, each.may_overlap] += each.seconds * split.steps / steps
        for caveat in split.caveats:
            caveats[caveat] += split.steps
    for (group, op, may_overlap), seconds in exposed.items():
        total.communication.add(group=group, op=op, may_overlap=may_overlap, seconds=seconds)
    total.caveats.extend(name for name in caveats.keys() - _INPUT_UNSEEN if 2 * caveats[name] >= steps)
    sampled = [each for each in splits if each.HasField("input_seconds")]
    if 2 * (sampled_steps := sum(each.steps for each in sampled)) >= steps:
        total.input_seconds = sum(each.input_seconds * each.steps for each in sampled) / sampled_steps
    else:
        total.caveats.append(max(sorted(_INPUT_UNSEEN), key=caveats.__getitem__))
        total.sampling_problem = max(each.sampling_problem for each in splits)
