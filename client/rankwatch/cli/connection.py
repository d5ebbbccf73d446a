"""The commands' way to a sidecar, which must be of their own release."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rankwatch.client import Client
from rankwatch.proto.release import RELEASE, mismatch
from rankwatch.proto.v1.query_pb2 import GetSidecarResponse


class OtherRelease(Exception):
    """The text says what to do."""


def require_own_release(sidecar: GetSidecarResponse) -> GetSidecarResponse:
    if sidecar.version != RELEASE:
        raise OtherRelease(mismatch(command=RELEASE, sidecar=sidecar.version))
    return sidecar


@contextlib.contextmanager
def connect(socket: Path) -> Iterator[Client]:
    with Client(socket) as client:
        require_own_release(client.sidecar())
        yield client
