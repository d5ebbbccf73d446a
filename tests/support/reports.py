"""Made-up job reports, larger than a test can run."""

import random

from rankwatch.history.job_report import find_report
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import GetReportRequest, Incident

BEGAN, HOUR = 1_800_000_000, 3_600


def large_report(job="pretrain_gpt.py", attempts=12):
    """Three days of 1,024 ranks, with a slowdown in the middle."""
    rng, story, incidents = random.Random(1), [], []
    for number in range(attempts):
        began, rank, pace = BEGAN + number * 6.2 * HOUR, 37 * number, 3.9 if number in (5, 6) else 2.0
        split = {"start_up": 600, "checkpoints": 900, "expected_waits": 700, "waits": 1_500, "hangs": 500}
        attempt = Attempt(
            run=f"run{number}",
            job=job,
            slurm_job="7",
            state="failed",
            world_size=1_024,
            watched_ranks=1_024,
            started_at=began,
            until=began + 6 * HOUR,
            last_progress_at=began + 6 * HOUR - 500,
            steps=int(20_000 / pace),
            step_seconds=pace,
            split=split | {"training": 6 * HOUR - sum(split.values())},
            expected=[{"label": "evaluation", "seconds": 700}],
        )
        for each, seconds, hung in ((rank, 600, 500), (777, 1_400, 0)):
            lost = {
                "host": f"gpu-node-{each // 8:03}.cluster.internal",
                "seconds": seconds,
                "hang_seconds": hung,
            }
            attempt.lost_to_ranks.add(rank=each, **lost)
            attempt.lost_to_hosts.add(**lost)
        for point in range(1, 201):
            seconds = pace * rng.uniform(1, 1.1) + 90 * (point == 50 and number % 4 == 0)
            attempt.step_times.add(
                at=began + 600 + 102 * point, step=point * attempt.steps // 200, seconds=seconds
            )
        story.append(attempt)
        incidents.append(
            Incident(
                id=f"{number:08x}",
                run=attempt.run,
                kind="absent",
                severity="critical" if number % 2 else "warning",
                summary=f"Rank {rank} has not come to the all_reduce in which 1,023 ranks wait.",
                opened_at=attempt.last_progress_at,
                closed_at=attempt.until,
                step=attempt.steps,
                lost_seconds=500,
                hosts=[attempt.lost_to_ranks[0].host],
            )
        )
    return find_report(GetReportRequest(), story, incidents)


def with_overlapping_operations(report, ranks=2):
    """Each rank has a chain of three that overlap, one of no known length, and one that is pending."""
    host = report.operations.add(host="node-0", origin=report.until - 1_010, taken_at=1_010)
    for state in ("finished", "unobserved", "pending"):
        host.kinds.add(op="all_reduce", group="default_pg", state=state, call_site="train.py:7 in step")
    timings = (0, 1_000, 2), (0, 1_001, 2), (0, 1_002.5, 2), (1, 1_004, 0), (2, 1_005, 5)
    for rank in range(ranks):
        for sequence, (kind, started_at, seconds) in enumerate(timings, 1):
            host.ranks.append(rank)
            host.kind_indexes.append(kind)
            host.sequences.append(sequence)
            host.steps.append(9)
            host.started_at.append(started_at)
            host.seconds.append(seconds)
    return report
