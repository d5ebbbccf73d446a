"""A rank that holds the others up, and a job that has slowed down."""

from __future__ import annotations

from rankwatch.diagnosis.model.pace import Expectation, Lateness, Pausing, Slowing
from rankwatch.present.text import count, duration, step_time
from rankwatch.present.wording.phrases import named_group
from rankwatch.present.wording.words import Words


def straggler(late: Lateness, lost_seconds: float) -> Words:
    lost_ms, step_ms = 1000 * lost_seconds / late.steps, 1000 * late.seconds / late.steps
    return Words(
        summary=f"Rank {late.rank} holds the others up by {lost_ms:,.0f} ms in each step"
        f" of {step_ms:,.0f} ms, which costs {lost_seconds / late.seconds:.0%} of the job's time.",
        advice=f"Compare rank {late.rank} with the others: its GPU's clocks and temperature, the load on its"
        " host, its input, and whether it is given more work.",
        notes=(f"It was the cause in {late.late_steps:,} of {late.steps:,} steps, in {late.seconds:.0f} s.",),
    )


def pauses(pausing: Pausing) -> Words:
    each, gap = pausing.caused / pausing.pauses, pausing.seconds / pausing.pauses
    return Words(
        summary=f"Rank {pausing.rank} holds the others up for {step_time(each)} about every {step_time(gap)},"
        f" which costs {pausing.caused / pausing.seconds:.0%} of the job's time.",
        advice=f"Look for what rank {pausing.rank} does now and then: garbage collection, a slow read,"
        " logging or saving. If it is meant to, mark it with rankwatch.hooks.expected().",
        notes=(f"It paused {count(pausing.pauses, 'time')} in {duration(pausing.seconds)}.",),
    )


def may_pass_a_delay_on(rank: int) -> str:
    return (
        f"Rank {rank} may only pass the delay on: it also waits for other ranks in operations that are not"
        " timed, such as sends, graph replays or functional collectives."
    )


def straggler_over(rank: int, lost_seconds: float, seconds: float) -> str:
    return (
        f"Rank {rank} held the others up for {duration(lost_seconds)} in {duration(seconds)}, which cost"
        f" {lost_seconds / seconds:.0%} of the job's time."
    )


def extra_time(rank: int, place: str, own: tuple[int, int], peer: int, theirs: tuple[int, int]) -> str:
    """Each pair is how many stack samples were there, of how many."""
    return (
        f"Rank {rank} spends its extra time at {place}: {own[0]} of its {own[1]} stack samples were there,"
        f" and {theirs[0]} of rank {peer}'s {theirs[1]}."
    )


def slowdown(slowing: Slowing) -> Words:
    where, is_inside = _where(slowing)
    return Words(
        summary=f"Since step {slowing.since_step:,}, steps take {step_time(slowing.now)} instead of"
        f" {step_time(slowing.before)}, {slowing.now / slowing.before - 1:.0%} longer;"
        f" the time goes {where}.",
        advice="Ranks arrive together, and the data moves slower or there is more of it. Compare that group's"
        " bandwidth and bytes before and after, and look for other traffic on its links."
        if is_inside
        else "No one rank is the cause. Look at what all share: the input and its storage, a larger batch or"
        " longer sequences, and the GPUs' clocks. `rankwatch stacks` shows where the ranks are.",
    )


def slowdown_over(slowing: Slowing) -> str:
    return (
        f"From step {slowing.since_step:,}, {count(slowing.steps, 'step')} took"
        f" {step_time(slowing.before + slowing.extra)} instead of {step_time(slowing.before)}, which cost"
        f" {duration(slowing.steps * slowing.extra)}; the time went {_where(slowing)[0]}."
    )


def past_its_limit(rank: int, expectation: Expectation) -> str:
    allowed = duration(expectation.limit_at - expectation.since)
    return f'Rank {rank} is past the {allowed} that the job expects for "{expectation.label}".'


def _where(slowing: Slowing) -> tuple[str, bool]:
    if slowing.collective is None or 2 * slowing.in_collectives < slowing.now - slowing.before:
        return "between collectives", False
    channel, op = slowing.collective
    return f"into collectives, most of all {op} on {named_group(channel)}", True
