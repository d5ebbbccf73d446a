"""`rankwatch doctor`: looks at this installation, the sidecar and running trainers. It changes nothing."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import queue
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from rankwatch.cli.connection import OtherRelease, connect
from rankwatch.client import SidecarUnavailable, WrongToken
from rankwatch.client.relay.hardware import monitor, ports
from rankwatch.client.relay.stacks import NoStacks, py_spy_stacks
from rankwatch.client.relay.threads import start_thread
from rankwatch.common.switch import is_switched_on
from rankwatch.hooks.taps.native import cache
from rankwatch.present.terminal.drawing import Parts, grid
from rankwatch.present.text import count
from rankwatch.present.views.job import PYTHON_TAP_COST
from rankwatch.present.views.parts import Line
from rankwatch.proto.v1.query_pb2 import Job

OLDEST_TORCH = (2, 6)
MAX_TRAINERS = 64
NVML_SECONDS = 10.0

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_NO_AUTOLOAD = (
    f"{_AUTOLOAD}=0 stops torch from loading the hooks; unset it, or call rankwatch.hooks.install()"
)
# As a trainer is to its relay, it is no descendant of py-spy, which Yama would allow.
_IDLE = "import os; print(flush=True); os.read(0, 1)"
_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


class Result(NamedTuple):
    state: Literal["ok", "note", "problem"]
    subject: str
    text: str


def listing(results: list[Result]) -> Parts:
    yield grid(
        ("", "", ""), ((Line(state, _STYLES[state]), *rest) for state, *rest in results), slice(-1, None)
    )


def examine(socket: Path, pid: int | None) -> list[Result]:
    results = [_torch(), _hooks(), *_tap(), _stacks(), *_hardware()]
    jobs: list[Job] = []
    try:
        with connect(socket) as client:
            sidecar, jobs = client.sidecar(), client.jobs()
        results.append(
            Result("ok", "sidecar", f"{sidecar.version} on {socket}, with {count(len(jobs), 'job')}")
        )
        if sidecar.store_problem:
            results.append(Result("problem", "sidecar", sidecar.store_problem))
        results += [Result("note", "sidecar", f"it refused a relay: {why}") for why in sidecar.refusals]
    except (OtherRelease, WrongToken) as error:
        results.append(Result("problem", "sidecar", str(error)))
    except SidecarUnavailable as error:
        advice = "`rankwatch run` starts one for its job; RANKWATCH=1 and install() need `rankwatch daemon`"
        results.append(Result("problem", "sidecar", f"{error}. {advice}"))
    trainers = [_trainer(each, socket, jobs) for each in ([pid] if pid else _find_trainers()[:MAX_TRAINERS])]
    return results + (trainers or [Result("note", "trainers", "none of this user's is running")])


def _torch() -> Result:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return Result(
            "note", "torch", f"not installed for {sys.executable}, which can then only be a sidecar"
        )
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        return Result(
            "problem", "torch", f"{version} is too old: the hooks need {'.'.join(map(str, OLDEST_TORCH))}"
        )
    return Result("ok", "torch", version)


def _hooks() -> Result:
    if not importlib.metadata.entry_points(group="torch.backends", name="rankwatch"):
        return Result("problem", "hooks", "torch cannot find them; install rankwatch with pip")
    if os.environ.get(_AUTOLOAD, "1") != "1":
        return Result("problem", "hooks", _NO_AUTOLOAD)
    if is_switched_on(os.environ):
        return Result("ok", "hooks", "RANKWATCH=1 switches them on")
    return Result("note", "hooks", "off in this shell: use `rankwatch run`, RANKWATCH=1 or install()")


def _tap() -> Iterator[Result]:
    if (build := cache.current_build()) is None:
        return
    if cache.wanted_tap() == "python":
        yield Result("note", "tap", f"{cache.TAP_VARIABLE} asks for the slower Python tap. {PYTHON_TAP_COST}")
    elif problem := build.problem():
        until = f"the slower Python tap serves until `rankwatch build-tap` succeeds: {problem}"
        yield Result("note", "tap", f"{until}. {PYTHON_TAP_COST}")
    else:
        yield Result("ok", "tap", f"native, from {build.folder}")


def _stacks() -> Result:
    command = [sys.executable, "-S", "-c", _IDLE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle:
        assert idle.stdout is not None
        idle.stdout.readline()
        try:
            py_spy_stacks(idle.pid)
        except NoStacks as error:
            return Result(
                "note", "stacks", f"{error}. A stopped rank, or one that holds the GIL, will show no stack"
            )
    return Result("ok", "stacks", "py-spy can read them")


def _hardware() -> Iterator[Result]:
    if monitor.is_switched_off():
        yield Result("note", "hardware", f"{monitor.SWITCH_VARIABLE} switches off reading GPUs and NICs")
        return
    answers: queue.SimpleQueue[Result] = queue.SimpleQueue()
    start_thread("rankwatch-gpu", lambda: answers.put(_gpus()))
    try:
        yield answers.get(timeout=NVML_SECONDS)
    except queue.Empty:
        yield Result(
            "problem", "GPUs", f"NVML gave no answer in {NVML_SECONDS:.0f} s; look in dmesg for Xids"
        )
    yield _nics()


def _nics() -> Result:
    found, folder = ports.find_ports(), ports.ports_folder()
    if not found:
        return Result("note", "NICs", f"no ports in {folder}, so incidents will show no link faults")
    up = [port for port in found if ports.is_up(port)]
    seen = f"{count(len(found), 'port')} in {folder}, {len(up)} up"
    if lacking := sum(not ports.has_counters(port) for port in up or found):
        return Result(
            "note",
            "NICs",
            f"{seen}, but no counters for {count(lacking, 'port')}, so errors and traffic there are not seen"
            " and a link that goes down accuses no host. In a pod, mount the host's /sys read-only at"
            f" /host/sys and set {ports.SYSFS_VARIABLE}=/host/sys",
        )
    return Result("ok", "NICs", seen)


def _gpus() -> Result:
    try:
        from rankwatch.client.relay.hardware.gpus import count_gpus

        return Result("ok", "GPUs", f"NVML sees {count(count_gpus(), 'GPU')}")
    except (ImportError, OSError) as error:
        return Result("note", "GPUs", f"no NVML ({error}), so incidents will show no Xids or throttling")


def _find_trainers() -> list[int]:
    """Processes that have loaded torch and have a rank or a ring, less the workers that they forked."""
    parents = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real != os.getuid() or "libtorch" not in (maps := _maps(process.pid)):
                continue
            if "RANK" in process.environ() or "rankwatch-ring" in maps or _has_c10d_threads(process):
                parents[process.pid] = process.ppid()
    return [pid for pid, parent in parents.items() if parent not in parents]


def _has_c10d_threads(process: psutil.Process) -> bool:
    names = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    return any(name.startswith(("pt_gloo", "pt_nccl", "gloo_")) for name in names)


def _maps(pid: int) -> str:
    return Path(f"/proc/{pid}/maps").read_text(errors="replace")


def _trainer(pid: int, socket: Path, jobs: list[Job]) -> Result:
    subject = f"pid {pid}"
    for job in jobs:
        for rank in job.ranks:
            if rank.placement.pid == pid and job.state == "running":
                who = f"rank {rank.placement.rank} of {job.name}"
                if rank.state in ("unwatched", "silent"):
                    return Result(
                        "problem", subject, f"{who} is {rank.state}; its log has a warning that says why"
                    )
                return Result("ok", subject, f"watched as {who}{_tap_of(pid)}")
    try:
        process = psutil.Process(pid)
        return Result("problem", subject, next(_reasons(process, process.environ(), _maps(pid), socket)))
    except (psutil.NoSuchProcess, FileNotFoundError):
        return Result("problem", subject, "there is no such process")
    except (psutil.Error, OSError):
        return Result("problem", subject, "not watched, and only its own user can see why")


def _tap_of(pid: int) -> str:
    try:
        return f", with the {'native' if cache.MODULE in _maps(pid) else 'Python'} tap"
    except OSError:
        return ""


def _reasons(
    process: psutil.Process, environment: Mapping[str, str], maps: str, socket: Path
) -> Iterator[str]:
    """Why the process is not watched. The first is the one that counts."""
    if "libtorch" not in maps:
        yield "it has not imported torch"
    if "rankwatch-ring" in maps:
        if (theirs := environment.get("RANKWATCH_SOCKET")) and Path(process.cwd(), theirs) != socket:
            yield f"it reports to another socket; try `rankwatch doctor --socket {theirs}`"
        yield f"its hooks are on, but its relay has not reached a sidecar on {socket}"
    if not is_switched_on(environment):
        yield "it was started without RANKWATCH=1 and has not called install(); start it with `rankwatch run`"
    if environment.get(_AUTOLOAD, "1") != "1":
        yield _NO_AUTOLOAD
    if not _has_c10d_threads(process):
        yield "it has not called init_process_group yet, which is when watching begins"
    yield f"it has RANKWATCH=1 but no hooks: install rankwatch for {process.cmdline()[0]}, or see its log"
