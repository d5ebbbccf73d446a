"""What a job is bound by, in one sentence, and the names of a step's parts."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.diagnosis.timing import step_shares as shares
from rankwatch.present.text import sentence, step_time
from rankwatch.proto.v1.step_split_pb2 import ExposedCommunication, StepSplit

# Of a step. Less is not worth a name.
_NOTABLE_SHARE = 0.05
_LISTED_SHARE = 0.005


def step_split_summary(split: StepSplit) -> str:
    if shares.NO_OPTIMIZER in split.caveats:
        return "What the job is bound by is not known, since no optimizer step was seen."
    if not split.steps or split.seconds <= 0:
        return "What the job is bound by is not known, since too few steps were seen outside pauses."
    verdict = (
        f"the job is bound by {split.bound_by}" if split.bound_by else "what the job is bound by is not known"
    )
    *parts, last = _parts(split)
    listed = f"{', '.join(parts)} and {last}" if parts else last
    doubts = "".join(f"; {each}" for each in _doubts(split))
    return sentence(f"{verdict}: of a step of {step_time(split.seconds)}, {listed}{doubts}")


def step_parts(split: StepSplit) -> Iterator[tuple[str, float]]:
    """Names and seconds, which add up to about a step."""
    if split.HasField("input_seconds"):
        yield "waiting for input", split.input_seconds
    for each in split.communication:
        if each.seconds >= _LISTED_SHARE * split.seconds:
            yield _operation(each) + " (may overlap)" * each.may_overlap, each.seconds
    if split.steps:
        yield _rest(split), split.rest_seconds


def _parts(split: StepSplit) -> Iterator[str]:
    def percent(seconds: float) -> str:
        return f"{seconds / split.seconds:.0%}"

    if split.HasField("input_seconds"):
        yield f"{percent(split.input_seconds)} is waiting for input"
    if split.communication_seconds or shares.UNTIMED not in split.caveats:
        exposed = f"{percent(split.communication_seconds)} is exposed communication"
        if split.communication and split.communication_seconds >= _NOTABLE_SHARE * split.seconds:
            most = split.communication[0]
            is_all = percent(most.seconds) == percent(split.communication_seconds)
            exposed += f" ({_operation(most)}{'' if is_all else f': {percent(most.seconds)}'})"
        yield exposed
    yield f"{percent(split.rest_seconds)} is {_rest(split)}"


def _rest(split: StepSplit) -> str:
    unseen = ["input"] * (not split.HasField("input_seconds"))
    unseen += ["untimed communication"] * (shares.UNTIMED in split.caveats)
    return " or ".join(["compute", *unseen]) if unseen else "compute and the rest"


def _operation(exposed: ExposedCommunication) -> str:
    if not exposed.op:
        return "other operations"
    group = f"group {exposed.group}" if exposed.group.isalnum() else exposed.group
    return f"{exposed.op} in {group}"


def _doubts(split: StepSplit) -> Iterator[str]:
    def is_notable(seconds: float) -> bool:
        return seconds >= _NOTABLE_SHARE * split.seconds

    if shares.NOT_SAMPLED in split.caveats:
        yield f"waits for input were not seen, since {split.sampling_problem or 'there are too few samples'}"
    if shares.NO_LOADER in split.caveats:
        yield "no DataLoader was seen"
    if shares.GPU in split.caveats and is_notable(split.input_seconds):
        yield "the GPU may be busy while its host waits for input"
    if is_notable(sum(each.seconds for each in split.communication if each.may_overlap)):
        yield "all_gather and reduce_scatter may overlap with compute, as under FSDP"
    if shares.UNWATCHED_RANKS in split.caveats and is_notable(split.communication_seconds):
        yield "communication includes waits for ranks whose steps were not seen"
