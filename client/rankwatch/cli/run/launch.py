"""`rankwatch run`: runs a command with the hooks on, and puts verdicts into its log."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import shlex
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from rankwatch.cli.connection import OtherRelease, require_own_release
from rankwatch.cli.log import say
from rankwatch.cli.run.child import Child
from rankwatch.cli.run.incident_printer import IncidentPrinter
from rankwatch.cli.run.job_notifier import JobNotifier, hide_notify_variables
from rankwatch.cli.run.shared_sidecar import ensure_sidecar, is_listening
from rankwatch.client import Client, NoSuchIncident, NoSuchJob, SidecarUnavailable
from rankwatch.daemon.settings import AUTO
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.notify.receivers import receivers
from rankwatch.history.report_format import write_job_report
from rankwatch.history.sinks import NO_SPACE
from rankwatch.present.views.report import closing_lines
from rankwatch.proto.v1.query_pb2 import Incident, Job, JobReport

ABORT_EXIT_CODE = 86
# A wait that may still end by itself, such as rank 0 evaluating, is given this long by default.
WARNING_ABORT_SECONDS = 300.0

_NEWEST = 32
_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 2.0
_RESTART_SECONDS = 2.0
_RESTART_SECONDS_AFTER_FAILURE = 60.0
# After the command ends: for the last records to arrive, and for a first relay to show up at all.
_SETTLE_SECONDS = 4.0
_NO_JOB_SECONDS = 0.5


class CannotStart(Exception):
    def __init__(self, problem: str, exit_code: int) -> None:
        super().__init__(problem)
        self.exit_code = exit_code


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: Sequence[str]
    socket: Path
    state_dir: Path
    http: str = AUTO
    peer_listen: str = ""
    lead: str = ""
    job: str = ""
    stall_after: float | None = None
    idle_after: float | None = None
    report_dir: Path | None = None
    abort_on: frozenset[str] | None = None
    abort_after: float | None = None
    webhook: str = field(default="", repr=False)
    on_incident: str = field(default="", repr=False)
    environment: Mapping[str, str] = field(default_factory=dict)
    output: IO[bytes] | None = None  # by default our own

    @property
    def sidecar_flags(self) -> list[str]:
        return [f"--http={self.http}", f"--peer-listen={self.peer_listen}", f"--lead={self.lead}"]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    jobs: list[Job]
    incidents: list[Incident]


def launch(plan: Launch) -> Outcome:
    launch_id, launched_ns = secrets.token_hex(8), time.time_ns()
    hide_notify_variables()
    if plan.report_dir:
        _check_report_dir(plan.report_dir)
    problem = ensure_sidecar(plan.socket, plan.state_dir, plan.sidecar_flags)
    if problem:
        say(f"warning: {problem}. The job runs unwatched until a sidecar listens on {plan.socket}.")
    try:
        child = Child(plan.command, _environment(plan, launch_id, launched_ns), plan.output)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise CannotStart(
            f"cannot run {plan.command[0]}: {error.strerror}", 127 if missing else 126
        ) from error
    with contextlib.closing(child), Client(plan.socket, _ANSWER_SECONDS, token="") as client:
        # Its threads start after the child, so that they block signals too.
        notifier = JobNotifier(
            list(receivers(plan.webhook, plan.on_incident)), lambda: client.jobs(launch=launch_id)
        )
        watcher = _Watcher(plan, launch_id, client, child, notifier)
        exit_code = child.wait()
        jobs = watcher.finish()
        incidents = watcher.printer.incidents()
        notifier.take(incidents)
        report = None
        with contextlib.suppress(NoSuchJob, SidecarUnavailable):
            report = client.report(launch=launch_id, with_operations=True) if jobs else None
        notifier.close()
    # The launcher may have ended the job for the same fault before we did.
    ended_by_fault = exit_code and not child.was_signalled and any(map(watcher.ended_job, incidents))
    if watcher.aborted or ended_by_fault:
        exit_code = ABORT_EXIT_CODE
    watcher.printer.sum_up(jobs, exit_code)
    if report:
        _tell_of(report, plan.report_dir)
    return Outcome(exit_code, jobs or [], incidents)


def _tell_of(report: JobReport, report_dir: Path | None) -> None:
    where = report.id
    if report_dir:
        try:
            where = shlex.quote(str(write_job_report(report_dir, report)))
        except OSError as error:
            say(f"warning: cannot write the job's report in {report_dir}: {error.strerror}")
    for line in closing_lines(report, where):
        say(line)


def _check_report_dir(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in NO_SPACE:  # no mistake of the user's, and it may pass
            return
        raise CannotStart(f"cannot use the report folder {folder}: {error.strerror}", 2) from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise CannotStart(f"cannot write in the report folder {folder}", 2)


def _environment(plan: Launch, launch_id: str, launched_ns: int) -> dict[str, str]:
    ours = {"RANKWATCH": "1", "RANKWATCH_SOCKET": str(plan.socket), "RANKWATCH_LAUNCH": launch_id}
    ours["RANKWATCH_LAUNCHED_NS"] = str(launched_ns)
    if plan.job:
        ours["RANKWATCH_JOB"] = plan.job
    if plan.stall_after:
        ours["RANKWATCH_STALL_AFTER"] = f"{plan.stall_after:f}s"
    if plan.idle_after:
        ours["RANKWATCH_IDLE_AFTER"] = f"{plan.idle_after:f}s"
    return {**os.environ, **plan.environment, **ours}


class _Watcher:
    """Asks the sidecar from a thread, so that a frozen one holds up no signal."""

    def __init__(
        self, plan: Launch, launch_id: str, client: Client, child: Child, notifier: JobNotifier
    ) -> None:
        self.printer = IncidentPrinter(plan.report_dir)
        self.aborted = False
        self._plan = plan
        self._launch_id = launch_id
        self._client = client
        self._child = child
        self._notifier = notifier
        self._may_restart: bool | None = None  # not a sidecar that a person or a service manager started
        self._restart_at = 0.0
        self._is_of_another_release = False
        self._warnings: set[str] = set()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rankwatch-watch", daemon=True)
        self._thread.start()

    def finish(self) -> list[Job] | None:
        """The launch's jobs, or None if the sidecar cannot be asked."""
        self._done.set()
        self._thread.join()
        began = time.monotonic()
        with contextlib.suppress(OtherRelease, SidecarUnavailable):
            self._ask_about_the_sidecar()
            while True:
                jobs = self._client.jobs(launch=self._launch_id)
                waited = time.monotonic() - began
                settled = all(job.state == "ended" for job in jobs) if jobs else waited > _NO_JOB_SECONDS
                if settled or waited > _SETTLE_SECONDS:
                    self._ask_about_the_sidecar()
                    self.printer.finish(self._client.incidents(launch=self._launch_id))
                    return jobs
                time.sleep(_POLL_SECONDS / 2)
        self.printer.finish([])
        return None

    def ended_job(self, incident: Incident) -> bool:
        lasted = incident.open or was_closed_as(incident, CloseReason.JOB_ENDED)
        return lasted and incident.kind in (self._plan.abort_on or ()) and incident.severity == "critical"

    def _watch(self) -> None:
        is_known = False
        while not self._done.is_set():
            # A shared sidecar of another release exits once nobody asks it, and ours can then take its place.
            if not (self._is_of_another_release and is_listening(self._plan.socket)):
                try:
                    if not is_known:
                        self._ask_about_the_sidecar()
                    incidents, is_known = self._changed_incidents(), True
                except (OtherRelease, SidecarUnavailable) as error:
                    is_known, self._is_of_another_release = False, isinstance(error, OtherRelease)
                    self._restart_sidecar()
                else:
                    self._is_of_another_release = False
                    self.printer.take(incidents)
                    self._notifier.take(incidents)
                    self._abort_if_due(incidents)
            self._done.wait(_POLL_SECONDS)

    def _ask_about_the_sidecar(self) -> None:
        sidecar = self._client.sidecar()
        self._may_restart = sidecar.exits_when_idle
        try:
            require_own_release(sidecar)
        except OtherRelease as error:
            until = "that sidecar's last job has ended" if sidecar.exits_when_idle else "then"
            self._warn_once("release", f"{error}. This job gets no verdicts until {until}.")
            raise
        if problem := sidecar.store_problem:
            self._warn_once("store", f"{problem}. The job is watched, and its incidents are kept in memory.")

    def _warn_once(self, subject: str, warning: str) -> None:
        if subject not in self._warnings:
            self._warnings.add(subject)
            say(f"warning: {warning}")

    def _changed_incidents(self) -> list[Incident]:
        """The newest ones, and however old, those that are open or were when last seen. Newest first."""
        found = {each.id: each for each in self._client.incidents(launch=self._launch_id, limit=_NEWEST)}
        if len(found) == _NEWEST:
            found |= {
                each.id: each for each in self._client.incidents(launch=self._launch_id, open_only=True)
            }
            for known in self.printer.incidents():
                if known.open and known.id not in found:
                    with contextlib.suppress(NoSuchIncident):
                        found[known.id] = self._client.incident(known.id)
        return list(found.values())

    def _restart_sidecar(self) -> None:
        plan = self._plan
        if (
            self._may_restart is not False
            and time.monotonic() >= self._restart_at
            and not is_listening(plan.socket)
        ):
            failed = ensure_sidecar(plan.socket, plan.state_dir, plan.sidecar_flags)
            self._restart_at = time.monotonic() + (
                _RESTART_SECONDS_AFTER_FAILURE if failed else _RESTART_SECONDS
            )

    def _abort_if_due(self, incidents: list[Incident]) -> None:
        due = next(filter(self._is_due, incidents), None)
        if due and not self.aborted and not self._child.was_signalled:
            self.aborted = True
            self.printer.print_now(due)
            say(f"ending the job because of incident {due.id} ({due.kind})")
            self._child.abort()

    def _is_due(self, incident: Incident) -> bool:
        if not incident.open or incident.gathering or incident.kind not in (self._plan.abort_on or ()):
            return False
        patience = self._plan.abort_after
        if patience is None:
            patience = 0 if incident.severity == "critical" else WARNING_ABORT_SECONDS
        # The length of a wait leaves out the time for which the job was suspended.
        return (
            min(self.printer.seconds_known(incident), incident.evidence.waited_seconds or math.inf)
            >= patience
        )
