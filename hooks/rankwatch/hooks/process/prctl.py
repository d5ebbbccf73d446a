"""Linux's settings of a process and its threads."""

from __future__ import annotations

import contextlib
import ctypes

_PR_SET_NAME = 15


def name_this_thread(name: str) -> None:
    prctl(_PR_SET_NAME, ctypes.c_char_p(name.encode()))


def prctl(option: int, argument: object) -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)
