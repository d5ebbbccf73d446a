"""The process groups of one run, and the lanes that count their operations."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection
from time import monotonic_ns
from typing import Any

from rankwatch.common.limits import MAX_GROUPS_PER_RANK, MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.hooks.backends import nccl
from rankwatch.hooks.backends.completion import Completion, Operation
from rankwatch.hooks.backends.gloo import GlooCompletion
from rankwatch.hooks.backends.joint import agree_on_key
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.process import threads
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto.ring import SETUP_BACKEND, pack_ranks

# Past this many, a group's further tags share one lane for each peer, whose numbers are not compared.
MAX_TAGGED_LANES = 1_024
MAX_NAMES_COUNTED = 16_384
# A member that lags may still wait in a group that this rank has destroyed.
KEPT_CLOSED_GROUPS = 32

_UNWATCHED_GROUP = "it uses a process group that torch.distributed did not make, and that cannot be watched"


class Backend:
    """One backend of one group."""

    def __init__(
        self, recorder: Recorder, group: Group, native: Any, completion: Completion, watched_from_start: bool
    ) -> None:
        name = printable(native.name(), MAX_NAME_CHARS)
        self.native = native
        self.members = len(group.members)
        self.watched_from_start = watched_from_start
        self.completion = completion
        self.batch: list[Operation] | None = None  # while calls are being coalesced
        self.lacks_communicator = completion.is_lazy and watched_from_start and self.members > 1
        self.uses: set[object] = set()  # kinds of call that cannot be making a communicator any more
        self.own_counter = torch_internals.backend_counter(native)
        self._recorder = recorder
        self._fields: dict[str, Any] = {"group": group.id, "backend": name}
        self._peer_lanes: dict[tuple[str, int, int | None], Lane | None] = {}
        self._lock = threads.RLock()
        known = watched_from_start or self.own_counter is not None
        base = self.own_counter() if self.own_counter and not watched_from_start else 0
        only_collectives = self.completion.counts_only_collectives
        self._peers_uncounted = not watched_from_start and (not known or base > 0 or only_collectives)
        self.collectives = recorder.new_lane(
            "COLLECTIVE",
            base,
            base_is_inexact=base > 0 and not only_collectives,
            uncounted=not known,
            **self._fields,
        )

    def peer_lane(self, kind: str, peer: int, tag: int) -> Lane | None:
        key: tuple[str, int, int | None] = kind, peer, tag if self.completion.counts_tags else 0
        with self._lock:
            if key not in self._peer_lanes and len(self._peer_lanes) >= MAX_TAGGED_LANES:
                key = kind, peer, None
            if key not in self._peer_lanes:
                self._peer_lanes[key] = self._recorder.new_lane(
                    kind,
                    peer=peer,
                    tag=-1 if key[2] is None else key[2],
                    uncounted=self._peers_uncounted or key[2] is None,
                    **self._fields,
                )
            return self._peer_lanes[key]

    def lane_ids(self) -> set[int]:
        return {lane.id for lane in (self.collectives, *self._peer_lanes.values()) if lane}


class Group:
    def __init__(self, recorder: Recorder, group_id: int, name: str, members: list[int]) -> None:
        self.id = group_id
        self.name = name
        self.members = members  # of a joint group, the ranks within it
        self.is_joint = False
        self.backends: dict[str, Backend] = {}  # by device type
        self._recorder = recorder
        self._setup_lanes: dict[int, Lane | None] = {}

    def setup_lane(self, tag: int) -> Lane | None:
        """For making communicators. To a sidecar that does not know such lanes, they are one more backend."""
        if tag not in self._setup_lanes:
            self._setup_lanes[tag] = self._recorder.new_lane(
                "COLLECTIVE", group=self.id, backend=SETUP_BACKEND, tag=tag
            )
        return self._setup_lanes[tag]

    def without(self, group_ranks: Collection[int]) -> list[int]:
        excluded = set(group_ranks)
        return [member for place, member in enumerate(self.members) if place not in excluded]


class Groups:
    def __init__(self, recorder: Recorder, sees_device_calls: bool) -> None:
        self.rank = 0
        self.on_nccl_backend: Callable[[Any], None] = lambda _: None
        self.on_dropped: Callable[[set[int]], None] = lambda _: None  # is given the group's lanes
        self._recorder = recorder
        self._sees_device_calls = sees_device_calls
        # By the id of torch's object.
        self._found: dict[int, Group | None] = {}
        # That object, or for one that torch does not keep, what tells of its end: it is the job's to free.
        self._kept: dict[int, Any] = {}
        self._defined = 0
        self._closed: list[int] = []  # those that are still among the facts
        self._forgotten = 0
        self._incarnations: dict[str, int] = {}
        self._lock = threads.RLock()

    def find(self, native: Any) -> Group | None:
        """None for a group that cannot be watched."""
        try:
            return self._found[id(native)]
        except KeyError:
            pass
        # Splitting makes a group without passing our wrapper, and this is its first use.
        if members := torch_internals.members_in_world(native):
            return self.add(native, members, watched_from_start=True)
        return self._add_built_directly(native)

    def add(self, native: Any, members: list[int], watched_from_start: bool) -> Group | None:
        with self._lock:
            if id(native) not in self._found:
                name = native.group_name
                fields = {"description": native.group_desc, "incarnation": self._count_name(name)}
                group = self._define(name, members, torch_internals.group_timeout_seconds(native), fields)
                self.attach(native, group, watched_from_start)
            return self._found[id(native)]

    def define_joint(self, name: str, store: Any, place: int, size: int, timeout: float) -> Group | None:
        """Without a store, nobody else can be known to be in it."""
        key = "" if store is None else agree_on_key(store)
        with self._lock:
            # A store that is used again still has the key.
            joint = {"key": key and f"{key}/{self._count_name(key)}", "place": place, "size": size}
            fields = {"description": "", "incarnation": self._defined, "joint": joint}
            if group := self._define(name, [self.rank], timeout, fields):
                group.members, group.is_joint = list(range(size)), True
            return group

    def attach(self, native: Any, group: Group | None, watched_from_start: bool) -> None:
        by_name: dict[str, Backend] = {}
        for device_type, backend in torch_internals.backends_by_device_type(native).items():
            if group and backend.name() not in by_name:
                completion = self._completion(native, backend, watched_from_start)
                by_name[backend.name()] = Backend(
                    self._recorder, group, backend, completion, watched_from_start
                )
            if group:
                group.backends[device_type] = by_name[backend.name()]
        self._found[id(native)], self._kept[id(native)] = group, native

    def close_named(self, name: str) -> set[int]:
        """Forget a destroyed group, and return its lanes."""
        with self._lock:
            kept = [each for each in self._kept.values() if not isinstance(each, weakref.finalize)]
            keys = [id(native) for native in kept if native.group_name == name]
            return {lane for key in keys for lane in self._forget(key)}

    def close(self, group: Group) -> set[int]:
        with self._lock:
            self._recorder.fact("closed_group", {"group": group.id, "time_ns": monotonic_ns()})
            self._closed.append(group.id)
        return {lane for backend in group.backends.values() for lane in backend.lane_ids()}

    def _forget(self, key: int) -> set[int]:
        self._kept.pop(key, None)
        group = self._found.pop(key, None)
        return self.close(group) if group else set()

    def _add_built_directly(self, native: Any) -> Group | None:
        """Its members' numbers agree only if this is its first use."""
        store, group = torch_internals.store_of(native), None
        if store is not None and torch_internals.is_unused(native):
            timeout = torch_internals.group_timeout_seconds(native)
            name = torch_internals.name_of(native) or "unnamed"
            group = self.define_joint(name, store, native.rank(), native.size(), timeout)
        if group is None:
            self._recorder.blind_spot(_UNWATCHED_GROUP)
        with self._lock:
            self.attach(native, group, watched_from_start=True)
            finalizer = self._kept[id(native)] = weakref.finalize(native, self._drop, id(native), os.getpid())
            finalizer.atexit = False
        return group

    def _drop(self, key: int, pid: int) -> None:
        if pid == os.getpid():  # a forked child shares the ring
            self.on_dropped(self._forget(key))

    def make_room(self) -> None:
        """For further groups, by forgetting destroyed ones. It costs the sidecar a moment's events."""
        with self._lock:
            filling_up = (
                2 * (self._defined - self._forgotten) > MAX_GROUPS_PER_RANK or self._recorder.is_filling_up()
            )
            if filling_up and len(self._closed) >= 2 * KEPT_CLOSED_GROUPS:
                old, self._closed = self._closed[:-KEPT_CLOSED_GROUPS], self._closed[-KEPT_CLOSED_GROUPS:]
                self._recorder.forget_groups(set(old))
                self._forgotten += len(old)

    def lanes_with(self, rank: int) -> list[int]:
        """The lanes of collectives that began at 0 in the groups whose first member is this rank."""
        groups = [each for each in list(self._found.values()) if each and not each.is_joint]
        backends = [each for group in groups if group.members[0] == rank for each in group.backends.values()]
        return [each.collectives.id for each in backends if each.collectives and each.watched_from_start]

    def backends_of(self, native: Any) -> list[Backend]:
        """Of a group, or the one that stands for a backend."""
        return [backend for _, backend in self._matching(native)]

    def group_of(self, native_backend: Any) -> Group | None:
        return next((group for group, _ in self._matching(native_backend)), None)

    def _matching(self, native: Any) -> list[tuple[Group, Backend]]:
        return [
            (group, backend)
            for key, group in list(self._found.items())
            if group
            for backend in group.backends.values()
            if id(native) == key or native is backend.native
        ]

    def forget_all(self) -> None:
        for each in list(self._kept.values()):
            if isinstance(each, weakref.finalize):
                each.detach()
        self._found.clear()
        self._kept.clear()
        self.on_dropped = lambda _: None

    def _count_name(self, name: str) -> int:
        """A hashed name comes back when a group is destroyed and made again."""
        earlier = self._incarnations.pop(name, 0)
        self._incarnations[name] = earlier + 1
        if len(self._incarnations) > MAX_NAMES_COUNTED:
            del self._incarnations[next(iter(self._incarnations))]
        return earlier

    def _completion(self, group: Any, backend: Any, watched_from_start: bool) -> Completion:
        if backend.name() in nccl.BACKEND_NAMES:
            self.on_nccl_backend(backend)
            return nccl.NcclCompletion(group, backend, self._sees_device_calls, watched_from_start)
        return GlooCompletion(backend) if backend.name() == "gloo" else Completion()

    def _define(self, name: str, members: list[int], timeout: float, fields: dict[str, Any]) -> Group | None:
        fields |= {
            "id": self._defined,
            "name": printable(name, MAX_NAME_CHARS),
            "description": printable(fields["description"].replace("undefined", ""), MAX_NAME_CHARS),
            "members": pack_ranks(members),
            "timeout_seconds": timeout,
        }
        if self._defined - self._forgotten == MAX_GROUPS_PER_RANK or not self._recorder.fact(
            "group", fields, routine=True
        ):
            self._recorder.blind_spot(f"it has more than {MAX_GROUPS_PER_RANK} groups at once")
            return None
        self._defined += 1
        return Group(self._recorder, fields["id"], name, members)
