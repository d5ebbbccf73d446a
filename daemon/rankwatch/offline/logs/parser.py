"""Reads one file's lines into attempts. It cuts wherever a new one may begin; `attempts.py` joins again."""

from __future__ import annotations

import dataclasses
import re
from collections import deque

from rankwatch.common.failures import FailureCode, classify
from rankwatch.common.limits import MAX_FRAMES_PER_THREAD, MAX_NAME_CHARS, MAX_TEXT_CHARS, MAX_WORLD_SIZE
from rankwatch.diagnosis.model.snapshot import Frame
from rankwatch.offline.logs import patterns
from rankwatch.offline.logs.records import Attempt, Error, Exit, GroupName, RankLog, Status, Timeout
from rankwatch.offline.logs.tracebacks import Traceback, code_of, make_frame

MAX_ATTEMPTS = 64
MAX_REMARKS = 4
MAX_GROUPS = 16  # of one rank
MAX_OPEN_BLOCKS = 4_096
# How many lines of others may come between two of a stack, a traceback or the table.
MAX_GAP_LINES = 200

# An operation that began this long after a failure is another attempt's.
_RESTART_SECONDS = 2.0
# Ranks hear of a timeout, and are ended, within this time.
_TEARDOWN_SECONDS = 600.0
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d{1,15}) ?ms")


