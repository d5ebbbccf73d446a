"""Wraps what a device backend does past the dispatcher: coalescing, graph capture and abort."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.hooks import torch_internals
from rankwatch.hooks.patches import Function, Patches
from rankwatch.hooks.run import Run
from rankwatch.hooks.warn import optional_feature

Contained = Callable[..., None]


class DeviceCalls:
    def __init__(self, current_run: Callable[[], Run | None], contained: Contained) -> None:
        self._current_run = current_run
        self._contained = contained

    def attach(self, patches: Patches) -> bool:
        """False if some of it cannot be seen. A Work from there would look pending for ever."""
        with optional_feature("aborts of a group"):
            for owner in torch_internals.classes_with_abort():
                patches.wrap(owner, "abort", self._abort)
        with optional_feature("the ends of NCCL operations"):
            patches.wrap(dist.ProcessGroup, torch_internals.START_COALESCING, self._start_coalescing)
            patches.wrap(dist.ProcessGroup, torch_internals.END_COALESCING, self._end_coalescing)
            patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
            patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
            return True
        return False

    def _tell(self, news: Callable[[Run], None]) -> None:
        if run := self._current_run():
            self._contained(news, run)

    def _start_coalescing(self, original: Function) -> Function:
        @torch_internals.never_inline
        @functools.wraps(original)
        def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(group, *args, **kwargs)
            self._tell(lambda run: run.begin_batch(group, *args, *kwargs.values()))
            return result

        return start_coalescing

    def _end_coalescing(self, original: Function) -> Function:
        @torch_internals.never_inline
        @functools.wraps(original)
        def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                work = original(group, *args, **kwargs)
            except BaseException as error:
                self._tell(operator.methodcaller("end_batch", group, None, error))
                raise
            self._tell(lambda run: run.end_batch(group, work, None))
            return work

        return end_coalescing

    def _capture_begin(self, original: Function) -> Function:
        @functools.wraps(original)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._tell(lambda run: run.set_capturing(True))
            return result

        return capture_begin

    def _capture_end(self, original: Function) -> Function:
        @functools.wraps(original)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            self._tell(lambda run: run.set_capturing(False))
            return original(*args, **kwargs)

        return capture_end

    def _abort(self, original: Function) -> Function:
        @functools.wraps(original)
        def abort(aborted: Any, *args: Any, **kwargs: Any) -> Any:
            # Before the call, after which the watchdog takes the cancelled kernels for finished ones.
            self._tell(lambda run: run.abort(aborted))
            return original(aborted, *args, **kwargs)

        return abort
