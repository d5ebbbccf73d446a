"""Wraps the calls that bypass the dispatcher: coalescing, graphs, splitting, shutdown and abort."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from rankwatch.hooks.backends.communicators import Creation
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.compat.patches import Function, Patches
from rankwatch.hooks.process.warn import optional_feature
from rankwatch.hooks.taps.caller_frame import forwarder
from rankwatch.hooks.taps.run import TrainerRun

Contained = Callable[..., None]
# Is given what the call returned, and what it raised.
After = Callable[[Any, BaseException | None], None]
# Is given the run and the call's arguments.
Before = Callable[..., After | None]
# Is given a method's purpose, the method and its wrapper. Returns what is to stand in their place.
Shortcut = Callable[[str, Function, Function], Function]

_SHRINK_ABORT = 1


class DeviceCalls:
    def __init__(self, current_run: Callable[[], TrainerRun | None], contained: Contained) -> None:
        self._current_run = current_run
        self._contained = contained

    def attach(self, patches: Patches, shortcut: Shortcut) -> bool:
        """False if some of it cannot be seen. A Work from there would look pending for ever."""

        def wrap(places: Sequence[tuple[object, str]], before: Before) -> None:
            for owner, name in places:
                patches.wrap(owner, name, functools.partial(self.around, before))

        def wrap_frequent(owner: object, name: str, purpose: str, before: Before) -> None:
            patches.wrap(
                owner, name, lambda original: shortcut(purpose, original, self.around(before, original))
            )

        with optional_feature("aborts of a group"):
            wrap(torch_internals.backend_methods("abort"), _abort)
        with optional_feature("waits in split_group and shrink_group"):
            wrap(torch_internals.split_entries(), _split)
            wrap(torch_internals.backend_methods("shrink"), _shrink)
        with optional_feature("the ends of NCCL operations"):
            wrap(torch_internals.backend_methods(*torch_internals.SHUTDOWN_METHODS), _shut_down)
            wrap_frequent(
                dist.ProcessGroup, torch_internals.START_COALESCING, "start_coalescing", _start_coalescing
            )
            wrap_frequent(
                dist.ProcessGroup, torch_internals.END_COALESCING, "end_coalescing", _end_coalescing
            )
            for graph in torch_internals.graph_classes():
                wrap([(graph, "capture_begin")], _capture_begin)
                wrap([(graph, "capture_end")], _capture_end)
                wrap_frequent(graph, "replay", "replay", _replay)
            return True
        return False

    def around(self, before: Before, original: Function) -> Function:
        @torch_internals.never_inline
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            afters: list[After | None] = []
            if run := self._current_run():
                self._contained(lambda: afters.append(before(run, *args, **kwargs)))
            if not afters or afters[0] is None:
                return original(*args, **kwargs)
            launches_batch = before is _end_coalescing  # whose stack torch prints at a timeout
            try:
                if launches_batch:
                    forward = forwarder(sys._getframe().f_back, torch_internals.END_COALESCING)
                    result = torch_internals.hide_from_dynamo(forward)(original, *args, **kwargs)
                else:
                    result = original(*args, **kwargs)
            except BaseException as error:
                if launches_batch and (traceback := error.__traceback__) and traceback.tb_next:
                    traceback.tb_next = traceback.tb_next.tb_next  # the caller is not to show twice
                self._contained(afters[0], None, error)
                raise
            self._contained(afters[0], result, None)
            return result

        return wrapper


def functional_batch(run: TrainerRun, _keys: Any, *args: Any, **kwargs: Any) -> After | None:
    """`batch_p2p_ops` coalesces in C++, and keeps the Work of the batch to itself."""
    *_, tensors, name = *args, *kwargs.values()
    if not tensors or tensors[0].is_meta:
        return None
    group = torch_internals.resolve_group(name)
    run.begin_batch(group, tensors[0].device)
    return lambda _, error: run.end_batch(group, None, error)


def _start_coalescing(run: TrainerRun, group: Any, *args: Any, **kwargs: Any) -> After:
    return lambda _, error: None if error else run.begin_batch(group, *args, *kwargs.values())


def _end_coalescing(run: TrainerRun, group: Any, *_: Any, **__: Any) -> After:
    run.launch_batch(group)
    return functools.partial(run.end_batch, group)


def _capture_begin(run: TrainerRun, graph: Any, *_: Any, **__: Any) -> After:
    """Before the call, so that the observer has stopped asking by the time that it begins."""
    run.begin_capture(graph)
    return lambda _, error: run.end_capture() if error else None


def _capture_end(run: TrainerRun, *_: Any, **__: Any) -> After:
    return lambda *_: run.end_capture()


def _replay(run: TrainerRun, native: Any, *_: Any, **__: Any) -> After | None:
    if (graph := run.graphs.to_replay(native)) is None:
        return None
    if (replay := run.begin_replay(native, graph)) is None:
        return None
    return lambda _, error: run.in_flight.replays.after_launch(replay, error is None)


def _abort(run: TrainerRun, aborted: Any, *_: Any, **__: Any) -> None:
    """Before the call, after which the watchdog takes the cancelled kernels for finished ones."""
    run.abort(aborted)


def _shut_down(run: TrainerRun, native: Any, *_: Any, **__: Any) -> After:
    backends = [each for each in run.groups.backends_of(native) if each.completion.runs_on_device]
    lanes = {lane for backend in backends for lane in backend.lane_ids()}
    run.in_flight.begin_drain(lanes)
    return lambda _, error: run.in_flight.end_drain(
        lanes, finished=error is None and not any(each.completion.has_failed() for each in backends)
    )


def _split(run: TrainerRun, parent_pg: Any = None, *_: Any, **__: Any) -> After | None:
    parent = run.groups.find(parent_pg or dist.group.WORLD)
    if parent is None or not any(each.completion.runs_on_device for each in parent.backends.values()):
        return None  # on Gloo, only those who join the same part wait for each other
    return _making(run, run.creations.start_split(parent))


def _shrink(
    run: TrainerRun, native: Any, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, *_: Any, **__: Any
) -> After | None:
    if shrink_flags & _SHRINK_ABORT:
        run.abort(native)
    group = run.groups.group_of(native)
    return _making(run, run.creations.start_shrink(group, group.without(ranks_to_exclude))) if group else None


def _making(run: TrainerRun, creation: Creation | None) -> After:
    def after(_: Any, error: BaseException | None) -> None:
        STATUS_DUMP.resume()
        if creation:
            run.creations.end(creation, error)

    STATUS_DUMP.suspend()
    return after
