"""A job's report as text, as a page and as a trace."""

import itertools
import json
import re

import pytest
from click.testing import CliRunner

from rankwatch.cli.commands.report_command import report as command
from rankwatch.history.job_report import find_report
from rankwatch.history.report_format import write_job_report
from rankwatch.history.step_splits import conclude
from rankwatch.present.html import report_page
from rankwatch.present.html.step_plot import step_plot
from rankwatch.present.terminal.drawing import show
from rankwatch.present.terminal.report import job_report
from rankwatch.present.trace import trace
from rankwatch.present.views.report import closing_lines
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import GetReportRequest, JobReport
from rankwatch.proto.v1.step_split_pb2 import StepSplit
from support.fleet import Fleet
from support.pace import finish, report_of, step, steps
from support.reports import large_report, with_overlapping_operations
from support.sim import Sim


def shown(capsys, report):
    show(job_report(report))
    return capsys.readouterr().out


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def test_the_text_begins_with_what_ended_the_job_and_what_cost_most(capsys):
    out = shown(capsys, large_report())
    assert out.splitlines()[2:5] == [
        "It ended in a hang of 8 min. At the time: Rank 407 has not come to the all_reduce in which"
        " 1,023 ranks wait.",
        "16.2 h were not training. The largest part is waits for late ranks, with 5.0 h.",
        "The costliest rank is rank 777 (gpu-node-097.cluster.internal): others waited 4.7 h for it.",
    ]
    assert (
        "step 10,000 of attempt 2  lasted 8 min  cost 8 min" in out
        and "(4 more: see --html or --json)" in out
    )


def test_a_job_that_hangs_now_says_so_first(capsys):
    sim = steps(Sim(3), 30)
    sim.start([0, 2])
    report = report_of(sim.advance(5))
    assert shown(capsys, report).splitlines()[2].startswith("Open now: Rank 1 has not come")
    assert "Open now: Rank 1 has not come" in report_page(report, served=True)


def test_the_plot_shows_a_slowdown_beside_a_long_pause_and_breaks_at_restarts():
    plot = step_plot(large_report())
    assert [label for _, label in plot.step_time_ticks] == ["0", "5 s", "10 s"]
    heights = [10 * (1 - float(y)) for y in re.findall(r"V([\d.]+)", plot.path)]
    assert {round(each) for each in heights} >= {2, 4, 10} and len(plot.off_scale) == 3
    assert plot.path.count("M") == 12 and len(plot.downtimes) == 11
    assert plot.downtimes[0].left == pytest.approx((6 - 500 / 3600) / 74.2)


def test_a_jobs_text_stays_text_and_only_a_served_page_links_to_the_sidecar():
    report, markup = large_report(), '"><script>alert(1)</script>'
    report.job = report.state = report.expected[0].label = report.lost_to_ranks[0].host = markup
    report.incidents[0].id = report.incidents[0].summary = report.lost_to_hosts[0].host = markup
    served, saved = (report_page(report, served) for served in (True, False))
    assert "<script" not in served + saved and "&lt;script&gt;" in saved
    assert 'href="incidents/00000001"' in served and not re.search(r'(href|src)="[^#]', saved)


@pytest.mark.parametrize("number", [0, -9e11, 9e11, 1e-300])
def test_any_numbers_that_a_file_may_hold_can_be_shown(number):
    def places(message):
        for field in message.DESCRIPTOR.fields:
            value = getattr(message, field.name)
            if field.type == field.TYPE_DOUBLE and isinstance(value, float):
                yield message, field.name
            elif field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value[-1:]:
                    yield from places(inner)

    report = with_overlapping_operations(large_report(attempts=2))
    del report.step_times[3:]
    for message, name in places(report):
        before = getattr(message, name)
        setattr(message, name, number)
        assert "goodput" in report_page(report, served=False) and json.loads(trace(report))["traceEvents"]
        setattr(message, name, before)
    assert "No optimizer steps" in report_page(JobReport(attempts=[{}], seconds=number), served=False)


