"""The sbatch example, on a Slurm of one node that listens only on loopback."""

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest

from operators.tools import ROOT, output_of, run, serving
from rankwatch.cli.commands import demo_job
from rankwatch.history.report_format import write_report
from rankwatch.proto.v1.query_pb2 import Incident
from support.ports import reserve_port
from support.ranks import QUIET_TORCH
from support.waiting import until

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/controller
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
# Slurm refuses to leave out a job's only node. It takes a first node called localhost for any name.
NodeName=spare NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 State=DOWN
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=localhost,spare Default=YES State=UP
"""


@pytest.fixture
def sbatch(folder):
    folder.chmod(0o755)
    host, log = socket.gethostname().partition(".")[0], folder / "slurm.log"
    (folder / "slurm.conf").write_text(
        CONFIG.format(host=host, folder=folder, ports=[reserve_port() for _ in range(3)])
    )
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    env = os.environ | QUIET_TORCH | {"SLURM_CONF": str(folder / "slurm.conf")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}

    def submit(ranks, *script, wait=True):
        flags = (
            *["--wait"] * wait,
            "--parsable",
            "--job-name=llama",
            "--time=3",
            "--cpus-per-task=2",
            "--output=job.log",
        )
        example = ROOT / "deploy" / "slurm" / "train.sbatch"
        done = run("sbatch", *flags, example, *script, env=env | {"RANKS_PER_NODE": str(ranks)}, cwd=folder)
        assert done.stdout, done.stderr
        return done.stdout.strip(), done.returncode, (folder / "job.log").read_text() if wait else ""

    with contextlib.ExitStack() as stack:
        flags = (f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items())
        stack.enter_context(serving("munged", "--foreground", *flags, log=log))
        until((folder / "munge.sock").exists, log.read_text)
        stack.enter_context(serving("slurmctld", "-D", log=log, env=env))
        stack.enter_context(serving("slurmd", "-D", "-N", "localhost", log=log, env=env))
        until(lambda: "idle\n" in run("sinfo", "--format=%T", env=env).stdout, log.read_text)
        submit.env = env
        yield submit
        output_of("scancel", "--partition=test", env=env)


def test_jobs_are_named_by_slurm_and_a_fault_leaves_a_report(sidecar, sbatch, folder):
    healthy, code, log = sbatch(2, ROOT / "examples" / "ddp.py")
    assert code == 0, log
    assert [job["name"] for job in sidecar.ended_jobs()] == [f"llama-{healthy}"] and sidecar.incidents() == []

    faulty, code, log = sbatch(3, demo_job.__file__, "exited", folder)
    assert code != 0 and "Rank 2 raised FloatingPointError" in log, log
    (report,) = (
        json.loads(path.read_text())["incident"] for path in folder.glob(f"rankwatch-{faulty}/*.json")
    )
    assert (report["job"], report["culprits"]) == (f"llama-{faulty}", [2])
    assert report["evidence"]["ranks"][0]["placement"]["slurm_job"] == faulty
    assert report["hosts"] == ["localhost"]  # the node's name in Slurm


def test_a_failed_job_is_requeued_without_a_node_whose_gpu_is_faulty(sidecar, sbatch, folder):
    incident = Incident(id="1", job="earlier", kind="stuck", points_at="hardware", opened_at=time.time())
    incident.evidence.hardware.add(kind="xid", xid=79, host="localhost.example", points_at="hardware")
    write_report(folder / "rankwatch-0", incident)
    (folder / "fails.py").write_text("raise SystemExit(1)")
    job, *_ = sbatch(1, folder / "fails.py", wait=False)

    def state():
        return output_of(
            "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %x %r", env=sbatch.env
        )

    until(lambda: state().startswith("PENDING localhost ") and "held" not in state().lower(), state)
    assert "requeueing without localhost;" in (folder / "job.log").read_text()
