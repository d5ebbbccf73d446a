"""The blocks of `expected` that this process is in."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from time import monotonic_ns

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import parse_duration, printable
from rankwatch.hooks.process import threads
from rankwatch.hooks.process.warn import warn_once
from rankwatch.hooks.ring.recorder import Recorder

_LONGEST_SECONDS = 365 * 24 * 3600.0


@dataclass(frozen=True, eq=False)
class Block:
    label: str
    until_ns: int


class Expectations:
    """They outlast a run, since a block may hold `init_process_group`."""

    def __init__(self) -> None:
        self._blocks: set[Block] = set()
        self._lock = threads.RLock()

    def begin(self, label: object, up_to: object, recorder: Recorder | None) -> Block | None:
        try:
            seconds = _seconds(up_to)
        except ValueError as error:
            warn_once("expected", f"expected() is ignored: {error}")
            return None
        until_ns = monotonic_ns() + int(min(seconds, _LONGEST_SECONDS) * 1e9)
        self._blocks.add(block := Block(printable(str(label) or "unnamed", MAX_NAME_CHARS), until_ns))
        self.tell(recorder)
        return block

    def end(self, block: Block, recorder: Recorder | None) -> None:
        self._blocks.discard(block)
        self.tell(recorder, even_of_none=True)

    def tell(self, recorder: Recorder | None, even_of_none: bool = False) -> None:
        if recorder and (self._blocks or even_of_none):
            with self._lock:
                last = max(list(self._blocks), key=lambda block: block.until_ns, default=Block("", 0))
                fields = {"time_ns": monotonic_ns(), "label": last.label, "until_ns": last.until_ns}
                recorder.log_entry("expectation", fields)


def _seconds(up_to: object) -> float:
    given = up_to.total_seconds() if isinstance(up_to, timedelta) else up_to
    return given if isinstance(given, int | float) and given >= 0 else parse_duration(str(given))
