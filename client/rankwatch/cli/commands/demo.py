"""`rankwatch demo`: a real job under torchrun, watched as `rankwatch run` would watch it."""

from __future__ import annotations

import importlib.util
import os
import socket
import sys
import tempfile
from pathlib import Path

from rankwatch.cli.log import say
from rankwatch.cli.run.launch import Launch, launch
from rankwatch.daemon.settings import AUTO

RANKS = 4
STALL_AFTER = 3.0

_STORIES = {
    "mismatch": "At step 20, rank 2 alone finds a new best loss and tells the others",
    "absent": "At step 20, rank 2 gets stuck reading its next batch",
    "exited": "At step 20, rank 2 raises an exception",
    "deadlock": "At step 20, rank 2 uses two groups in another order than the rest",
    "healthy": "Nothing goes wrong",
}
_LOG_LINES_SHOWN = 20


def run_demo(case: str, sidecar_socket: Path, state_dir: Path) -> str | None:
    """Return what went wrong with the demo itself, if anything did."""
    if importlib.util.find_spec("torch") is None:
        return "the demo trains a model, so it needs torch: pip install torch"
    say(f"training a small model with DDP on {RANKS} CPU ranks. {_STORIES[case]}.")
    with (
        tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as folder,
        open(f"{folder}/log", "w+b") as log,
        socket.socket() as holder,
    ):
        # Bound until the end, so that the kernel gives the port to nobody else while torchrun starts.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={holder.getsockname()[1]}"]
        outcome = launch(
            Launch(
                command=[*command, "-m", "rankwatch.cli.commands.demo_job", case, folder],
                socket=sidecar_socket,
                state_dir=state_dir,
                # Later jobs may share its sidecar.
                http=os.environ.get("RANKWATCH_HTTP", AUTO),
                peer_listen=os.environ.get("RANKWATCH_PEER_LISTEN", AUTO),
                job="demo",
                stall_after=STALL_AFTER,
                abort_on=frozenset({case}),
                abort_after=0,
                environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                output=log,
            )
        )
        if case == "healthy":
            worked = outcome.jobs and not outcome.exit_code and not outcome.incidents
        else:
            worked = any(incident.kind == case for incident in outcome.incidents)
        if worked:
            return None
        log.seek(0)
        sys.stderr.write("".join(log.read().decode(errors="replace").splitlines(True)[-_LOG_LINES_SHOWN:]))
        return "the demo did not go as planned; the end of the job's log is above"
