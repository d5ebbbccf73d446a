"""The shared memory between a trainer and its relay. Standard library only.

    header | lane counters | notice | abort message | stacks | facts | definitions | events

The trainer writes and the relay reads, except where a header word says otherwise. Events and
definitions wrap around and overwrite. Facts (identity, groups, lanes, leaving) stay, so the relay can send
them again at any time. To be rid of destroyed groups, the trainer writes the other facts anew, and the relay
begins a new stream from there. Facts and definitions are lines of JSON, named and filled as the fields of
`Batch` in `ingest.proto`, except that `members` are packed by `pack_ranks`.

A writer fills in data first and then advances a head word. A reader copies the data, reads the
head again, and throws away what the writer may have reached meanwhile.
"""

from __future__ import annotations

import json
import mmap
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from rankwatch.common.limits import MAX_LANES_PER_RANK
from rankwatch.proto.release import RELEASE

# A package can be upgraded under a running trainer, whose next relay must then not read its ring.
RELEASE_MARK: Final = int.from_bytes(RELEASE.encode(), "big") % (2**61 - 1)

# Header words.
WRITTEN_BY: Final = 0  # the RELEASE_MARK
EVENTS_HEAD: Final = 1
DEFINITIONS_HEAD: Final = 2
FACTS_HEAD: Final = 3
POLLED_NS: Final = 4
RETIRED: Final = 5  # the process lives on, but writes here no more
STACKS_GIVEN: Final = 6
STACKS_WANTED: Final = 7  # this word and the next are the relay's to write
RELAY_PID: Final = 8
OPTIMIZER_STEPS: Final = 9  # here so that both taps can read it
SIGNAL_UNREAD_NS: Final = 10  # when the rank left with a signal that its relay had not read yet
STOP_SIGNAL_NS: Final = 11  # written by the relay, in case it dies before it has told the sidecar
RESTARTS: Final = 12  # odd while the facts are being written anew
FIRST_FACT: Final = 13  # this word and the next say where a stream begins
FIRST_EVENT: Final = 14
WORKLOAD: Final = 15
HEADER_WORDS: Final = 16

# What WORKLOAD holds.
TRAINING: Final = 0
SERVING: Final = 1
MAY_SERVE: Final = 2  # unless an optimizer steps

# Two words for each lane: the last sequence number started, and the count of pending operations.
COUNTERS: Final = HEADER_WORDS

# An event's kind, which says what its `reference` and `detail` are. The native tap has each as RING_NAME.
START: Final = 1  # the call: its signature, and the optimizer steps so far
END: Final = 2  # it succeeded. Here and in the next four, `detail` is the backend's own sequence number
FAILED: Final = 3  # `reference` is the failure
REFUSED: Final = 4  # the backend refused the call, which gives its sequence number back
UNOBSERVED: Final = 5  # the backend took it, and its end cannot be observed
PENDING: Final = 6  # the backend took it, and it is still pending. Written again when its flags change
TIMED: Final = 7  # on the device: how many operations it stands for, and its nanoseconds
# These stand for such an event of each operation in one replay of a graph. The sequence number is that of the
# last, and the start's `reference` is the graph part.
REPLAY_START: Final = 8
REPLAY_END: Final = 9
REPLAY_UNOBSERVED: Final = 10
REPLAY_PENDING: Final = 11
KINDS: Final = 16  # all are below this

# The eight bits of an event's flags mean what its kind says. Of START:
RACED: Final = 1  # another thread was issuing on the lane, so the order may not be the backend's
BEING_TIMED: Final = 128  # on the device
# Of PENDING:
NOT_REACHED: Final = 1  # by the GPU
WAITED: Final = 2  # the rank has called wait on it. Of END and TIMED: it did nothing else from start to end
BLOCKING: Final = 4  # a thread is blocked in that wait, in its batch's launch, or in its group's shutdown
# The user's code holds the handle and has not waited on it. Of TIMED: the duration runs from the call to the
# end of the job's wait, and the next TIMED has that wait alone.
POSTED: Final = 8
END_HIDDEN: Final = 16  # its end would not show now, so it may be over already
BATCHED: Final = 32  # coalesced with the rank's operation before it on this group; they end together
REACHED: Final = 64
# Of END:
COARSE: Final = 64  # it was noticed late, by a watchdog or a late wait, so the duration says little

# The flags that the sidecar copies to the fields of these names in its `Operation`.
FLAGS_BY_NAME: Final = {
    START: {"raced": RACED},
    PENDING: {"blocking": BLOCKING, "posted": POSTED, "end_hidden": END_HIDDEN},
}

# The backend of the lanes that count the making of a group's communicators.
SETUP_BACKEND: Final = "communicator"

# time_ns, sequence, detail, reference, lane, kind, flags
EVENT: Final = struct.Struct("=QQQIHBB")
EVENT_CAPACITY: Final = 65_536
NOTICE_BYTES: Final = 1_024
ABORT_MESSAGE_BYTES: Final = 4_096
STACKS_BYTES: Final = 512 * 1024
FACTS_BYTES: Final = 2 * 1024 * 1024
DEFINITIONS_BYTES: Final = 2 * 1024 * 1024

_REGION_BYTES = (
    8 * (HEADER_WORDS + 2 * MAX_LANES_PER_RANK),
    NOTICE_BYTES,
    ABORT_MESSAGE_BYTES,
    STACKS_BYTES,
    FACTS_BYTES,
    DEFINITIONS_BYTES,
    EVENT.size * EVENT_CAPACITY,
)
RING_BYTES: Final = sum(_REGION_BYTES)

