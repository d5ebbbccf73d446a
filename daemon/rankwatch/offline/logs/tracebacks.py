"""Python's tracebacks, line by line, and whether an error says anything against its rank."""

from __future__ import annotations

import re
from collections import deque

from rankwatch.common import frames
from rankwatch.common.failures import FailureCode, classify_exception, is_contained_error, without_boilerplate
from rankwatch.common.limits import MAX_FRAMES_PER_THREAD, MAX_NAME_CHARS, MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.diagnosis.model.snapshot import Frame
from rankwatch.offline.logs import patterns
from rankwatch.offline.logs.records import Error

_MAX_MESSAGE_LINES = 8
_IN_C10D = re.compile(r"torch/distributed/(distributed_c10d|c10d_logger|rendezvous|_functional_coll)")
_OF_A_BACKEND = re.compile(r"^\[|^$|gloo|nccl|c10d", re.IGNORECASE)


def make_frame(file: str, line: str, function: str) -> Frame:
    file = printable(file, MAX_TEXT_CHARS)
    is_library = frames.package_of(file) != ""
    return Frame(file, frames.short_file(file, ()), int(line), function[:MAX_NAME_CHARS], "", is_library)


def call_sites(stack: tuple[Frame, ...] | list[Frame]) -> list[str]:
    """The user's, innermost first."""
    own = frames.are_own([frame.file for frame in stack])
    kept = (frame for frame, is_own in zip(stack, own, strict=True) if is_own)
    return [frames.call_site(frame.short_file, frame.line, frame.function) for frame in kept]


def code_of(type_name: str, text: str, stack: tuple[Frame, ...] = ()) -> FailureCode:
    in_c10d = bool(stack and _IN_C10D.search(stack[0].file))
    if type_name.startswith("CheckpointException") or is_contained_error(text):
        return FailureCode.REMOTE
    code = classify_exception(type_name, text, in_c10d)
    # The words that would show a lost peer may have been cut off, or be new.
    from_a_backend = type_name == "RuntimeError" and (in_c10d or _OF_A_BACKEND.search(text))
    if code is FailureCode.OTHER and (from_a_backend or type_name.startswith("Dist")):
        return FailureCode.COMMUNICATION
    return code


class Traceback:
    def __init__(self) -> None:
        self._frames: deque[Frame] = deque(maxlen=MAX_FRAMES_PER_THREAD)
        self._type = ""
        self._message: list[str] = []

    def add(self, line: str) -> bool:
        """`line` is without its prefixes. Returns whether more may follow."""
        if self._type:
            if not line.strip() or line.startswith(("Exception raised from", "During handling", "The above")):
                return False
            self._message.append(line)
            return len(self._message) < _MAX_MESSAGE_LINES
        if frame := patterns.PYTHON_FRAME.match(line):
            self._frames.appendleft(make_frame(*frame.groups()))
        elif (found := patterns.EXCEPTION.match(line.rstrip())) and (
            patterns.EXCEPTION_NAME.search(found[1]) or (self._frames and found[2])
        ):
            self._type, self._message = found[1][:MAX_NAME_CHARS], [found[2] or ""]
        return True

    @property
    def is_complete(self) -> bool:
        return bool(self._type)

    @property
    def is_the_launchers(self) -> bool:
        return self._type == "ChildFailedError" or any(
            frame.file.endswith(("torch/distributed/run.py", "torch/distributed/launcher/api.py"))
            for frame in self._frames
        )

    def error(self) -> Error:
        stack, text = tuple(self._frames), "\n".join(self._message)[:MAX_TEXT_CHARS]
        return Error(self._type, without_boilerplate(text), code_of(self._type, text, stack), stack)
