"""The process groups of one run, and the lanes that count their operations."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from time import monotonic_ns
from typing import Any

from rankwatch.hooks.backends import nccl
from rankwatch.hooks.backends.completion import Completion, Operation
from rankwatch.hooks.backends.gloo import GlooCompletion
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto.limits import MAX_GROUPS_PER_RANK, MAX_NAME_CHARS
from rankwatch.proto.ring import SETUP_BACKEND, pack_ranks
from rankwatch.proto.text import printable

# Past this many, a group's further tags share one lane for each peer, whose numbers are not compared.
MAX_TAGGED_LANES = 1_024
MAX_NAMES_COUNTED = 16_384
# A member that lags may still wait in a group that this rank has destroyed.
KEPT_CLOSED_GROUPS = 32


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
        self._lock = threading.RLock()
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
        self.members = members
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
        self._recorder = recorder
        self._sees_device_calls = sees_device_calls
        self._by_native: dict[Any, Group | None] = {}
        self.on_nccl_backend: Callable[[Any], None] = lambda _: None
        self._defined = 0
        self._closed: list[int] = []  # those that are still among the facts
        self._forgotten = 0
        self._incarnations: dict[str, int] = {}
        self._lock = threading.RLock()

    def find(self, native: Any) -> Group | None:
        """None for a group that cannot be watched."""
        try:
            return self._by_native[native]
        except KeyError:
            pass
        # Splitting makes a group without passing our wrapper, and this is its first use.
        if members := torch_internals.known_groups().get(native):
            return self.add(native, members, watched_from_start=True)
        self._recorder.blind_spot("it uses a process group that torch.distributed did not make")
        return None

    def add(self, native: Any, members: list[int], watched_from_start: bool) -> Group | None:
        with self._lock:
            if native not in self._by_native:
                self._by_native[native] = self._define(native, members, watched_from_start)
            return self._by_native[native]

    def close(self, name: str) -> set[int]:
        """Forget a destroyed group, and return its lanes."""
        lanes: set[int] = set()
        with self._lock:
            for native in [native for native in self._by_native if native.group_name == name]:
                if group := self._by_native.pop(native):
                    self._recorder.fact("closed_group", {"group": group.id, "time_ns": monotonic_ns()})
                    self._closed.append(group.id)
                    lanes.update(*(backend.lane_ids() for backend in group.backends.values()))
        return lanes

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
        groups = [group for group in list(self._by_native.values()) if group and group.members[0] == rank]
        backends = [backend for group in groups for backend in group.backends.values()]
        return [each.collectives.id for each in backends if each.collectives and each.watched_from_start]

    def backends_of(self, native: Any) -> list[Backend]:
        """Of a group, or the one that stands for a backend."""
        return [backend for _, backend in self._matching(native)]

    def group_of(self, native_backend: Any) -> Group | None:
        return next((group for group, _ in self._matching(native_backend)), None)

    def _matching(self, native: Any) -> list[tuple[Group, Backend]]:
        return [
            (group, backend)
            for group_native, group in list(self._by_native.items())
            if group
            for backend in group.backends.values()
            if native is group_native or native is backend.native
        ]

    def forget_all(self) -> None:
        self._by_native.clear()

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
            abort_message = self._recorder.ring.abort_message
            return nccl.NcclCompletion(
                group, backend, self._sees_device_calls, watched_from_start, abort_message
            )
        return GlooCompletion(backend) if backend.name() == "gloo" else Completion()

    def _define(self, native: Any, members: list[int], watched_from_start: bool) -> Group | None:
        natives = torch_internals.backends_by_device_type(native)
        fields = {
            "id": self._defined,
            "name": printable(native.group_name, MAX_NAME_CHARS),
            "description": printable(native.group_desc.replace("undefined", ""), MAX_NAME_CHARS),
            "members": pack_ranks(members),
            "incarnation": self._count_name(native.group_name),
            "timeout_seconds": min(map(torch_internals.backend_timeout_seconds, natives.values()), default=0),
        }
        if self._defined - self._forgotten == MAX_GROUPS_PER_RANK or not self._recorder.fact(
            "group", fields, routine=True
        ):
            self._recorder.blind_spot(f"it has more than {MAX_GROUPS_PER_RANK} groups at once")
            return None
        group = Group(self._recorder, self._defined, native.group_name, members)
        self._defined += 1
        by_name: dict[str, Backend] = {}
        for device_type, backend in natives.items():
            if backend.name() not in by_name:
                completion = self._completion(native, backend, watched_from_start)
                by_name[backend.name()] = Backend(
                    self._recorder, group, backend, completion, watched_from_start
                )
            group.backends[device_type] = by_name[backend.name()]
        return group
