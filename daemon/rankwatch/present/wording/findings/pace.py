"""A rank that holds the others up, and a job that has slowed down."""

from __future__ import annotations

from rankwatch.diagnosis.checks.doubt import Doubt
from rankwatch.diagnosis.checks.slowdown import Slowdown, SlowServer
from rankwatch.diagnosis.checks.straggler import Straggler, lost_to
from rankwatch.diagnosis.model.pace import Lateness
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.present.text import count, duration, step_time
from rankwatch.present.wording.phrases import (
    named_group,
)
from rankwatch.present.wording.words import Words, words_for


@words_for.register
def _straggler(finding: Straggler, job: Job) -> Words:
    measured, rank, seconds = finding.measured, finding.measured.rank, finding.measured.seconds
    if isinstance(measured, Lateness):
        lost, steps = lost_to(measured), measured.steps
        how = f"by {1000 * lost / steps:,.0f} ms in each step of {1000 * seconds / steps:,.0f} ms"
        advice = (
            f"Compare rank {rank} with the others: its GPU's clocks and temperature, the load on its host,"
            " its input, and whether it is given more work."
        )
        note = f"It was the cause in {measured.late_steps:,} of {steps:,} steps, in {seconds:.0f} s."
    else:
        lost, pauses = measured.caused, measured.pauses
        how = f"for {step_time(lost / pauses)} about every {step_time(seconds / pauses)}"
        advice = (
            f"Look for what rank {rank} does now and then: garbage collection, a slow read, logging or"
            " saving. If it is meant to, mark it with rankwatch.hooks.expected()."
        )
        note = f"It paused {count(pauses, 'time')} in {duration(seconds)}."
    if Doubt.PASSES_A_DELAY_ON in finding.doubts:
        advice = (
            f"Rank {rank} may only pass the delay on: it also waits for other ranks in operations that are"
            f" not timed, such as sends, graph replays or functional collectives. {advice}"
        )
    lasted = finding.lasted_seconds
    return Words(
        f"rank {rank} holds the others up {how}, which costs {lost / seconds:.0%} of the job's time",
        advice,
        (note,),
        headline_when_over=straggler_over(rank, finding.lost_seconds, lasted) if lasted else "",
    )


def straggler_over(rank: int, lost_seconds: float, seconds: float) -> str:
    return (
        f"rank {rank} held the others up for {duration(lost_seconds)} in {duration(seconds)}, which cost"
        f" {lost_seconds / seconds:.0%} of the job's time"
    )


def extra_time(rank: int, place: str, own: tuple[int, int], peer: int, theirs: tuple[int, int]) -> str:
    """Each pair is how many stack samples were there, of how many."""
    return (
        f"Rank {rank} spends its extra time at {place}: {own[0]} of its {own[1]} stack samples were there,"
        f" and {theirs[0]} of rank {peer}'s {theirs[1]}."
    )


@words_for.register
def _slowdown(finding: Slowdown, job: Job) -> Words:
    slowing, before = finding.slowing, step_time(finding.slowing.before)
    where = "between collectives"
    advice = (
        "No one rank is the cause. Look at what all share: the input and its storage, a larger batch or"
        " longer sequences, and the GPUs' clocks. `rankwatch stacks` shows where the ranks are."
    )
    if slowing.collective and 2 * slowing.in_collectives >= slowing.now - slowing.before:
        channel, op = slowing.collective
        where = f"into collectives, most of all {op} on {named_group(channel)}"
        advice = (
            "Ranks arrive together, and the data moves slower or there is more of it. Compare that group's"
            " bandwidth and bytes before and after, and look for other traffic on its links."
        )
    return Words(
        f"since step {slowing.since_step:,}, steps take {step_time(slowing.now)} instead of {before},"
        f" {slowing.now / slowing.before - 1:.0%} longer; the time goes {where}",
        advice,
        headline_when_over=f"from step {slowing.since_step:,}, {count(slowing.steps, 'step')} took"
        f" {step_time(slowing.before + slowing.extra)} instead of {before}, which cost"
        f" {duration(finding.lost_seconds)}; the time went {where}",
    )


@words_for.register
def _slow_server(finding: SlowServer, job: Job) -> Words:
    slowing = finding.slowing
    times = f"{step_time(slowing.now)} instead of {step_time(slowing.before)}"
    return Words(
        f"requests take {times}, {slowing.now / slowing.before:.1f} times as long as earlier ones"
        " of their size",
        "Look at what all ranks share: longer contexts, the GPUs' clocks, and other traffic on the links."
        " `rankwatch stacks` shows where the ranks are.",
        headline_when_over=f"{count(slowing.requests, 'request')} took {times}, which cost"
        f" {duration(finding.lost_seconds)}",
    )
