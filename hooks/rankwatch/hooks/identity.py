"""Who this rank is, from its launcher's environment."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import time
import traceback
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch

from rankwatch.common.addresses import host_name
from rankwatch.common.limits import MAX_NAME_CHARS, MAX_TEXT_CHARS
from rankwatch.common.text import parse_duration, printable
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.process.warn import warn_once

JOB_VARIABLE = "RANKWATCH_JOB"
STALL_AFTER_VARIABLE = "RANKWATCH_STALL_AFTER"
IDLE_AFTER_VARIABLE = "RANKWATCH_IDLE_AFTER"
DEVICE_TIMING_VARIABLE = "RANKWATCH_DEVICE_TIMING"
LAUNCH_VARIABLE = "RANKWATCH_LAUNCH"  # set by `rankwatch run`, as is the next
LAUNCHED_VARIABLE = "RANKWATCH_LAUNCHED_NS"


def from_url(url: str, rank: int, world_size: int) -> tuple[str, int, int] | None:
    """The address, rank and world size behind an `init_method`. None where torch is about to refuse it."""
    parts = urlparse(url)
    query = dict(parse_qsl(parts.query))
    if parts.scheme == "env":
        address = _master_address()
    elif parts.scheme == "file":
        address = f"file:{parts.path}"
    else:
        address = parts.netloc
    try:
        rank = rank if rank >= 0 else int(query.get("rank") or os.environ["RANK"])
        world_size = (
            world_size if world_size > 0 else int(query.get("world_size") or os.environ["WORLD_SIZE"])
        )
    except (KeyError, ValueError):
        return None
    return (address, rank, world_size) if 0 <= rank < world_size else None


def store_address(store: Any) -> str:
    return torch_internals.store_address(store) or _master_address()


def rendezvous_name(address: str, world_size: int) -> str:
    parts = [address, str(world_size), *map(_variable, ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"))]
    # Two pods on one host may both meet at localhost:29500.
    if re.match(r"localhost|127\.|\[?::1|0\.0\.0\.0", address):
        with contextlib.suppress(OSError):
            parts.append(os.readlink("/proc/self/ns/net"))
    return printable("|".join(parts), MAX_TEXT_CHARS // 2)


def hello(rendezvous: str, rank: int, world_size: int, switched_on_by_environment: bool) -> dict[str, Any]:
    """The fields of the Hello message."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    helper = torch_internals.CHECKPOINT_PROCESS_MAIN in callers
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ
    pod = _variable("POD_NAME") or printable(socket.gethostname(), MAX_NAME_CHARS)
    return {
        "instance": os.urandom(8).hex(),
        "rendezvous": rendezvous,
        "job": _job_name() + ("-checkpoint" if helper else ""),
        "helper": helper,
        "world_size": world_size,
        "placement": {
            "rank": rank,
            "host": printable(host_name(), MAX_NAME_CHARS),
            "pid": os.getpid(),
            "pod": pod if in_kubernetes else "",
            "slurm_job": _variable("SLURM_JOB_ID"),
        },
        "local_ranks": _local_ranks(rank, world_size),
        "announced_ns": time.monotonic_ns(),
        "stall_after_seconds": _duration(STALL_AFTER_VARIABLE),
        "idle_after_seconds": _duration(IDLE_AFTER_VARIABLE),
        "switched_on_by_environment": switched_on_by_environment,
        "launch": _variable(LAUNCH_VARIABLE),
        "torch_version": str(torch.__version__),
        "pid_namespace": _pid_namespace(),
    }


def start_times() -> dict[str, int]:
    """Of this process and of its `rankwatch run`, as further fields of the Hello."""
    now_ns, times = time.monotonic_ns(), {}
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/self/stat", "rb") as stat:
        since_boot = int(stat.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        times["started_ns"] = now_ns - int((time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot) * 1e9)
    # By the wall clock, since the command may take the variable to another host.
    with contextlib.suppress(ValueError):
        times["launched_ns"] = now_ns - (time.time_ns() - int(_variable(LAUNCHED_VARIABLE)))
    return {name: time_ns for name, time_ns in times.items() if 0 < time_ns <= now_ns}


def _pid_namespace() -> int:
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0


def _variable(name: str) -> str:
    return printable(os.environ.get(name, ""), MAX_NAME_CHARS)


def _master_address() -> str:
    return f"{_variable('MASTER_ADDR')}:{_variable('MASTER_PORT')}"


def _job_name() -> str:
    if named := _variable(JOB_VARIABLE):
        return named
    if slurm_job := _variable("SLURM_JOB_ID"):
        return printable(f"{_variable('SLURM_JOB_NAME') or 'slurm'}-{slurm_job}", MAX_NAME_CHARS)
    run_id = _variable("TORCHELASTIC_RUN_ID")
    # torchrun makes up "none" or a UUID when the user gives no --rdzv-id.
    if run_id not in ("", "none") and not re.fullmatch(r"[0-9a-f-]{36}", run_id):
        return run_id
    script = os.path.basename(sys.argv[0] if sys.argv else "").removesuffix(".py")
    return printable(script, MAX_NAME_CHARS) if script[:1].isalnum() else "python"


def _local_ranks(rank: int, world_size: int) -> list[int]:
    try:
        launched = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        first = rank - int(os.environ["LOCAL_RANK"])
        local = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
    except (KeyError, ValueError):
        return []
    fits = launched == (rank, world_size) and rank in local and local.start >= 0 and local.stop <= world_size
    return list(local) if fits else []


def _duration(variable: str) -> float:
    try:
        return parse_duration(os.environ.get(variable) or "0")
    except ValueError as error:
        warn_once(variable, f"{variable} is ignored: {error}")
        return 0.0


def device_timing_period() -> int | None:
    """None switches the hooks' CUDA events off, and 0 leaves the period to them."""
    value = os.environ.get(DEVICE_TIMING_VARIABLE, "")
    if re.fullmatch(r"[0-9]{1,6}", value):
        return int(value) or None
    if value:
        warn_once("timing", f"{DEVICE_TIMING_VARIABLE} is ignored: {value!r} is not 0 or a number such as 16")
    return 0
