"""Tells a process that computes from one that spins, by where its threads are from one look to the next."""

from __future__ import annotations

import sys
import threading

from rankwatch.hooks.process.native_loop import NativeLoop

# A loop through no more places than this, for this long, is taken for a spinning wait.
_FEW_PLACES = 8
_TIGHT_LOOP_SECONDS = 300.0

Place = tuple[int, int]  # a code object's id, and an offset in it


class Motion:
    def __init__(self) -> None:
        self._places: set[Place] = set()
        self._visited: set[Place] = set()
        self._varied_at = 0.0
        self._loop = NativeLoop()

    def has_moved(self, now: float) -> bool:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # it would hold itself, and so the others' variables
        for thread in threading.enumerate():
            if thread.name.startswith("rankwatch-"):
                frames.pop(thread.ident or 0, None)
        before, self._places = self._places, {(id(top.f_code), top.f_lasti) for top in frames.values()}
        self._visited |= self._places - before
        if len(self._visited) > _FEW_PLACES or not before:
            self._visited, self._varied_at = set(), now
        if has_changed := self._places != before:
            self._loop = NativeLoop()
        if now - self._varied_at >= _TIGHT_LOOP_SECONDS:
            return False
        main = frames.get(threading.main_thread().ident or 0)
        return has_changed or (main is not None and self._loop.is_computing(main))

    def forget(self) -> None:
        self._places = set()
