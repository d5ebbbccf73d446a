"""torch.distributed.checkpoint, with no change to the user's code."""

import subprocess
import sys
import time

import pytest
import torch

from support.sidecar import rankwatch, verdict
from support.waiting import until


def phases(sidecar, **labels):
    samples = sidecar.samples("checkpoint_phase_seconds_total")
    return {
        sample.labels["phase"]: sample.value for sample in samples if labels.items() <= sample.labels.items()
    }


def test_saves_and_loads_are_followed_through_their_phases(sidecar, start):
    began = time.time()
    ranks = start("checkpoints.saves_and_loads", size=2).succeed()
    (job,) = sidecar.ended_jobs()
    assert ranks.result(1) == {"threads": ["AsyncCheckpointExecutor_0"], "loaded": 7.0}
    slow, other = phases(sidecar, rank="1", operation="save"), phases(sidecar, rank="0", operation="save")
    assert set(slow) == {"staging", "local_plan", "global_plan", "write", "finish"}
    assert set(phases(sidecar, rank="0", operation="load")) == {"local_plan", "global_plan", "read", "finish"}
    assert slow["local_plan"] >= 0.5 and other["global_plan"] > other["local_plan"]
    assert sidecar.by_rank("checkpoint_bytes_total", operation="load") == {0: 4000, 1: 8000}
    written = sum(file.stat().st_size for file in (ranks.folder / "saved").rglob("*.distcp"))
    assert sum(sidecar.by_rank("checkpoint_bytes_total", operation="save").values()) == written
    assert began < sidecar.by_rank("checkpoint_last_save_timestamp_seconds")[0] < time.time()
    plan = job["ranks"][1]["checkpoint"]
    assert (plan["planner"], plan["planned_items"], plan["planned_bytes"]) == ("DefaultLoadPlanner", 1, 8000)
    assert sidecar.incidents() == [] and ranks.warnings(0) == []


@pytest.mark.skipif(torch.__version__ < "2.7", reason="async_save has no process mode before torch 2.7")
def test_a_save_in_a_subprocess_is_a_job_of_its_own_whose_end_is_no_fault(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start(stall_after="1m")
    ranks = start("checkpoints.saves_in_a_subprocess", size=2, FRESH_INTERPRETER="1")
    until(lambda: ranks.statuses()[1] is not None, "rank 1 to finish first", 150)
    with pytest.raises(AssertionError, match="gave up"):
        until(sidecar.incidents, "an incident that must not come", seconds=2)
    ranks.allow("exit")
    ranks.succeed()
    assert [job["name"] for job in sidecar.ended_jobs()] == ["train", "train-checkpoint"]
    assert set(phases(sidecar, training_job="train")) == {"staging", "subprocess"}
    assert set(phases(sidecar, training_job="train-checkpoint")) == {
        "local_plan",
        "global_plan",
        "write",
        "finish",
    }
    assert len(sidecar.by_rank("checkpoint_last_save_timestamp_seconds", training_job="train")) == 2
    assert sidecar.incidents() == []


def test_a_stall_says_in_which_phase_and_planner(sidecar, start):
    start("checkpoints.planner_blocks")
    incident = sidecar.incident()
    assert verdict(incident) == ("absent", [1], [])
    assert incident["evidence"]["checkpoint_phase"] == "save:local_plan"
    assert incident["evidence"]["sides"][1]["call"]["checkpoint_phase"] == "save:global_plan"
    assert "is in phase local_plan of a checkpoint save (Planner)" in rankwatch("explain").stdout


def test_a_planner_that_raises_is_blamed_though_every_rank_catches_it(sidecar, start):
    start("checkpoints.planner_raises")
    incident = sidecar.incident(lambda found: not found["open"])
    assert verdict(incident) == ("failed", [1], [])
    assert (
        incident["summary"]
        == "The checkpoint save failed on rank 1 in phase local_plan: KeyError: 'unknown layout'."
    )
    assert sidecar.by_rank("checkpoint_failures_total") == {0: 0, 1: 1, 2: 0}
    assert sidecar.samples("checkpoint_last_save_timestamp_seconds") == []


def test_a_writer_that_raises_and_ends_every_rank_is_one_incident(sidecar, start):
    assert start("checkpoints.writer_raises").wait() == [1, 1, 1]
    sidecar.ended_jobs()
    assert verdict(sidecar.incident()) == ("failed", [1], [])
    assert "in phase write: OSError: [Errno 28] No space left" in sidecar.incident()["summary"]


def test_a_save_on_one_rank_only(sidecar, start):
    start("checkpoints.one_rank_saves")
    incident = sidecar.incident(lambda found: found["culprits"])
    assert (
        verdict(incident) == ("mismatch", [1], [])
        and "Every rank of the group must call save" in incident["advice"]
    )


def test_a_background_save_that_races_training_is_told_to_use_its_own_group(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start(stall_after="1m")
    ranks = start("checkpoints.save_races_training")
    until(
        lambda: sidecar.by_rank("last_started_sequence") == {0: 1, 1: 0, 2: 1}, "the save's first collective"
    )
    ranks.allow("train")
    incident = sidecar.incident(lambda found: found["culprits"])
    assert verdict(incident) == ("mismatch", [1], []) and "a group of its own" in incident["advice"]
    assert incident["evidence"]["sides"][1]["call"]["thread"] == "AsyncCheckpointExecutor_0"


def test_the_hooks_do_not_import_the_package_and_follow_it_once_the_job_does(folder):
    script = f"""
import sys, torch.distributed as dist
from rankwatch.hooks import install
install()
dist.init_process_group("gloo", "file://{folder}/store", rank=0, world_size=1)
assert "torch.distributed.checkpoint" not in sys.modules
from torch.distributed.checkpoint import state_dict_saver
assert "rankwatch" in state_dict_saver._save_state_dict.__code__.co_filename
"""
    subprocess.run([sys.executable, "-c", script], check=True)
