"""Records the making of groups and NCCL communicators, in which a rank waits for all who must take part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwatch.common.failures import FailureCode, classify
from rankwatch.hooks.backends.groups import Backend, Group
from rankwatch.hooks.process.origins import current_origin
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import pack_ranks

# Tags of a group's lanes. Not every member makes the first communicator in a call that can be seen.
_FIRST_USE, _DERIVED = -2, -3


class Creation(NamedTuple):
    lane: Lane
    sequence: int


class Creations:
    def __init__(self, recorder: Recorder, groups_made: int) -> None:
        self._recorder = recorder
        self._ordered = recorder.new_lane("GROUP_CREATION", groups_made, base_is_inexact=groups_made > 1)
        self._local = recorder.new_lane("GROUP_CREATION", uncounted=True)

    def start_initialisation(self) -> Creation | None:
        return self._start(self._ordered, op="OP_INIT_PROCESS_GROUP")

    def start_new_group(self, members: Sequence[int], ordered: bool, splits_world: bool) -> Creation | None:
        lane = self._ordered if ordered else self._local
        return self._start(lane, op="OP_NEW_GROUP", members=pack_ranks(members), needs_all_ranks=splits_world)

    def start_joint(self, group: Group) -> Creation | None:
        return self._start(group.setup_lane(_DERIVED), op="OP_NEW_GROUP")

    def start_split(self, parent: Group) -> Creation | None:
        return self._start(parent.setup_lane(_DERIVED), op="OP_SPLIT_GROUP")

    def start_shrink(self, group: Group, staying: Sequence[int]) -> Creation | None:
        return self._start(group.setup_lane(_DERIVED), op="OP_SHRINK_GROUP", members=pack_ranks(staying))

    def start_first_use(self, group: Group, backend: Backend, message: bool) -> Creation | None:
        """A collective waits for all members anyway, so for one this only says that the rank has come."""
        backend.lacks_communicator = False
        creation = self._start(group.setup_lane(_FIRST_USE), op="OP_INIT_COMMUNICATOR")
        if creation and not message:
            self.end(creation, None)
            return None
        if creation:  # the call may go on to wait for its peer alone
            self._recorder.note(layout.PENDING, *creation, 0, layout.BLOCKING | layout.END_HIDDEN)
        return creation

    def end(self, creation: Creation, error: BaseException | None) -> None:
        text = f"{type(error).__name__}: {error}"
        if error is None:
            self._recorder.end(layout.END, *creation, flags=layout.COARSE)
        elif (code := classify(text)) is FailureCode.OTHER:
            self._recorder.end(layout.UNOBSERVED, *creation)
        else:
            self._recorder.fail(*creation, 0, code, text)

    def _start(self, lane: Lane | None, **fields: Any) -> Creation | None:
        if lane is None:
            return None
        fields |= self._recorder.origin_fields(current_origin())
        signature = self._recorder.define_signature("creation", fields)
        sequence = self._recorder.start(lane, signature)
        self._recorder.issued(lane)
        return Creation(lane, sequence)
