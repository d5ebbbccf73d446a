"""The job dashboard's panels by rank, on made-up series of 1,000 ranks whose order changes all the time."""

import contextlib
import random
import time

from operators.boards import filled_in, panels_of
from operators.monitoring import Monitoring
from operators.tools import output_of

RANKS, RANKS_PER_HOST, SLOW_RANK = 1_000, 8, 777
SCRAPES, INTERVAL = 20, 30


def samples(end):
    noise = random.Random(0)
    values = {
        "rank_info": lambda rank, scrape: 1,
        "caused_wait_seconds_total": lambda rank, scrape: scrape * (1 + (rank == SLOW_RANK)) + noise.random(),
        "waited_seconds_total": lambda rank, scrape: scrape + noise.random(),
        "oldest_pending_seconds": lambda rank, scrape: noise.random(),
        "sequence_lag": lambda rank, scrape: noise.randrange(3),
        "last_started_sequence": lambda rank, scrape: 100 * scrape + noise.randrange(90),
        "job_running": lambda rank, scrape: 1,
    }
    for name, value in values.items():
        for rank in range(0, RANKS, RANKS_PER_HOST if name == "job_running" else 1):
            host = f"node-{rank // RANKS_PER_HOST}"
            own = {"job_running": "", "rank_info": f',rank="{rank}",host="{host}"'}
            labels = f'training_job="large",instance="{host}:1"' + own.get(name, f',rank="{rank}"')
            for scrape in range(SCRAPES):
                at = end - (SCRAPES - scrape) * INTERVAL
                yield f"rankwatch_{name}{{{labels}}} {value(rank, scrape)} {at}\n"
    yield "# EOF\n"


def test_panels_by_rank_stay_small_and_keep_the_slow_rank(folder):
    end = int(time.time())
    (folder / "samples").write_text("".join(samples(end)))
    output_of("promtool", "tsdb", "create-blocks-from", "openmetrics", folder / "samples", folder / "series")
    shown = {}
    with contextlib.ExitStack() as stack:
        monitoring = Monitoring(stack, folder, [])
        for panel in panels_of("job"):
            (target,) = panel["targets"]
            query = filled_in(target["expr"], "large", step=INTERVAL)
            if "rank" in target.get("legendFormat", ""):
                times = {"start": end - SCRAPES * INTERVAL, "end": end, "step": INTERVAL}
                shown[panel["title"]] = monitoring.ask("query_range", query=query, **times)["result"]
            elif panel["title"] == "Where they run":
                rows = monitoring.now(query)
    assert [len(series) for series in shown.values()] == [10] * 5 and len(rows) == 50
    assert {"rank": "777", "host": "node-97"} in [each["metric"] for each in shown["Who makes others wait"]]
    assert max(rows, key=lambda row: float(row["value"][1]))["metric"]["rank"] == "777"
    assert {value for each in shown["Lag across hosts"] for _, value in each["values"]} == {"0"}
