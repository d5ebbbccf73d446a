"""Asks a sidecar about its jobs and incidents. Answers are the messages of query.proto."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc

from rankwatch.common.addresses import find_socket, grpc_target, socket_problem
from rankwatch.common.credentials import TOKEN_KEY, TOKEN_VARIABLE, own_metadata
from rankwatch.common.limits import MAX_ANSWER_BYTES, STACKS_SECONDS
from rankwatch.proto.v1 import query_pb2 as query
from rankwatch.proto.v1.query_pb2_grpc import QueryServiceStub

_Answer = TypeVar("_Answer")


class SidecarUnavailable(Exception):
    """No sidecar answers on the socket."""


class WrongToken(PermissionError):
    """The token is not the sidecar's."""


class NoSuchIncident(LookupError):
    """The sidecar has no incident of that id."""


class NoSuchJob(LookupError):
    """The name fits no job, or is empty and fits several."""


def open_channel(socket: Path) -> grpc.Channel:
    return grpc.insecure_channel(
        grpc_target(socket),
        options=[
            ("grpc.max_receive_message_length", MAX_ANSWER_BYTES),
            ("grpc.default_authority", "localhost"),
            ("grpc.enable_http_proxy", 0),
            # By default a new channel inherits the back-off of one that failed.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ],
    )


class Client:
    """`socket` defaults to RANKWATCH_SOCKET, then the usual places. A call takes at most `timeout` s.

    With the sidecar's `token`, by default RANKWATCH_TOKEN, it sees all users' jobs.
    """

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = 5.0, *, token: str | None = None
    ) -> None:
        token = (os.environ.get(TOKEN_VARIABLE, "") if token is None else token).strip()
        self._metadata = (*own_metadata(), (TOKEN_KEY, os.fsencode(token)))
        self.socket = Path(socket) if socket else find_socket()
        self._timeout = timeout
        self._channel = open_channel(self.socket)
        self._stub = QueryServiceStub(self._channel)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def sidecar(self) -> query.GetSidecarResponse:
        return self._ask(self._stub.GetSidecar, query.GetSidecarRequest())

    def jobs(self, *, launch: str = "") -> list[query.Job]:
        return list(self._ask(self._stub.ListJobs, query.ListJobsRequest(launch=launch)).jobs)

    def incidents(
        self,
        *,
        job: str = "",
        launch: str = "",
        open_only: bool = False,
        limit: int = 0,
        host: str = "",
        since: float = 0.0,
    ) -> list[query.Incident]:
        """Newest first. `since` keeps those that were open then or later, in seconds since 1970."""
        request = query.ListIncidentsRequest(
            job=job, launch=launch, open_only=open_only, limit=limit, host=host, since=since
        )
        return list(self._ask(self._stub.ListIncidents, request).incidents)

    def incident(self, incident_id: str) -> query.Incident:
        return self._ask(self._stub.GetIncident, query.GetIncidentRequest(id=incident_id)).incident

    def stacks(self, job: str = "") -> query.GetStacksResponse:
        """Of the named job, or of the only one. Taking them may need up to 30 s beyond the timeout."""
        return self._ask(self._stub.GetStacks, query.GetStacksRequest(job=job), 2 * STACKS_SECONDS)

    def report(self, job: str = "", *, launch: str = "", with_operations: bool = False) -> query.JobReport:
        """Of the newest job, running or past, that has this name, report id or run."""
        request = query.GetReportRequest(job=job, launch=launch, with_operations=with_operations)
        return self._ask(self._stub.GetReport, request).report

    def reports(self, *, since: float = 0.0) -> list[query.JobReport]:
        """Newest first, without incidents, step times and operations."""
        return list(self._ask(self._stub.ListReports, query.ListReportsRequest(since=since)).reports)

    def _ask(self, method: Callable[..., _Answer], request: Any, more_seconds: float = 0.0) -> _Answer:
        if problem := socket_problem(self.socket):
            raise SidecarUnavailable(problem)
        try:
            return method(request, timeout=self._timeout + more_seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                missing = NoSuchIncident if isinstance(request, query.GetIncidentRequest) else NoSuchJob
                raise missing(error.details()) from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise SidecarUnavailable(f"the sidecar on {self.socket} does not answer") from error
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise SidecarUnavailable(unavailable_reason(self.socket)) from error
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise WrongToken(error.details()) from None
            raise SidecarUnavailable(f"the sidecar on {self.socket} says: {error.details()}") from error


def unavailable_reason(socket: Path) -> str:
    if os.path.exists(socket) and not os.access(socket, os.W_OK):
        return f"this user may not write to the sidecar's socket {socket}"
    return f"no sidecar is listening on {socket}"
