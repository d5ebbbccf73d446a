"""Whose word a record is. Anybody can write any owner's name into a file."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from rankwatch.history.owners import is_called, is_known, owner_key, user_name
from rankwatch.proto.credentials import kubernetes_namespace
from rankwatch.proto.v1.owner_pb2 import Owner

# Those of the systemd unit and of the image.
_SERVICE_USERS = "rankwatch", "19400"


def own_jobs(name: str, all_are_own: bool) -> Callable[[Owner], bool]:
    """Those of the named owner, or else of this process's. Records without an owner count as they did."""
    own = os.geteuid(), kubernetes_namespace()

    def is_own(owner: Owner) -> bool:
        if name:
            return is_called(owner, name)
        return all_are_own or not is_known(owner) or owner_key(owner) == own

    return is_own


def sole_author(path: Path) -> Owner | None:
    """The file's owner. None if that is somebody who is believed about other users' jobs. Raises OSError."""
    uid = path.stat().st_uid
    is_believed = uid in (0, os.geteuid()) or user_name(uid) in _SERVICE_USERS
    return None if is_believed else Owner(uid=uid, user=user_name(uid))
