"""Whose a job is, and who may read about it."""

from __future__ import annotations

import functools
import pwd
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.present.names import owner_name
from rankwatch.proto.v1.owner_pb2 import Owner

MAX_CONTAINERS = 64  # of one job on one host
_MAX_USER_NAMES = 4_096


class Owned(Protocol):
    """A run, an attempt or an incident."""

    @property
    def owner(self) -> Owner: ...

    @property
    def launch(self) -> str: ...


_Owned = TypeVar("_Owned", bound=Owned)


@dataclass(frozen=True, kw_only=True)
class Caller:
    """A process that reports or asks."""

    uid: int
    user: str = ""
    namespace: str = ""
    # A container can have any user id, so outside the sidecar's own PID namespace that proves nothing.
    is_contained: bool = False
    container: str = ""  # the digest of a secret that only its container has
    launch: str = ""  # a `rankwatch run` whose random id it knows
    sees_all: bool = False

    @property
    def owner(self) -> Owner:
        owner = Owner(
            uid=self.uid, user=self.user or (str(self.uid) if self.uid else "root"), namespace=self.namespace
        )
        self.add_as_reader(owner)
        return owner

    def add_as_reader(self, owner: Owner) -> None:
        if self.is_contained and self.container and self.container not in owner.containers:
            owner.containers.extend([self.container][: MAX_CONTAINERS - len(owner.containers)])

    def may_read(self, record: Owned) -> bool:
        if self.sees_all:
            return True
        owner = record.owner
        if not is_known(owner) or owner.uid != self.uid:
            return False
        if self.launch and self.launch == record.launch:
            return True
        if self.is_contained:
            return self.container in owner.containers
        return self.namespace in ("", owner.namespace)


ADMINISTRATOR = Caller(uid=0, user="root", sees_all=True)


@functools.lru_cache(_MAX_USER_NAMES)
def user_name(uid: int) -> str:
    """May ask a directory service."""
    try:
        return printable(pwd.getpwuid(uid).pw_name, MAX_NAME_CHARS)
    except KeyError:
        return str(uid)


def is_known(owner: Owner) -> bool:
    """Releases before 0.2 stored none."""
    return bool(owner.user)


def owner_key(owner: Owner) -> tuple[int, str]:
    return owner.uid, owner.namespace


def of_the_commonest_owner(records: Sequence[_Owned]) -> list[_Owned]:
    """Those to make room from, so that one user's flood costs no other user's history."""
    ((commonest, _),) = Counter(owner_key(each.owner) for each in records).most_common(1)
    return [each for each in records if owner_key(each.owner) == commonest]


def is_called(owner: Owner, name: str) -> bool:
    """The user's number serves as well as the name."""
    return name in (owner_name(owner), owner_name(Owner(user=str(owner.uid), namespace=owner.namespace)))


def is_named(job: str, owner: Owner, wanted: str) -> bool:
    """Any job fits an empty name."""
    return wanted in ("", job) or (wanted.startswith(f"{job}@") and is_called(owner, wanted[len(job) + 1 :]))
