"""The dashboards' queries and the rules, on a real Prometheus that scrapes real faulty jobs."""

import contextlib
import itertools
import json
import re
import tempfile
from pathlib import Path

import pytest

from generator import promql, rules
from operators.boards import BOARDS, filled_in, load, panels_of
from operators.monitoring import Monitoring, fetch
from operators.tools import program
from support.ranks import Ranks
from support.sidecar import SidecarProcess
from support.sysfs import FakePort
from support.waiting import until

pytestmark = pytest.mark.measures_time

# The job that the job dashboard shows for a panel, where it is not the slow one.
SHOWN_FOR = {
    "Since the last save": "saves",
    "Time by phase": "saves",
    "Bytes": "saves",
    "Failed checkpoints": "cannot-save",
    "Failures": "times-out",
    "Pauses": "pauses",
    "Hardware in incidents": "flaps",
    "Hardware events": "flaps",
}
MISMATCHED = 'llama "ft" & <b>'


class Spread:
    """Stands in for the fork_server, and gives each rank the sidecar of its own host."""

    def __init__(self, fork_server, sidecars):
        self._fork_server, self._sidecars = fork_server, sidecars

    def ask(self, **request):
        if env := request.get("env"):
            socket = self._sidecars[int(env["RANK"])].socket
            env |= {"RANKWATCH_SOCKET": str(socket), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        return self._fork_server.ask(**request)


@pytest.fixture(scope="module")
def fleet(fork_server):
    program("prometheus"), program("prometheus-alertmanager")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rw-")))
        hosts = []
        for name in ("node-a", "node-b", "node-c"):
            (folder / name).mkdir()
            hosts.append(SidecarProcess(folder / name))
            stack.callback(hosts[-1].stop)
            hosts[-1].start(f"--host-name={name}")
        monitoring = Monitoring(stack, folder, [host.http for host in hosts])
        until(lambda: len(monitoring.now("rankwatch_sidecar_info")) == 3, "the sidecars to be scraped")
        hosts.pop().stop()

        def start(job, source, parent=fork_server, size=3, **variables):
            own = Path(tempfile.mkdtemp(dir=folder)) / "job"
            ranks = Ranks(parent, own, hosts[0].socket, source, size, {"RANKWATCH_JOB": job, **variables})
            stack.callback(ranks.close)
            return ranks

        # Before the others start, which could starve its rank of the CPU that shows it at work.
        pausing = start("pauses", "bound.pauses", size=2)
        until(lambda: monitoring.now("rankwatch_job_pause_seconds > 3"), "a pause")
        pausing.allow("end")
        start("saves", "checkpoints.saves_and_loads").wait()
        start("cannot-save", "checkpoints.planner_raises").allow("end")
        start("times-out", "faults.times_out")
        start(MISMATCHED, "faults.broadcasts")
        start("spread", "faults.absent", Spread(fork_server, hosts), size=2)
        port, flaps = FakePort(folder / "sys"), itertools.count(1)
        start("flaps", "faults.absent", size=2, RANKWATCH_SYSFS=str(folder / "sys"))

        def flap_is_in_an_incident():
            port.write("counters/link_downed", next(flaps))
            return monitoring.now("rankwatch_incident_hardware_event")

        start("slow", "timing.ddp_buckets")
        until(flap_is_in_an_incident, "a port's flap in an incident", 60)
        until(lambda: monitoring.now('rankwatch_open_incidents{kind="straggler"}'), "a straggler", 90)
        yield monitoring


def series_of(fleet, board, title):
    ((target,),) = (panel["targets"] for panel in panels_of(board) if panel["title"] == title)
    job = SHOWN_FOR.get(title, "slow") if board == "job" else ".*"
    # Without the fallback, which would answer for a misspelt metric too.
    query = filled_in(target["expr"], job).removesuffix(" or vector(0)")
    return (fleet.now if target["instant"] else fleet.since_start)(query)


@pytest.mark.parametrize(
    ("board", "title"), [(name, panel["title"]) for name in BOARDS for panel in panels_of(name)]
)
def test_a_panel_has_data(fleet, board, title):
    until(lambda: series_of(fleet, board, title), f"data in {title}", 15)


@pytest.mark.parametrize("name", BOARDS)
def test_variables_have_values(fleet, name):
    for variable in load(name)["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert {each["metric"][label] for each in fleet.now(filled_in(series, "slow"))}


def test_a_jobs_incidents_become_its_annotations(fleet):
    (annotation,) = load("job")["annotations"]["list"]
    marks = until(lambda: fleet.since_start(filled_in(annotation["expr"], "slow")), "an annotation", 15)
    assert {(mark["metric"]["kind"], mark["metric"]["rank"]) for mark in marks} == {("straggler", "1")}


def test_the_job_dashboard_puts_the_straggler_first(fleet):
    rows = series_of(fleet, "job", "Where they run")
    (blamed,) = fleet.now('rankwatch_open_incident_culprit{kind="straggler"}')
    worst = max(rows, key=lambda row: float(row["value"][1]))["metric"]
    assert (worst["rank"], worst["host"]) == (blamed["metric"]["rank"], "node-a")


def test_metrics_alone_find_the_rank_that_neither_sidecar_can(fleet):
    query = rules.lagging_rank(promql.lag_across_hosts("5s", '{training_job=~"spread|slow"}'))
    (lagging,) = until(lambda: fleet.now(query), "a lagging rank")
    assert [lagging["metric"][label] for label in ("training_job", "rank", "host")] == [
        "spread",
        "1",
        "node-b",
    ]


def test_an_alert_reaches_the_webhook_and_its_link_shows_the_line(fleet):
    def paged():
        wanted = {"alertname": "RankwatchCulprit", "training_job": MISMATCHED}.items()
        return next((alert for alert in fleet.notified if wanted <= alert["labels"].items()), None)

    told = until(paged, lambda: f"the alert among {fleet.notified}")["annotations"]
    assert (
        told["summary"] == f"{MISMATCHED}: rank 1 on node-a is the culprit of a critical incident (mismatch)."
    )
    page = fetch(told["page_url"])
    assert "Rank 1 called broadcast" in page and re.search(r"faults\.py:\d+ in ", page)


def test_every_rule_evaluates(fleet):
    (group,) = json.loads(fetch(f"{fleet.url}/api/v1/rules"))["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert re.search(r"^prometheus_rule_evaluation_failures_total\S* 0$", fetch(f"{fleet.url}/metrics"), re.M)
