"""Calls a backend from a frame that stands for the tap's caller.

Flight Recorder keeps the Python stack of each NCCL call, and torch prints it at a timeout. Its first line
must be the call, or the hang would seem to be in the tap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

MAX_CALLERS = 1_024

_FORWARD: CodeType = (lambda function, *args, **kwargs: function(*args, **kwargs)).__code__


def forwarder(caller: FrameType | None, op_name: str) -> Callable[..., Any]:
    """Autograd's threads call from C++, with no frame."""
    if caller is None:
        return FunctionType(_placed("<torch>", 1, op_name), globals())
    code = caller.f_code
    return FunctionType(_placed(code.co_filename, caller.f_lineno or 1, code.co_name), caller.f_globals)


@functools.lru_cache(MAX_CALLERS)
def _placed(file: str, line: int, function: str) -> CodeType:
    return _FORWARD.replace(co_filename=file, co_firstlineno=line, co_name=function)
