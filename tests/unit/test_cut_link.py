"""A link that is cut lets some members finish a collective. It makes no culprits of the others."""

import json

import pytest
from click.testing import CliRunner

from rankwatch.cli.commands.main import rankwatch
from rankwatch.common import limits
from rankwatch.daemon.cluster.lead import screen
from rankwatch.proto.ring import END_HIDDEN, NOT_REACHED, REACHED
from support.dumps import Recording
from support.fleet import Fleet
from support.sim import TIMEOUT_TEXT, Sim

PAIRS = {"left": [0, 1], "right": [2, 3]}


@pytest.fixture(params=["one sidecar", "two sidecars"])
def job(request):
    options = {"backend": "nccl", "groups": PAIRS}
    return (Sim(6, **options) if request.param == "one sidecar" else Fleet(6, 2, **options)).train(1)


def cut(job, behind, group="0", go_on=True):
    """Returns the operations that do not finish."""
    started = job.start(group=group, flags=REACHED)
    finished = [each for each in started if each.relay.rank not in behind]
    for each in finished:
        each.end()
    if go_on:
        job.start([each.relay.rank for each in finished], group=group, flags=REACHED)
    return [each for each in started if each not in finished]


@pytest.mark.parametrize("go_on", [False, True])
def test_several_that_do_not_finish_are_suspects_and_the_advice_names_the_network(job, go_on):
    cut(job, [2, 4], go_on=go_on)
    assert job.advance(4).verdict == ("stuck", [], [2, 4])
    assert "network" in job.incident.advice and job.incident.points_at == "neither"


def test_a_lone_one_is_named_for_its_gpu_or_the_link_into_it(job):
    cut(job, [4])
    assert job.advance(4).verdict == ("stuck", [4], [])
    assert "kernel" in job.incident.advice and "link into it" in job.incident.advice


def test_lone_ones_of_two_groups_are_both_named(job):
    cut(job, [1], "left"), cut(job, [3], "right")
    assert job.advance(4).verdict == ("stuck", [1, 3], [])


def test_a_lone_one_may_be_behind_the_link_that_holds_several_in_another_group(job):
    job.groups["rest"] = [2, 3, 4, 5]
    cut(job, [1], "left"), cut(job, [3, 4], "rest")
    assert job.advance(4).verdict == ("stuck", [], [1, 3, 4])


def test_timeouts_make_no_culprits_either(job):
    behind = cut(job, [2, 4])
    job.advance(4)
    for each in behind:
        each.fail(TIMEOUT_TEXT)
        each.relay.raise_and_exit(f"RuntimeError: {TIMEOUT_TEXT}")
        job.advance(1)
    assert job.advance(3).verdict == ("stuck", [], [2, 4])


def test_a_member_whose_end_comes_late_is_never_a_culprit(job):
    late, _ = cut(job, [2, 4], go_on=False)
    assert job.advance(4).verdict == ("stuck", [], [2, 4])
    late.end()
    assert job.advance(4).verdict == ("stuck", [4], [])


@pytest.mark.parametrize("why", ["hidden", "unobserved", "starved"])
def test_one_is_not_alone_while_anothers_end_does_not_show(job, why):
    job[2].starved = why == "starved"
    other, _ = cut(job, [2, 4], go_on=False)
    if why != "starved":
        other.pending(END_HIDDEN) if why == "hidden" else other.unobserved()
    assert job.advance(5).verdict == ("stuck", [], [4])
    assert "network" in job.incident.advice


def test_one_is_not_alone_while_members_are_unwatched():
    sim = Sim(backend="nccl", watched=[0, 1]).advance(2)
    cut(sim, [1], go_on=False)
    assert sim.advance(3).verdict == ("stuck", [], [1])


@pytest.mark.parametrize(("behind", "named"), [([2, 4], ([], [2, 4])), ([4], ([4], []))])
@pytest.mark.parametrize("enqueued", [False, True])
@pytest.mark.parametrize("end", ["hidden", "unobserved"])
def test_a_cut_in_a_collective_whose_end_does_not_show(job, end, enqueued, behind, named):
    """The members then only seem to stay away from the next one."""
    for each in job.start(flags=END_HIDDEN if end == "hidden" else 0):
        if end == "unobserved":
            each.unobserved()
        elif each.relay.rank not in behind:
            each.end()
    job.start([rank for rank in range(6) if rank not in behind], flags=REACHED)
    job.start(behind if enqueued else [], flags=NOT_REACHED)
    assert job.advance(4).verdict == ("stuck" if enqueued else "absent", *named)
    assert any("link" in note for note in job.incident.evidence.notes) == (len(behind) > 1)


def test_a_rank_that_is_absent_meanwhile_is_still_named(job):
    job.groups["rest"] = [0, 2, 3]
    cut(job, [2, 3], "rest", go_on=False)
    job.start([0, 4, 5], flags=REACHED)
    assert job.advance(4).verdict == ("stuck", [1], [2, 3])


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXAMINED_RANKS", 32)
    monkeypatch.setattr(screen, "SAMPLED_HOSTS", 2)
    return Fleet(48, 12, backend="nccl").train(3)


@pytest.mark.parametrize("behind", [[37], [13, 37], list(range(20, 40))], ids=len)
def test_a_lead_that_screens_its_job_tells_one_from_several(screened, behind):
    cut(screened, behind)
    assert screened.advance(5).verdict == (
        ("stuck", behind, []) if len(behind) == 1 else ("stuck", [], behind)
    )


def test_a_lead_that_screens_its_job_counts_on_no_host_that_has_not_spoken(screened, monkeypatch):
    monkeypatch.setattr("rankwatch.daemon.cluster.lead.wait_map.MAX_ENDS", 4)
    screened.cut_off.add(10)
    cut(screened, [13, 41], go_on=False)
    assert screened.advance(5).host.incidents and not screened.host.ever_blamed


@pytest.mark.parametrize(
    ("behind", "lost", "named"), [([1, 2], [], ([], [1, 2])), ([2], [], ([2], [])), ([1, 2], [1], ([], [2]))]
)
def test_dumps(tmp_path, behind, lost, named):
    recording = Recording(4)
    recording.collective(behind)
    recording.collective([rank for rank in range(4) if rank not in behind], retired=True)
    recording.write(tmp_path)
    for rank in lost:
        (tmp_path / f"trace_{rank}").unlink()
    (incident,) = json.loads(CliRunner().invoke(rankwatch, ["analyze", str(tmp_path), "--json"]).stdout)[
        "incidents"
    ]
    assert (incident["kind"], incident["culprits"], incident["suspects"]) == ("stuck", *named)
