"""Hangs are followed to the rank where they began."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

from support.evidence import call_of, place
from support.gpus import REAL_NCCL, STALL_SECONDS, needs_real_nccl, positions, sole_incident
from support.ports import reserve_port
from support.ranks import PROGRAMS
from support.sidecar import rankwatch, verdict
from support.waiting import until

ABSENT = ("absent", [1], [])
essential, fake_gpu = pytest.mark.essential, pytest.mark.fake_gpu
needs_shrink = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="needs shrink_group")


@pytest.mark.parametrize(
    ("program", "op", "group"),
    [
        pytest.param("hangs", "all_reduce", "1", marks=essential),
        ("absent_at_destroy", "all_reduce", "0"),
        pytest.param("absent_from_new_group", "new_group", "", marks=essential),
        ("absent_from_split_group", "split_group", "0"),
        pytest.param("absent_from_shrink_group", "shrink_group", "0", marks=needs_shrink),
        ("absent_before_a_new_group", "all_reduce", "0"),
        # NCCL buffers rank 0's small send, so that rank gets on to the next call.
        ("absent_from_a_ring", "all_reduce" if REAL_NCCL else "send", "0"),
        ("absent_from_a_new_ring", "send", "0"),
        ("absent_from_first_collective", "all_reduce", "0"),
    ],
)
def test_an_absent_rank_is_named_with_the_call_that_lacks_it(sidecar, start, program, op, group):
    start(f"nccl_faults.{program}")
    incident = sole_incident(sidecar, ABSENT)
    assert place(incident) == (op, group)
    assert op != "new_group" or "also those outside the group" in incident["advice"]


def test_a_mismatch_is_shown_with_its_sizes(sidecar, start):
    start("nccl_faults.mismatches")
    assert call_of(sole_incident(sidecar, ("mismatch", [1], [])), 1)["arguments"] == "float32[9] op=sum"


@pytest.mark.parametrize(
    ("program", "culprits", "says"),
    [
        pytest.param("hangs_inside_a_kernel", [1], "that ranks 0,2 finished", marks=fake_gpu),
        pytest.param("nothing_finishes", [], "All GPUs are inside", marks=fake_gpu),
        pytest.param("one_gpu_never_arrives", [1], "has not reached", marks=essential),
    ],
)
def test_the_headline_says_how_far_a_stuck_gpu_got(sidecar, start, program, culprits, says):
    start(f"nccl_faults.{program}")
    assert says in sole_incident(sidecar, ("stuck", culprits, []))["summary"]


@fake_gpu
@needs_real_nccl
def test_a_cut_link_makes_suspects_of_those_that_lack_their_data(sidecar, start, backend):
    start("nccl_faults.one_link_is_cut")
    incident = sole_incident(sidecar, ("stuck", [], [1, 2]))
    assert "Check the network" in incident["advice"]
    assert positions(sidecar, "finished", backend) == {0: 4, 1: 3, 2: 3}


def test_a_groups_first_batch_waits_for_the_whole_group(sidecar, start, backend):
    if backend == "nccl2" and torch.__version__ >= "2.15":
        pytest.skip("NCCL2 now makes its communicator with the group")
    start("nccl_faults.absent_from_first_batch")
    assert "takes every member" in sole_incident(sidecar, ABSENT)["advice"]


@pytest.mark.parametrize(
    ("program", "call", "op"),
    [
        pytest.param("absent_from_a_call", "uneven_all_gather", "all_gather", marks=essential),
        ("absent_from_a_call", "coalesced_broadcasts", "broadcast"),
        ("absent_from_a_call", "coalesced_all_reduces", "all_reduce"),
        ("absent_from_many_calls", "uneven_reduce_scatter", "reduce_scatter"),
    ],
)
def test_a_synchronous_coalesced_call_that_lacks_a_rank(sidecar, start, backend, program, call, op):
    start(f"nccl_faults.{program}", CALL=call)
    assert place(sole_incident(sidecar, ABSENT)) == (op, "0")
    finished = positions(sidecar, "finished", backend)
    # NCCL2 launches the broadcasts one by one, and NCCL buffers what the first one's root sends.
    may_end = REAL_NCCL and (backend, op) == ("nccl2", "broadcast")
    assert finished.pop(0) <= 3 + may_end and max(finished.values()) <= 3


@fake_gpu
def test_the_summary_of_a_stuck_batch_stays_the_same(sidecar, start):
    start("nccl_faults.no_batch_finishes")
    first, summaries = sole_incident(sidecar, ("stuck", [], [])), set()

    def has_been_described_again():
        summaries.add((incident := sidecar.incident())["summary"])
        return incident["evidence"]["waited_seconds"] > first["evidence"]["waited_seconds"] + 3

    until(has_been_described_again, "later descriptions")
    (summary,) = summaries
    assert "All GPUs are inside the batch of sends and receives on default_pg" in summary


@pytest.mark.only("nccl")
def test_gpus_that_all_stay_in_earlier_work_do_not_point_at_the_network(sidecar, start):
    start("nccl_faults.no_gpu_arrives")
    incident = sole_incident(sidecar, ("stuck", [], []))
    assert "have not reached all_reduce 4" in incident["summary"] and "network" not in incident["advice"]


@fake_gpu
@pytest.mark.only("nccl")
def test_a_destroy_that_never_ends_is_not_silent_and_blames_nobody(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start(stall_after=f"{STALL_SECONDS / 2}s")
    start("nccl_faults.nothing_finishes_at_destroy")
    incident = sole_incident(sidecar, ("stuck", [], []))
    assert "wait in destroy_process_group" in incident["summary"] and incident["points_at"] == "neither"


@needs_shrink
@pytest.mark.parametrize(("shrunk", "last_rank", "size"), [("world", 2, 3), ("subgroup", 3, 4)])
def test_a_shrunk_group_is_watched(sidecar, start, shrunk, last_rank, size):
    # On NCCL 2.32, ending the old communicator waits for all its ranks on the host, also one left out.
    hosts = [{"NCCL_HOSTID": f"host{rank}"} for rank in range(4)]
    ranks = start("nccl_healthy.shrinks", size=4, own=hosts, SHRUNK=shrunk)
    incident = sole_incident(sidecar, ("absent", [last_rank], []))
    assert incident["evidence"]["ranks"][0]["placement"]["pid"] == ranks.pids[3]
    assert [job["world_size"] for job in sidecar.jobs()] == [size] and "rankwatch" not in ranks.logs()


@pytest.mark.only("nccl")
@pytest.mark.parametrize(
    ("program", "env", "expected"),
    [
        pytest.param("hangs_inside_a_kernel", {}, ("stuck", [1], []), marks=fake_gpu),
        ("one_gpu_never_arrives", {}, ("stuck", [1], [])),
        ("absent_at_destroy", {}, ABSENT),
        ("absent_from_first_batch", {}, ABSENT),
        ("absent_from_split_group", {}, ABSENT),
        ("absent_from_many_calls", {"CALL": "uneven_all_gather"}, ABSENT),
    ],
)
def test_a_hang_that_began_on_another_host(cluster, program, env, expected):
    cluster.start(f"nccl_faults.{program}", [0, 1, 2], NCCL_SHM_DISABLE="1", **env)
    assert verdict(cluster[2].incident()) == expected


def test_two_ranks_on_one_gpu_are_a_mismatch(sidecar, start):
    start("nccl_faults.shares_a_gpu", size=2)
    incident = sidecar.incident(lambda found: verdict(found) == ("mismatch", [], [0, 1]))
    assert "on one GPU" in incident["summary"]


@essential
@pytest.mark.measures_time  # or one rank's import could pass for a stall
def test_run_names_a_sleeping_rank_of_a_ddp_job_and_its_line(folder, gpu_environment):
    script = PROGRAMS / "ddp_on_nccl.py"
    line = 1 + [line.endswith("# asleep") for line in script.read_text().splitlines()].index(True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={reserve_port()}"]
    flags = [f"--stall-after={STALL_SECONDS + 2}s", "--abort-on=absent", "--abort-after=0.1s"]
    flags.append(f"--report-dir={folder}/reports")
    env = gpu_environment | {"FAKE_NCCL_DIR": str(folder), "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dump_"}
    env["NCCL_DEBUG"] = "WARN"
    done = rankwatch("run", *flags, "--", *torchrun, "--nproc-per-node=2", script, env=env)
    is_real = "NCCL version" in done.stdout + done.stderr  # the model prints nothing
    assert is_real == REAL_NCCL
    (report,) = (folder / "reports").glob("*.json")
    incident = json.loads(report.read_text())["incident"]
    assert (done.returncode, verdict(incident)) == (86, ABSENT), done.stderr
    assert f"ddp_on_nccl.py:{line}" in incident["summary"] and f"ddp_on_nccl.py:{line}" in done.stderr
