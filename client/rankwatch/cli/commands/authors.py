"""Whose word a record is. Anybody can write any owner's name into a file."""

from __future__ import annotations

import os
from pathlib import Path

from rankwatch.history.owners import user_name
from rankwatch.proto.v1.owner_pb2 import Owner

# Those of the systemd unit and of the image.
_SERVICE_USERS = "rankwatch", "19400"


def sole_author(path: Path) -> Owner | None:
    """The file's owner. None if that is somebody who is believed about other users' jobs. Raises OSError."""
    uid = path.stat().st_uid
    is_believed = uid in (0, os.geteuid()) or user_name(uid) in _SERVICE_USERS
    return None if is_believed else Owner(uid=uid, user=user_name(uid))
