import json
import os
import pickle

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankwatch.cli.commands.main import rankwatch
from rankwatch.offline.dumps.files import MAX_FILE_BYTES
from support.dumps import Recording

MESH = [[0, 1], [2, 3], [0, 2], [1, 3]]


def analyze(folder, *flags):
    return CliRunner().invoke(rankwatch, ["analyze", str(folder), *flags], catch_exceptions=False)


def report(folder):
    return json.loads(analyze(folder, "--json").stdout)


def verdicts(folder):
    return [(each["kind"], each["culprits"], each["suspects"]) for each in report(folder)["incidents"]]


def absent():
    job = Recording(4, MESH)
    job.collective([2], 2)
    job.collective([0, 2], 3)
    job.collective([1], 4)
    return job, ("absent", [3], [])


def stuck():
    """Rank 2 has enqueued as far as its peers, but they have finished what it has not."""
    job = Recording(4, MESH)
    for rank, retired in ((2, False), (3, True)):
        job.collective([rank], 2, "broadcast", retired)
        job.collective([rank], 2, "_all_gather_base", retired)
    job.collective(range(4))
    return job, ("stuck", [2], [])


def stuck_and_absent():
    job = Recording(4, MESH)
    job.collective([0], 1)
    job.collective([2], 2)
    job.collective([3], 2, retired=True)
    return job, ("stuck", [1, 2], [])


def mismatch():
    job = Recording(4)
    job.collective([0, 1, 3])
    job.collective([2], elements=9)
    return job, ("mismatch", [2], [])


def deadlock():
    job = Recording(4, [[0, 1, 2, 3]])
    job.collective([0, 2, 3])
    job.collective(range(4), 1)
    job.collective([1])
    return job, ("deadlock", [1], [])


def pipeline():
    job = Recording(4)
    job.message(0, "send", 1)
    job.message(1, "send", 2)
    job.message(3, "recv", 2)
    return job, ("absent", [2], [])


def absent_with_a_posted_receive():
    job = Recording(4, [[0, 1, 2, 3]])
    job.message(2, "recv", 1, group=1)
    job.collective([0, 1, 3])
    return job, ("absent", [2], [])


def batches():
    job = Recording(4, [[0, 1, 2, 3]])
    for retired in (True, True, False):
        for rank in range(4):
            if retired or rank != 1:
                job.batch(rank, [("send", (rank + 1) % 4), ("recv", (rank - 1) % 4)], 1, retired)
    return job, ("absent", [1], [])


def healthy():
    job = Recording(4, MESH)
    for rank in range(4):
        job.batch(rank, [("send", (rank + 1) % 4), ("recv", (rank - 1) % 4)], retired=True)
    return job, None


@pytest.mark.parametrize("form", [{}, {"only_active": False}, {"only_active": False, "keep": 20}])
@pytest.mark.parametrize(
    "case",
    [
        absent,
        stuck,
        stuck_and_absent,
        mismatch,
        deadlock,
        pipeline,
        absent_with_a_posted_receive,
        batches,
        healthy,
    ],
)
def test_dumps_get_the_verdicts_of_live_jobs(tmp_path, case, form):
    job, expected = case()
    assert verdicts(job.write(tmp_path, **form)) == ([expected] if expected else [])


@pytest.mark.parametrize(
    "name", ["{rank}", "nccl_trace_rank_{rank}.json", "node{host}/run7_{rank}.pkl", "rank{rank}-try2"]
)
def test_any_name_and_layout_with_stray_files_around(tmp_path, name):
    job, expected = absent()
    for stray, content in {
        "README": b"",
        "slurm-1.out": b"text",
        "config_2.json": b"{}",
        "model_3.pt": b"PK",
    }.items():
        (tmp_path / stray).write_bytes(content)
    os.mkfifo(tmp_path / "pipe_0")
    assert verdicts(job.write(tmp_path, name)) == [expected]
    assert report(tmp_path)["skipped_files"] == []


def test_it_reads_like_explain(tmp_path):
    output = analyze(mismatch()[0].write(tmp_path)).stdout
    assert "Rank 2 called all_reduce with float32[9] where 3 other ranks passed float32[8]." in output
    assert "train.py:7 in step" in output and f"{tmp_path}/trace_2" in output


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", None])
def test_a_rank_without_a_readable_dump_is_only_a_suspect(tmp_path, damage):
    file = absent()[0].write(tmp_path) / "trace_3"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert verdicts(tmp_path) == [("absent", [], [3])] and report(tmp_path)["missing_ranks"] == [3]
    assert (f"skipped {file}: it is " in analyze(tmp_path).stderr) == bool(damage)


def test_a_truncated_bystander_does_not_change_the_verdict(tmp_path):
    file = absent()[0].write(tmp_path) / "trace_0"
    file.write_bytes(file.read_bytes()[:100])
    assert verdicts(tmp_path) == [("absent", [3], [])]


def test_a_rank_whose_position_is_not_known_is_only_a_suspect(tmp_path):
    job, _ = absent()
    job.write(tmp_path)
    (tmp_path / "trace_3").write_bytes(pickle.dumps({"version": "1.0", "entries": []}))
    assert verdicts(tmp_path) == [("absent", [], [3])]


def test_of_two_dumps_of_one_rank_the_later_is_used(tmp_path):
    Recording(4, MESH, history=1).write(tmp_path / "z-earlier", only_active=False)
    absent()[0].write(tmp_path, only_active=False)
    assert verdicts(tmp_path) == [("absent", [3], [])] and len(report(tmp_path)["skipped_files"]) == 4


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_pickle_never_runs(tmp_path):
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": [MakesAFolder(tmp_path / "ran")]}))
    result = analyze(tmp_path)
    assert result.exit_code == 1 and "asks for the code posix.mkdir" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_a_huge_file_or_one_that_asks_for_huge_memory_is_refused(tmp_path):
    absent()[0].write(tmp_path)
    os.truncate(tmp_path / "trace_0", MAX_FILE_BYTES + 1)
    (tmp_path / "trace_1").write_bytes(b"\x80\x02}r\xff\xff\xff\x7f.")
    huge, greedy = (each["problem"] for each in report(tmp_path)["skipped_files"])
    assert "larger than the 256 MiB" in huge and "damaged: MemoryError" in greedy


def test_nothing_to_read_is_one_line(tmp_path):
    for folder, said in ((tmp_path, "no Flight Recorder dump"), (tmp_path / "missing", "is not a folder")):
        result = analyze(folder)
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1) and said in result.stderr


junk = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["nccl:send 0->9", "[7]", "1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(
    derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_no_wrong_field_crashes_it(tmp_path, data):
    job = Recording(3, [[0, 1]], history=1)
    job.message(0, "send", 1, 1)
    job.collective([0, 1])
    job.write(tmp_path, only_active=False)
    document = job.document(0, only_active=False)
    parts = [document, *document["entries"], *document["pg_config"].values(), *document["pg_status"].values()]
    part = data.draw(st.sampled_from(parts))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(junk)
    (tmp_path / "trace_0").write_bytes(pickle.dumps(document))
    assert {1, 2} <= set(report(tmp_path)["ranks"]) and analyze(tmp_path).exit_code == 0