class LogParser:
    def __init__(self, file: str) -> None:
        self._file = file
        self._attempts = deque([Attempt(file)], maxlen=MAX_ATTEMPTS)
        self._lines_left = 0
        self._first_failures: set[tuple[int, str]] = set()  # the pid and local rank that each launcher names
        self._before_failure: set[int] = set()  # the ranks that had been heard by then
        self._failure: tuple[int, float | None] | None = None  # the pid that the launcher names, and when
        # By a rank, or else by the prefix that a scheduler gave the line.
        self._tracebacks: dict[int | str, Traceback] = {}
        self._stacks: dict[str, list[Frame]] = {}
        self._rows: dict[str, dict[str, str]] = {}
        self._owners: dict[str, int] = {}  # of tracebacks in the table

    @property
    def wants_next_line(self) -> bool:
        return self._lines_left > 0

    @property
    def _attempt(self) -> Attempt:
        return self._attempts[-1]

    def finish(self) -> list[Attempt]:
        self._close_tracebacks()
        return list(self._attempts)

    def feed(self, line: str) -> None:
        self._lines_left -= 1
        line = patterns.COLOUR.sub("", line).lstrip("\ufeff\ufffd")
        prefix, *messages = patterns.MESSAGE_START.split(line)
        if prefix:
            self._read(prefix, "", None, bool(messages))
        for message in messages:
            if not (tag := patterns.RANK.match(message)):
                self._read(message, prefix, None, False)
            elif int(tag[1]) < MAX_WORLD_SIZE:
                self._read(message[tag.end() :].removeprefix(" "), prefix, int(tag[1]), False)
        if self._lines_left <= 0 and (self._tracebacks or self._stacks):
            self._close_tracebacks()
            self._stacks.clear()

    def _follow(self) -> None:
        self._lines_left = MAX_GAP_LINES

    def _read(self, message: str, prefix: str, rank: int | None, is_prefix: bool) -> None:
        if "Rank " in message:
            self._read_watchdog(message, rank)
        if patterns.STACK in message:
            self._open_stack(_source(prefix), rank)
        elif "[TC]" in message:
            self._read_nccl2(message, rank)
        elif frame := "#" in message and patterns.STACK_FRAME.search(message):
            self._add_frame(_source(prefix + message[: frame.start()]), frame)
        elif rank is None and (self._read_launcher(message) or self._read_table(message)):
            pass
        elif not is_prefix and not patterns.CPP_LINE.match(message):
            self._read_python(message, rank)
        self._read_remark(message)

    # Attempts

    def _cut(self, is_restart: bool = False) -> None:
        self._close_tracebacks()
        if self._attempt.shows_trouble:
            self._attempt.is_restarted = is_restart
            self._attempts.append(Attempt(self._file))
        else:
            self._attempt.unowned_errors.clear()
        self._failure = None

    def _rank(self, number: int, at: float | None = None, waited: float = 0.0) -> RankLog:
        """For a rank's own line, which shows that it was running then."""
        attempt, known = self._attempt, self._attempt.ranks.get(number)
        failed_at = self._failure[1] if self._failure else None
        if known and known.exit and (at is None or failed_at is None or at > failed_at + _RESTART_SECONDS):
            self._cut()
        elif (
            at is not None
            and attempt.last_at is not None
            and at - waited
            > (failed_at + _RESTART_SECONDS if failed_at and waited else attempt.last_at + _TEARDOWN_SECONDS)
        ):
            self._cut(is_restart=not attempt.has_table)
        self._attempt.note_time(at, waited)
        log = self._attempt.ranks.setdefault(number, RankLog(self._file))
        log.last_at = at or log.last_at
        return log

    # The watchdogs

    def _read_watchdog(self, message: str, rank: int | None) -> None:
        group, place = patterns.group_in(message) or (None, 0)
        if group and group.description == "default_pg":
            rank = place  # surer than a prefix, which may be that of a line that was cut short
        timeout = patterns.TIMEOUT.search(message)
        is_repeat = "terminated with exception" in message or "what():" in message
        is_guessed = rank is None
        if rank is None and timeout and not group and not is_repeat:
            rank = int(timeout["place"])
        if rank is None or rank >= MAX_WORLD_SIZE:
            return
        if timeout:
            self._add_timeout(rank, group, timeout, None if is_repeat else patterns.time_in(message))
            self._attempt.ranks[rank].is_guessed = is_guessed
        elif group and "periodically" not in message and (status := patterns.STATUS.search(message)):
            self._add_status(rank, group, place, status, message)
        elif (ended := patterns.WATCHDOG_ENDED.search(message)) and "Watchdog" not in message:
            code = code_of("DistBackendError", ended[1])
            if rank not in self._attempt.ranks or not self._attempt.ranks[rank].timeouts:
                self._add_error(rank, Error("DistBackendError", ended[1][:MAX_TEXT_CHARS], code, in_cpp=True))

    def _add_timeout(
        self, rank: int, group: GroupName | None, found: re.Match[str], at: float | None
    ) -> None:
        ran = int(found["ran"] or found["limit"]) / 1000
        sizes = int(found["in"] or 0), int(found["out"] or 0)
        timeout = Timeout(
            group,
            int(found["place"]),
            int(found["sequence"]),
            found["op"],
            *sizes,
            int(found["limit"]) / 1000,
            None if at is None else at - ran,
        )
        known = self._attempt.ranks.get(rank)
        if known and _has_gone_on(known, timeout):
            self._cut(is_restart=True)
        elif known and (same := next((each for each in known.timeouts if _is_same(each, timeout)), None)):
            same.group = same.group or group
            return
        log = self._rank(rank, at, ran)
        self._attempt.timed_out_at = self._attempt.timed_out_at or at or 0.0
        if len(log.timeouts) < MAX_GROUPS:
            log.timeouts.append(timeout)

    def _add_status(
        self, rank: int, group: GroupName, place: int, found: re.Match[str], message: str
    ) -> None:
        failed = patterns.FAILED_WORK.search(message)
        if not failed and not found[3]:  # the last number may be cut short
            return
        log = self._rank(rank, patterns.time_in(message))
        # Older versions leave the last completed number uninitialised until there is one.
        enqueued, completed = (int(each) if 0 <= int(each) < 2**48 else 0 for each in found.groups()[:2])
        if failed:
            completed = max(int(failed[1]) - 1, 0)
            for timeout in log.timeouts:
                if (timeout.sequence, timeout.place) == (int(failed[1]), place):
                    timeout.group = timeout.group or group
        if len(log.statuses) < MAX_GROUPS:
            log.statuses[group] = Status(place, enqueued, completed if completed <= enqueued else 0)
        if signalling := patterns.SIGNALLING_RANK.search(message):
            self._grow(int(signalling[1]) + 1)

    def _grow(self, size: int) -> None:
        if size <= MAX_WORLD_SIZE:
            self._attempt.least_world_size = max(self._attempt.least_world_size, size)

    def _read_nccl2(self, message: str, rank: int | None) -> None:
        timeout = patterns.NCCL2_TIMEOUT.search(message)
        if not (found := timeout or patterns.NCCL2_ABORT.search(message)):
            return
        rank = int(found[1]) if rank is None and found[2] == "0" else rank
        if rank is None or rank >= MAX_WORLD_SIZE:
            return
        at, text = patterns.time_in(message), found[3][:MAX_TEXT_CHARS]
        if timeout or rank not in self._attempt.ranks:
            self._rank(rank, at, int(timeout[4]) / 1000 if timeout else 0)
            code = FailureCode.TIMEOUT if timeout or "timeout" in text else FailureCode.COMMUNICATION
            self._add_error(rank, Error("NCCL2", text, code, in_cpp=True))

    def _open_stack(self, source: str, rank: int | None) -> None:
        log = None if rank is None else self._attempt.ranks.get(rank)
        # Of two headings in a row, nothing tells whose frames come first.
        is_ambiguous = self._stacks.pop(source, None) == []
        for earlier in [each for each in self._stacks if each.startswith(source) or source.startswith(each)]:
            is_ambiguous |= self._stacks.pop(earlier) == []
        if len(self._stacks) < MAX_OPEN_BLOCKS and not is_ambiguous:
            is_wanted = log and log.timeouts and not log.timeouts[-1].frames
            self._stacks[source] = log.timeouts[-1].frames if log and is_wanted else []
        self._follow()

    def _add_frame(self, source: str, found: re.Match[str]) -> None:
        if source not in self._stacks:  # the heading may have come after other output on its line
            source = next((each for each in reversed(self._stacks) if each.startswith(source)), source)
        stack, index = self._stacks.get(source), int(found[1])
        if stack is None or index >= MAX_FRAMES_PER_THREAD:
            return
        if index == len(stack):
            stack.append(make_frame(found[3], found[4], found[2]))
            self._follow()
        else:  # lines are lost, or another rank's are among them
            self._stacks.pop(source).clear()

    # Python

    def _read_python(self, message: str, rank: int | None) -> None:
        if (start := message.find(patterns.TRACEBACK)) >= 0:
            self._open_traceback(_source(message[:start]) if rank is None else rank)
        elif rank is not None:
            self._continue(rank, message)
        elif self._tracebacks:
            line = patterns.COLLECTOR_TIME.sub("", message)
            sources = (key for key in self._tracebacks if isinstance(key, str) and line.startswith(key))
            if (source := max(sources, key=len, default=None)) is not None:
                self._continue(source, line[len(source) :])

    def _open_traceback(self, key: int | str) -> None:
        self._close_traceback(key)
        if len(self._tracebacks) < MAX_OPEN_BLOCKS:
            self._tracebacks[key] = Traceback()
            self._follow()

    def _continue(self, key: int | str, line: str) -> None:
        if traceback := self._tracebacks.get(key):
            self._follow()
            if not traceback.add(line) or (isinstance(key, str) and traceback.is_complete):
                self._close_traceback(key)
            if isinstance(key, str) and not line.startswith(" "):  # anybody may have printed it
                self._close_traceback(key)

    def _close_tracebacks(self) -> None:
        for key in list(self._tracebacks):
            self._close_traceback(key)

    def _close_traceback(self, key: int | str) -> None:
        traceback = self._tracebacks.pop(key, None)
        rank = key if isinstance(key, int) else self._owners.pop(key, None)
        if traceback is None or not traceback.is_complete or traceback.is_the_launchers:
            return
        if rank is None:
            errors = self._attempt.unowned_errors
            errors[:] = [*errors[1 - MAX_REMARKS :], traceback.error()]
        elif isinstance(key, int):
            self._rank(rank)
            self._add_error(rank, traceback.error())
        elif rank in self._attempt.ranks and not self._attempt.ranks[rank].error:
            self._add_error(rank, traceback.error())

    def _add_error(self, rank: int, error: Error) -> None:
        attempt = self._attempt
        log = attempt.ranks.setdefault(rank, RankLog(self._file))
        if log.error and log.error != error and self._failure and not attempt.has_table:
            self._cut(is_restart=True)
            attempt, log = self._attempt, self._rank(rank)
        # In a chain, the last says most, unless communication began it or failed while it was handled.
        if log.error and (log.error.code.comes_from_elsewhere or error.code.comes_from_elsewhere):
            return
        log.error = dataclasses.replace(
            error, after_timeout=attempt.timed_out_at is not None, after_cancellation=attempt.is_cancelled
        )

    # Launchers

    def _read_launcher(self, message: str) -> bool:
        if patterns.LAUNCH in message or patterns.RESTART in message:
            self._cut(is_restart=patterns.RESTART in message)
        elif patterns.CANCELLED.search(message):
            self._close_tracebacks()
            self._attempt.is_cancelled = True
            self._attempt.note_time(patterns.time_in(message))
        elif failed := patterns.LAUNCHER_FAILED.search(message):
            self._add_failure(int(failed[2]), message)
            if len(self._first_failures) < MAX_OPEN_BLOCKS:
                self._first_failures.add((int(failed[2]), failed[1]))
        else:
            return False
        return True

    def _add_failure(self, pid: int, message: str) -> None:
        self._close_tracebacks()
        found, at = patterns.LAUNCHER_PID.search(message), patterns.time_in(message)
        launcher, attempt = int(found[1]) if found else 0, self._attempt
        # A torchrun that restarts its workers prints no table, and by default nothing else either.
        if found and attempt.launcher == launcher and not attempt.has_table and self._failure:
            self._split_at_the_last_failure()
        self._attempt.launcher, self._failure = launcher, (pid, at)
        self._before_failure = set(self._attempt.ranks)
        errors = (each.error.text for each in self._attempt.ranks.values() if each.error)
        waited = next((int(each[1]) for each in map(_GLOO_TIMEOUT.search, errors) if each), 0)
        self._attempt.note_time(at, waited / 1000)
        self._follow()

    def _split_at_the_last_failure(self) -> None:
        earlier = self._attempt
        self._cut(is_restart=True)
        self._attempt.unowned_errors = earlier.unowned_errors[-1:]
        for number in earlier.ranks.keys() - self._before_failure:
            log = self._attempt.ranks[number] = earlier.ranks.pop(number)
            log.error = log.error and dataclasses.replace(log.error, after_timeout=False)

    def _read_table(self, message: str) -> bool:
        if (start := message.find(patterns.TABLE_ROOT)) >= 0:
            row = self._row(message[:start])
            row.clear()
            row["root"] = "yes"
            return True
        if not (found := patterns.TABLE_FIELD.search(message)):
            return False
        row, (name, value) = self._row(message[: found.start()].removesuffix("  ")), found.groups()
        if name == "rank" and (rank := patterns.TABLE_RANK.match(value)):
            self._close_tracebacks()
            if "rank" in row:  # lines are lost, so the host is another row's
                row.pop("host", None)
            row["rank"], row["local_rank"] = rank.groups()
        elif name == "exitcode" and "rank" in row and (status := patterns.TABLE_EXIT.match(value)):
            self._add_exit(row, int(status[1]), int(status[2]))
        elif name == "traceback" and patterns.TRACEBACK in value and "ended" in row:
            source = _source(message[: found.start()])
            self._open_traceback(source)
            if source in self._tracebacks:
                self._owners[source] = int(row.pop("ended"))
        elif name == "host":
            row.pop("rank", None)
            row["host"] = value.strip().partition(" ")[0][:MAX_NAME_CHARS]
        else:
            return False
        self._follow()
        return True

    def _row(self, prefix: str) -> dict[str, str]:
        if len(self._rows) >= MAX_OPEN_BLOCKS:
            self._rows.clear()
        self._follow()
        return self._rows.setdefault(_source(prefix).strip(), {})

    def _add_exit(self, row: dict[str, str], status: int, pid: int) -> None:
        number, is_first = int(row.pop("rank")), bool(row.pop("root", "")) and "host" in row
        local_ranks = {local_rank for failed, local_rank in self._first_failures if failed == pid}
        # Where lines are lost, one rank's number may stand above another's exit.
        if number >= MAX_WORLD_SIZE or (is_first and local_ranks and row["local_rank"] not in local_ranks):
            return
        is_first = is_first or (row["local_rank"] in local_ranks and len(self._first_failures) == 1)
        known = self._attempt.ranks.get(number)
        if known and known.exit and known.exit.pid != pid:
            self._cut(is_restart=True)
        log, at = (
            self._attempt.ranks.setdefault(number, RankLog(self._file)),
            self._failure and self._failure[1],
        )
        is_first = is_first and not self._attempt.is_cancelled
        log.exit, row["ended"] = Exit(status, pid, row.pop("host", ""), is_first, at), str(number)
        self._attempt.has_table = True

    def _read_remark(self, message: str) -> None:
        remark = None
        if size := "Init COMPLETE" in message and patterns.NCCL_SIZE.search(message):
            self._grow(int(size[1]))
        elif "NCCL WARN" in message and classify(message[:MAX_TEXT_CHARS]) is not FailureCode.OTHER:
            remark = patterns.NCCL_WARNING.search(message[:MAX_TEXT_CHARS])
        elif ": error: " in message:
            remark = patterns.SLURM_REMARK.search(message[:MAX_TEXT_CHARS])
        if remark and len(self._attempt.remarks) < MAX_REMARKS:
            self._attempt.remarks.append(remark[0].strip())


def _source(prefix: str) -> str:
    return patterns.COLLECTOR_TIME.sub("", prefix[-MAX_TEXT_CHARS:])


def _is_same(known: Timeout, new: Timeout) -> bool:
    in_one_group = known.group is None or new.group is None or known.group.name == new.group.name
    return in_one_group and dataclasses.replace(new, group=known.group) == known


def _has_gone_on(log: RankLog, timeout: Timeout) -> bool:
    """The operation began after the rank had given up on another, which ends a process."""
    if timeout.began_at is None:
        return False
    return any(each.began_at and timeout.began_at >= each.began_at + each.seconds for each in log.timeouts)