Entry = tuple[str, dict[str, Any]]


class Slot:
    """One piece of text, replaced whole."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._length = memory[:8].cast("Q")
        self._data = memory[8:]

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")[: len(self._data)]
        self._data[: len(data)] = data
        self._length[0] = len(data)

    def read(self) -> str:
        return bytes(self._data[: self._length[0]]).decode(errors="replace")


class Log:
    """Lines of JSON in a circle of bytes. Positions count all bytes ever written."""

    def __init__(self, memory: memoryview, words: memoryview, head_word: int) -> None:
        self.memory = memory
        self._words = words
        self._head_word = head_word
        self.capacity = len(memory)
        self.max_line = self.max_line_of(self.capacity)

    @staticmethod
    def max_line_of(capacity: int) -> int:
        return capacity // 4

    @property
    def head(self) -> int:
        return self._words[self._head_word]

    @staticmethod
    def encode(kind: str, fields: dict[str, Any]) -> bytes:
        return json.dumps([kind, fields], separators=(",", ":")).encode() + b"\n"

    def append(self, line: bytes) -> None:
        if len(line) > self.max_line:
            raise ValueError(f"a line of {len(line)} bytes does not fit the ring")
        start = self.head % self.capacity
        first = line[: self.capacity - start]
        self.memory[start : start + len(first)] = first
        self.memory[: len(line) - len(first)] = line[len(first) :]
        self._words[self._head_word] += len(line)

    def read(self, position: int) -> tuple[list[Entry], int]:
        """Return the entries from `position` on that still exist, and the next position."""
        head = self.head
        start = max(position, head - self.capacity)
        data = _copy(self.memory, start, head)
        # A line being written lies beyond the head, and has already overwritten older bytes.
        intact = max(start, self.head + self.max_line - self.capacity)
        if intact > position:
            data = data[intact - start :].partition(b"\n")[2]
        # As one document, since each call of the parser costs more than a short line does.
        return list(map(tuple, json.loads(b"[%b]" % b",".join(data.splitlines())))), head


@dataclass(frozen=True)
class EventColumns:
    """A stretch of events, and how many were overwritten just before it."""

    records: memoryview
    dropped: int
    next_position: int

    def columns(self) -> dict[str, list[int]]:
        """The events under the field names of the `Events` message."""
        if not self.records:
            return {}
        words = self.records.cast("Q")
        return {
            "times_ns": words[0::4].tolist(),
            "sequences": words[1::4].tolist(),
            "details": words[2::4].tolist(),
            "references": self.records.cast("I")[6::8].tolist(),
            "lanes": self.records.cast("H")[14::16].tolist(),
            "kinds": self.records[30::32].tolist(),
            "flags": self.records[31::32].tolist(),
        }


class Ring:
    """Named views of the memory behind a file descriptor, or of a copy."""

    def __init__(self, source: int | bytearray) -> None:
        memory = memoryview(mmap.mmap(source, RING_BYTES) if isinstance(source, int) else source)
        regions, start = [], 0
        for size in _REGION_BYTES:
            regions.append(memory[start : start + size])
            start += size
        words, notice, abort_message, stacks, facts, definitions, self.events = regions
        # An item of this view is stored in one instruction, which struct.pack_into does not promise.
        self.words = words.cast("Q")
        self.notice = Slot(notice)  # the relay's complaint, for the trainer to print
        self.abort_message = Slot(abort_message)  # a C++ exception's type, a newline and its text
        self.stacks = Slot(stacks)
        self.facts = Log(facts, self.words, FACTS_HEAD)
        self.definitions = Log(definitions, self.words, DEFINITIONS_HEAD)

    def write_event(
        self, kind: int, lane: int, sequence: int, time_ns: int, reference: int, detail: int, flags: int
    ) -> None:
        head = self.words[EVENTS_HEAD]
        offset = head % EVENT_CAPACITY * EVENT.size
        EVENT.pack_into(self.events, offset, time_ns, sequence, detail, reference, lane, kind, flags)
        self.words[EVENTS_HEAD] = head + 1

    def read_events(self, position: int, limit: int) -> EventColumns:
        head = self.words[EVENTS_HEAD]
        start = max(position, head - EVENT_CAPACITY + 1)
        stop = min(head, start + limit)
        data = _copy(self.events, start * EVENT.size, stop * EVENT.size)
        intact = min(stop, max(start, self.words[EVENTS_HEAD] - EVENT_CAPACITY + 1))
        return EventColumns(memoryview(data)[(intact - start) * EVENT.size :], intact - position, stop)

    def counters(self, lane: int) -> tuple[int, int]:
        return self.words[COUNTERS + 2 * lane], self.words[COUNTERS + 2 * lane + 1]


def pack_ranks(ranks: Iterable[int]) -> list[list[int]]:
    """Ranks as runs of [first, step, count], which keeps a huge strided group short."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = rank - runs[-1][0], 2
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([rank, 0, 1])
    return runs


def unpack_ranks(runs: Iterable[list[int]]) -> list[int]:
    return [first + step * index for first, step, count in runs for index in range(count)]


def _copy(circle: memoryview, start: int, stop: int) -> bytes:
    offset = start % len(circle)
    first = bytes(circle[offset : offset + stop - start])
    return first + bytes(circle[: stop - start - len(first)])