def test_no_two_slices_of_a_row_overlap():
    events = json.loads(trace(with_overlapping_operations(large_report(attempts=1))))["traceEvents"]
    operations = sorted((e["tid"], e["ts"], e.get("dur", 0)) for e in events if "cat" in e)
    assert len(operations) == 10 and len({tid for tid, _, _ in operations}) == 4
    for (row, start, length), (next_row, next_start, _) in itertools.pairwise(operations):
        assert row != next_row or start + length <= next_start


def test_a_trace_of_two_hosts_has_all_ranks_on_one_clock():
    report = report_of(finish(steps(Fleet(4, 2), 20, late={3: 0.2}, transfer=0.1)), 0, with_operations=True)
    events = json.loads(trace(report))["traceEvents"]
    last = {e["args"]["rank"]: e["ts"] / 1e6 for e in events if e["args"].get("sequence") == 20}
    assert [last[rank] - last[0] for rank in range(4)] == pytest.approx([0, 0, 0, 0.2], abs=0.05)


def test_both_files_are_written_and_missing_ranks_are_named(tmp_path, capfd):
    report = with_overlapping_operations(large_report(attempts=1))
    report.attempts[-1].mirrored = True
    done = run(
        write_job_report(tmp_path, report), "--html", tmp_path / "a.html", "--trace", tmp_path / "a.json"
    )
    said = "the trace has only ranks 0-1 of 1,024 ranks"
    assert done.exit_code == 0 and f"{said}; ask the job's lead" in done.output + capfd.readouterr().err
    assert said in (tmp_path / "a.json").read_text() and "<svg" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--trace", "FILE"], "would overwrite the report"),
        (["--html", "FILE"], "must end in .html"),
        (["--trace", "pretrain"], "put the job before --trace"),
        (["--json", "--html", "-"], "only one of"),
        (["--trace", "-"], "there are no operations"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(tmp_path, capfd, flags, said):
    file = write_job_report(tmp_path, large_report(attempts=1))
    before = file.read_bytes()
    done = run(file, *(file if flag == "FILE" else flag for flag in flags))
    assert done.exit_code and said in done.output + capfd.readouterr().err and file.read_bytes() == before


def made_up(*attempts):
    usual = {"job": "a", "slurm_job": "7", "state": "finished", "world_size": 3, "watched_ranks": 3}
    story = [
        Attempt(**usual | {"run": f"r{n}", "started_at": 100 * n, "until": 100 * n + 100} | fields)
        for n, fields in enumerate(attempts)
    ]
    return find_report(GetReportRequest(), story, [])


def pause(name, line, ranks, times, seconds):
    errand = {"name": name, "line": line, "ranks": ranks, "rank_count": len(ranks)}
    return {"errand": errand, "times": times, "seconds": seconds}


def test_pauses_add_up_over_attempts_and_are_named_at_the_top(capsys):
    first = [pause("evaluate", "train.py:88", [0], 2, 50), pause("save", "train.py:95", [1], 1, 4)]
    second = [pause("evaluate", "train.py:88", [0], 1, 24), pause("save", "train.py:95", [0, 2], 1, 6)]
    report = made_up(
        {"pauses": first, "split": {"pauses": 54, "training": 46}, "learnt_waits": [{"place": "x"}]},
        {"pauses": second, "split": {"pauses": 30, "training": 70}},
    )
    named = "evaluate (train.py:88) on rank 0, 3 times, 74 s; save (train.py:95) on all ranks, 2 times, 10 s"
    assert shown(capsys, report).splitlines()[2].endswith(f"largest part is pauses, with 84 s: {named}.")
    assert named in report_page(report, served=False)
    assert list(closing_lines(report, "ID"))[1] == f"not training: pauses 84 s; the pauses: {named}"
    assert not any(each.pauses or each.learnt_waits for each in report.attempts)


def test_the_split_of_a_step_is_in_text_page_and_closing_lines(capsys):
    exposed = [{"group": "<dp>", "op": "all_reduce", "seconds": 0.02}]
    conclude(split := StepSplit(steps=50, seconds=0.2, input_seconds=0.15, communication=exposed))
    report = made_up({"steps": 50, "step_split": split})
    out, page = shown(capsys, report), report_page(report, served=False)
    assert out.splitlines()[2].startswith("The job is bound by input") and "The job is bound by input" in page
    assert re.search(r"waiting for input +150 ms +75%", out) and "all_reduce in &lt;dp&gt;" in page
    assert next(closing_lines(report, "ID")).endswith(", bound by input")


def test_a_servers_idle_time_is_no_loss(capsys):
    idle = pause("waiting for requests", "serve.py:9", [0, 1, 2], 5, 80)
    report = made_up(
        {"serving": True, "pauses": [idle], "split": {"start_up": 5, "pauses": 80, "training": 15}}
    )
    assert report.serving and report.goodput == pytest.approx(0.95)
    assert list(closing_lines(report, "ID"))[:2] == [
        "a server for 100 s, waiting for requests at least 80% of the time",
        "not serving: start-up 5.0 s",
    ]
    assert not re.search("goodput|training|[pP]auses|optimizer", shown(capsys, report))


@pytest.mark.parametrize(
    ("seconds", "losses", "is_named"),
    [(8, [0.2], False), (100, [6, 5, 5], False), (9_000, [40], False), (100, [6, 0.3], True)],
)
def test_jitter_has_no_costliest_rank(capsys, seconds, losses, is_named):
    ranks = [{"rank": rank, "seconds": each} for rank, each in enumerate(losses)]
    report = made_up({"until": seconds, "lost_to_ranks": ranks})
    assert ("costliest" in shown(capsys, report)) == is_named
    assert ("lost to rank 0" in list(closing_lines(report, "ID"))[-1]) == is_named


def test_wrong_results_of_an_earlier_attempt_come_first(capsys):
    first = steps(Sim(3, launch="a"), 10)
    for started in [*first.start([0, 1]), *first.start([2], elements=1)]:
        started.end()
    finish(steps(first, 10))
    report = report_of(finish(steps(Sim(3, host=first.host, launch="a", port=29501, first_pid=6000), 10)))
    said = "Its results are wrong from step 10 of attempt 1: Rank 2 called all_reduce with"
    assert shown(capsys, report).splitlines()[2].startswith(said) and said in report_page(report, served=True)
    assert next(closing_lines(report, "ID")).startswith("its results are wrong from step 10 of attempt 1 (")


@pytest.mark.parametrize("word", ["stopped", "crashed"])
def test_a_job_that_is_killed_in_a_short_hang_ended_in_it(capsys, word):
    sim = steps(Sim(3), 30)
    sim.start([0, 2])
    assert sim.advance(5).incident.severity == "warning"
    for relay in sim.relays.values():
        if word == "stopped":
            relay.signal()
        relay.die(-15 if word == "stopped" else -9)
    lines = shown(capsys, report_of(sim.advance(4))).splitlines()
    assert lines[0].split()[1] == word and re.match(r"It ended in a hang of .*: Rank 1 has not", lines[2])


def test_a_mismatch_that_hangs_its_job_is_told_as_both(capsys):
    sim = steps(Sim(3), 30)
    sim.start([0, 2]), sim.start([1], "broadcast")
    for relay in sim.advance(8).relays.values():
        relay.signal(), relay.die(-15)
    first, second = shown(capsys, report_of(sim.advance(4))).splitlines()[2:4]
    assert first.startswith("Its results may be wrong from step 30: Rank 1 called broadcast")
    assert re.fullmatch(r"It ended in a hang of [78]\.\d s\.", second)


def test_the_plots_labels_are_true_and_a_long_step_keeps_its_length(capsys):
    sim, made_at = Sim(2), []
    for number in range(300):
        step(sim, compute=15 if number == 123 else 0.1)
        made_at.append(sim.host.clock.wall)
    report = report_of(finish(sim))
    plot = step_plot(report)
    for x, _, label in plot.time_ticks[1:]:
        made = sum(at <= report.started_at + x * report.seconds for at in made_at)
        assert int(label.split()[1]) == pytest.approx(made, abs=1)
    assert len(plot.time_ticks) > 2 and plot.longest == "the longest step took 15 s"
    assert [span.label for span in plot.off_scale] == ["15 s at step 123"]
    assert "the longest step took 15 s" in shown(capsys, report)
