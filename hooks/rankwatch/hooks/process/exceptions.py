"""Describes an exception for the sidecar: its type, text, place and class. Never its variables."""

from __future__ import annotations

import linecache
import signal
import traceback
from collections.abc import Iterator
from types import WrapperDescriptorType
from typing import Any

from rankwatch.common import frames
from rankwatch.common.failures import FailureCode, classify_exception, without_boilerplate
from rankwatch.common.limits import MAX_NAME_CHARS, MAX_TEXT_CHARS, MAX_TRACEBACK_FRAMES
from rankwatch.common.text import printable
from rankwatch.hooks.process.origins import short_file, site_name

_MAX_CHAIN = 8
_PLAIN_TYPES = (str, bytes, int, float, bool, type(None))


def leaving_fields(error: BaseException | None, rank: int) -> dict[str, Any]:
    """The exception's fields of the Leaving message."""
    # `sys.exit(1)` in an except block, as in torch.multiprocessing.spawn, stands for what it caught.
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if error is None:
        return {}
    codes = [_code(link, rank) for link in _chain(error)]
    error = _own_checkpoint_error(error, rank) or error
    return {
        "exception": {**exception_fields(error, _text(error)), "frames": _traceback(error)},
        "code": int(next((code for code in codes if code.comes_from_elsewhere), codes[0])),
    }


def exception_fields(error: BaseException, text: str) -> dict[str, str]:
    """The fields of the RaisedException message."""
    return {
        "type": printable(type(error).__name__, MAX_NAME_CHARS),
        "text": printable(without_boilerplate(text), MAX_TEXT_CHARS),
        "call_site": _user_call_site(error),
    }


def inert_text(error: BaseException) -> str:
    """Runs none of the job's code, which may take a lock or print a tensor and so wait for a GPU."""
    arguments = BaseException.args.__get__(error)  # type: ignore[attr-defined]
    plain = [each for each in arguments if type(each) in _PLAIN_TYPES]
    if len(plain) == len(arguments) and isinstance(type(error).__str__, WrapperDescriptorType):
        return _text(error)
    return ", ".join(map(str, plain))


def raised_by_signal_handler(error: BaseException) -> bool:
    """A handler can run, and raise, in the middle of our code. That exception is the job's to catch."""
    if not isinstance(error, Exception):
        return True
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions: list[Any] = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {getattr(f, "__code__", None) or getattr(f.__call__, "__code__", None) for f in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _passed_frames(error: BaseException) -> list[tuple[tuple[str, int, str], bool]]:
    """Innermost first, each with whether it is the user's own."""
    passed = reversed(list(traceback.walk_tb(error.__traceback__)))
    sites = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in passed]
    sites = [site for site in sites if "/rankwatch/hooks/" not in site[0]]
    return list(zip(sites, frames.are_own([file for file, _, _ in sites]), strict=True))


def _user_call_site(error: BaseException) -> str:
    return next((site_name(*site) for site, is_own in _passed_frames(error) if is_own), "")


def _traceback(error: BaseException) -> list[dict[str, Any]]:
    """The fields of Frame messages. Of a long one, the innermost frames and the user's are kept."""
    passed = _passed_frames(error)
    inner = MAX_TRACEBACK_FRAMES // 2
    kept = passed[:inner] + [
        each for each in passed[inner:] if each[1] or len(passed) <= MAX_TRACEBACK_FRAMES
    ]
    return [
        {
            "file": printable(file[-MAX_NAME_CHARS:], MAX_NAME_CHARS),
            "short_file": printable(short_file(file), MAX_NAME_CHARS),
            "line": max(line, 0),
            "function": printable(function, MAX_NAME_CHARS),
            "source": printable(linecache.getline(file, line).strip(), MAX_NAME_CHARS),
            "library": not is_own,
        }
        for (file, line, function), is_own in kept[:MAX_TRACEBACK_FRAMES]
    ]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _code(error: BaseException, rank: int) -> FailureCode:
    if isinstance(error, KeyboardInterrupt):
        return FailureCode.ABORTED
    if type(error).__name__ == "CheckpointException":  # raised on every rank, whichever failed
        return FailureCode.OTHER if _own_checkpoint_error(error, rank) else FailureCode.REMOTE
    return classify_exception(type(error).__name__, _text(error), _passed_through_c10d(error))


def _passed_through_c10d(error: BaseException) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and ("/torch/distributed/" in files[-1] or "/rankwatch/hooks/" in files[-1])


def _own_checkpoint_error(error: BaseException, rank: int) -> BaseException | None:
    failures = getattr(error, "failures", None) if type(error).__name__ == "CheckpointException" else None
    return failures[rank][0] if failures and rank in failures else None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised)"
