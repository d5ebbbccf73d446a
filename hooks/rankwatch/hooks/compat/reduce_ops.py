"""Reads a call's reduce op. On torch 2.6 the dispatcher's argument does not show it, so Python's is noted."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.compat.patches import Function, Patches

_this_thread = threading.local()


def reader() -> Callable[[Any], int | None]:
    """What it returns gives None for a call from C++ on an old torch."""
    if torch_internals.boxed_reduce_op_is_readable():
        return torch_internals.boxed_reduce_op
    return lambda _: getattr(_this_thread, "reduce_op", None)


def attach(patches: Patches) -> None:
    if not torch_internals.boxed_reduce_op_is_readable():
        for name in torch_internals.REDUCING_METHODS:
            patches.wrap(dist.ProcessGroup, name, _noting)


def _noting(original: Function) -> Function:
    @torch_internals.never_inline
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        chosen = getattr(kwargs.get("opts", args[-1]), "reduceOp", None)
        _this_thread.reduce_op = None if chosen is None else int(chosen.op)
        try:
            return original(*args, **kwargs)
        finally:
            _this_thread.reduce_op = None

    return method
