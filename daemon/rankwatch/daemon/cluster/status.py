"""What a member says of its own ranks in every summary."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Alarm(enum.IntEnum):
    NONE = 0
    # A wait has lasted half the stall threshold. The lead asks for details, so as to have them in time.
    EARLY = 1
    # A wait has passed the threshold, or a rank has failed, stopped or left. The lead runs the checks.
    FAULT = 2


class HostStatus(NamedTuple):
    alarm: Alarm = Alarm.NONE
    has_ended: bool = False  # all its ranks have
