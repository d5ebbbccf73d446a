"""Writes one run's events, definitions and facts into its ring."""

from __future__ import annotations

from collections.abc import Hashable
from time import monotonic_ns
from typing import Any

from rankwatch.common.failures import FailureCode
from rankwatch.common.limits import MAX_LANES_PER_RANK, MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.hooks.process import origins, threads
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

# Groups and lanes may fill this share of the facts. The rest is kept for how the rank leaves.
_ROUTINE_FACT_BYTES = layout.FACTS_BYTES // 2
_ALL_FACT_BYTES = layout.FACTS_BYTES * 3 // 4


COUNT_IS_OFF = "a call was refused while another thread used its group, so the count is off"


class Lane:
    """A series of operations that share a sequence counter."""

    __slots__ = ("forgotten", "id", "issuing", "word")

    def __init__(self, lane_id: int) -> None:
        self.id = lane_id
        self.word = layout.COUNTERS + 2 * lane_id
        self.issuing = 0  # threads between `start` and the backend's answer
        self.forgotten = False  # its id may be another lane's by now


class Recorder:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.signature_ids: dict[Hashable, int] = {}
        self.generation = 0  # rises whenever signatures must be defined again
        self._paths: dict[Hashable, tuple[int, dict[str, list[str]]]] = {}
        self._words = ring.words
        # Reentrant, because a signal handler or a finaliser may communicate in the middle of a write.
        self._lock = threads.RLock()
        self._lanes: dict[int, Lane] = {}
        self._facts: list[layout.Entry] = []
        self._last_id = 0
        self._signatures_since = 0
        self._blind_spots: set[str] = set()

    def fact(self, kind: str, fields: dict[str, Any], *, routine: bool = False) -> bool:
        """Write what must never be overwritten. False if there is no room."""
        facts = self.ring.facts
        line = facts.encode(kind, fields)
        with self._lock:
            room = (_ROUTINE_FACT_BYTES if routine else _ALL_FACT_BYTES) - self._fact_bytes()
            if len(line) > min(room, facts.max_line):
                return False
            facts.append(line)
            self._facts.append((kind, fields))
            return True

    def is_filling_up(self) -> bool:
        return 2 * len(self._lanes) > MAX_LANES_PER_RANK or 2 * self._fact_bytes() > _ROUTINE_FACT_BYTES

    def forget_groups(self, groups: set[int]) -> None:
        """Writes all other facts anew. Nothing may be pending in these groups."""
        words, log = self._words, self.ring.facts
        with self._lock:
            words[layout.RESTARTS] += 1
            words[layout.FIRST_FACT], words[layout.FIRST_EVENT] = log.head, words[layout.EVENTS_HEAD]
            facts, self._facts = self._facts, []
            for kind, fields in facts:
                if fields.get("id" if kind == "group" else "group") not in groups:
                    self._facts.append((kind, fields))
                    log.append(log.encode(kind, self._from_now_on(fields) if kind == "lane" else fields))
                elif kind == "lane":
                    self._lanes.pop(fields["id"]).forgotten = True
            words[layout.RESTARTS] += 1

    def _from_now_on(self, lane_fields: dict[str, Any]) -> dict[str, Any]:
        started, pending = self.ring.counters(lane_fields["id"])
        return lane_fields | {"base": max(started - pending, 0), "has_pending": pending > 0}

    def _fact_bytes(self) -> int:
        return self.ring.facts.head - self._words[layout.FIRST_FACT]

    def blind_spot(self, reason: str) -> None:
        if reason not in self._blind_spots:
            self._blind_spots.add(reason)
            self.fact("blind_spot", {"reason": reason})

    def new_lane(self, kind: str, base: int = 0, **fields: Any) -> Lane | None:
        with self._lock:
            free = next(number for number in range(len(self._lanes), -1, -1) if number not in self._lanes)
            fields = {"id": free, "kind": f"LANE_KIND_{kind}", "base": base, **fields}
            if free == MAX_LANES_PER_RANK or not self.fact("lane", fields, routine=True):
                self.blind_spot(f"it uses more than {MAX_LANES_PER_RANK} groups, peers and tags")
                return None
            lane = self._lanes[free] = Lane(free)
            self._words[lane.word], self._words[lane.word + 1] = base, 0
            return lane

    def define_signature(self, key: Hashable, fields: dict[str, Any]) -> int:
        signature = self.signature_ids[key] = self.define("signature", fields)
        return signature

    def origin_fields(self, origin: origins.Origin) -> dict[str, Any]:
        """Of a signature. Many share one call path, which is defined apart."""
        sites = origin[2]
        with self._lock:
            self._forget_signatures_if_due()
            if (known := self._paths.get(sites)) is None:
                path = origins.path_fields(sites)
                known = self._paths[sites] = self.define("path", path), path
        return {**origins.origin_fields(origin, known[1]), "path": known[0]}

    def log_entry(self, kind: str, fields: dict[str, Any]) -> None:
        """Write what is rare, yet has no end to its number. It is overwritten in time, as definitions are."""
        with self._lock:
            self._forget_signatures_if_due()
            self._append_definition(self.ring.definitions.encode(kind, fields))

    def next_sequence(self, lane: Lane) -> int:
        return self._words[lane.word] + 1

    def count_optimizer_steps(self, steps: int) -> None:
        self._words[layout.OPTIMIZER_STEPS] += steps

    def start(self, lane: Lane, signature: int, flags: int = 0) -> int:
        """Take the lane's next sequence number. The caller owes one `issued` and one `end`."""
        words = self._words
        with self._lock:
            sequence = words[lane.word] = words[lane.word] + 1
            words[lane.word + 1] += 1
            if lane.issuing:
                flags |= layout.RACED
            lane.issuing += 1
            self.ring.write_event(
                layout.START,
                lane.id,
                sequence,
                monotonic_ns(),
                signature,
                words[layout.OPTIMIZER_STEPS],
                flags,
            )
        return sequence

    def start_replay(self, lane: Lane, part: int, count: int) -> int:
        """Take that many numbers, and return the last. The caller owes one `end_replay`."""
        words = self._words
        with self._lock:
            last = words[lane.word] = words[lane.word] + count
            words[lane.word + 1] += count
            steps = words[layout.OPTIMIZER_STEPS]
            self.ring.write_event(layout.REPLAY_START, lane.id, last, monotonic_ns(), part, steps, 0)
        return last

    def end_replay(self, kind: int, lane: Lane, last: int, count: int) -> None:
        with self._lock:
            self._words[lane.word + 1] -= count
            self.ring.write_event(kind, lane.id, last, monotonic_ns(), 0, 0, layout.COARSE)

    def timed(self, lane: int, sequence: int, nanoseconds: int, weight: int, flags: int) -> None:
        with self._lock:
            if lane in self._lanes:
                self.ring.write_event(
                    layout.TIMED, lane, sequence, monotonic_ns(), weight, nanoseconds, flags
                )

    def issued(self, lane: Lane) -> None:
        lane.issuing -= 1  # no other thread runs in the middle of this

    def note(self, kind: int, lane: Lane, sequence: int, detail: int, flags: int) -> None:
        """An event that neither starts nor ends its operation."""
        with self._lock:
            self.ring.write_event(kind, lane.id, sequence, monotonic_ns(), 0, detail, flags)

    def end(
        self,
        kind: int,
        lane: Lane,
        sequence: int,
        backend_sequence: int = 0,
        failure: int = 0,
        flags: int = 0,
    ) -> None:
        with self._lock:
            self._words[lane.word + 1] -= 1
            self.ring.write_event(kind, lane.id, sequence, monotonic_ns(), failure, backend_sequence, flags)

    def fail(self, lane: Lane, sequence: int, backend_sequence: int, code: FailureCode, text: str) -> None:
        fields = {"code": int(code), "text": printable(text, MAX_TEXT_CHARS)}
        self.end(layout.FAILED, lane, sequence, backend_sequence, self.define("failure", fields))

    def refuse(self, lane: Lane, sequence: int) -> None:
        with self._lock:
            self.give_back(lane, sequence)
            self.end(layout.REFUSED, lane, sequence)

    def give_back(self, lane: Lane, sequence: int) -> None:
        """Let the lane's next operation take this number again."""
        if self._words[lane.word] == sequence:
            self._words[lane.word] = sequence - 1
        else:
            raise RuntimeError(COUNT_IS_OFF)

    def forget_signatures(self) -> None:
        self.generation += 1
        self.signature_ids.clear()
        self._paths.clear()

    def define(self, kind: str, fields: dict[str, Any]) -> int:
        definitions = self.ring.definitions
        with self._lock:
            self._forget_signatures_if_due()
            number = self._next_id()
            line = definitions.encode(kind, {"id": number, **fields})
            if len(line) > definitions.max_line:
                return 0  # the sidecar reads this as "not known"
            self._append_definition(line)
            return number

    def _next_id(self) -> int:
        self._last_id = self._last_id % 0xFFFF_FFFF + 1
        return self._last_id

    def _append_definition(self, line: bytes) -> None:
        self.ring.definitions.append(line)

    def _forget_signatures_if_due(self) -> None:
        """Forgetting early keeps every signature in use within what the log still holds."""
        definitions = self.ring.definitions
        if definitions.head - self._signatures_since > definitions.capacity // 2:
            self.forget_signatures()
            self._signatures_since = definitions.head
