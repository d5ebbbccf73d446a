"""Follows a trainer from `init_process_group` to its exit, starting a run for each initialisation."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import itertools
import multiprocessing
import multiprocessing.util
import os
import sys
from collections import Counter
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwatch.common.limits import MAX_WORLD_SIZE
from rankwatch.common.stderr import fill_closed_streams
from rankwatch.hooks import identity
from rankwatch.hooks.backends import nccl
from rankwatch.hooks.backends.communicators import Creation
from rankwatch.hooks.backends.groups import Group
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.compat.patches import Function, Patches
from rankwatch.hooks.discovery import begin_discovery, end_discovery
from rankwatch.hooks.process.exceptions import raised_by_signal_handler
from rankwatch.hooks.process.stop_signals import StopSignals
from rankwatch.hooks.process.warn import optional_feature, warn_once
from rankwatch.hooks.ring.expectations import Block, Expectations
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.hooks.ring.relay_process import make_ring, start_relay
from rankwatch.hooks.taps.native.tap import choose_tap
from rankwatch.hooks.taps.python import Tap
from rankwatch.hooks.taps.run import TrainerRun
from rankwatch.proto.ring import SIGNAL_UNREAD_NS

_MAX_RENDEZVOUS_REMEMBERED = 1_024


class Hooks:
    """Until a process group is made, this holds only a few wrappers: no kernel, thread or file."""

    def __init__(self) -> None:
        self._installed = self._watching = self._switched_on_by_environment = False
        self._patches = Patches()
        self._tap = Tap(self._switch_off)
        self._run: TrainerRun | None = None
        self._signals: StopSignals | None = None
        self._initialisation: Creation | None = None
        self._initialisations: Counter[str] = Counter()
        self._parents_runs: list[TrainerRun] = []
        self._expectations = Expectations()
        self._has_had_a_run = False
        self._finalizer: multiprocessing.util.Finalize[None] | None = None
        os.register_at_fork(after_in_child=self._forget_parent)

    def install(self, switched_on_by_environment: bool) -> None:
        if self._installed:
            return
        self._installed = self._watching = True
        self._switched_on_by_environment = switched_on_by_environment
        with self._contained():
            self._patches.wrap(distributed_c10d, torch_internals.MAKE_GROUP, self._make_group)
            with optional_feature("ranks that wait in init_process_group"):
                self._patches.wrap(distributed_c10d, torch_internals.RENDEZVOUS, self._rendezvous)
            with optional_feature("the destroying of groups"):
                self._patches.wrap(
                    distributed_c10d, torch_internals.FORGET_ALL_GROUPS, self._forget_all_groups
                )
                self._patches.wrap(distributed_c10d, torch_internals.FORGET_GROUP, self._forget_group)
            if hasattr(distributed_c10d, "shrink_group"):
                with optional_feature("shrunk groups"):
                    self._patches.wrap(distributed_c10d, torch_internals.ADOPT_SHRUNK_GROUP, self._shrunk)
            self._patches.wrap(sys, "excepthook", self._excepthook)
            atexit.register(self._at_exit)
            if dist.is_initialized() and dist.get_backend() != "fake":
                self._join(torch_internals.known_groups(), torch_internals.default_store(), False)

    def uninstall(self) -> None:
        self._installed = self._watching = False
        with self._contained():
            atexit.unregister(self._at_exit)
            self._patches.undo()
            self._tap.detach()
            self._retire()
            self._close_signals()

    @property
    def _recorder(self) -> Recorder | None:
        return run.recorder if (run := self._tap.run) else None

    def begin_expected(self, label: object, up_to: object) -> Block | None:
        with self._contained():
            if self._watching:
                return self._expectations.begin(label, up_to, self._recorder)
        return None

    def end_expected(self, block: Block) -> None:
        with self._contained():
            self._expectations.end(block, self._recorder)

    # Wrappers. Each calls what it wraps exactly once, whatever goes wrong in the hooks.

    def _rendezvous(self, original: Function) -> Function:
        @functools.wraps(original)
        def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
            stores = original(url, rank, world_size, **kwargs)
            joint, creation = None, None
            with self._contained():
                place = identity.from_url(url, rank, world_size) if self._watching else None
                if place and not dist.is_initialized():
                    self._announce(*place)
                elif place and (run := self._tap.run):  # for a group that joins other jobs
                    joint = run.groups.define_joint(place[0], None, *place[1:], timeout=0)
                    creation = run.creations.start_joint(joint) if joint else None
            try:
                first = next(stores)
            except BaseException as error:
                self._end_creation(creation or self._initialisation, error, joint)
                raise
            if joint:
                self._end_creation(creation, None, joint)
            return itertools.chain([first], stores)

        return rendezvous

    def _make_group(self, original: Function) -> Function:
        parameters = inspect.signature(original)

        @functools.wraps(original)
        def make_group(*args: Any, **kwargs: Any) -> Any:
            creation, joint = None, None
            members: list[int] = []
            with self._contained():
                call = parameters.bind(*args, **kwargs).arguments if self._watching else {}
                if call and call["backend"] != "fake":
                    joint = self._define_joint(call)
                    creation, members = self._start_creation(call, joint)
            STATUS_DUMP.suspend()
            try:
                made = original(*args, **kwargs)
            except BaseException as error:
                self._end_creation(creation, error, joint)
                raise
            finally:
                STATUS_DUMP.resume()
            with self._contained():
                if creation and self._run and joint:
                    self._run.groups.attach(made[0], joint, watched_from_start=True)
                elif creation and self._run and isinstance(made[0], dist.ProcessGroup):
                    self._run.groups.add(made[0], members, watched_from_start=True)
            self._end_creation(creation, None)
            return made

        return make_group

    def _shrunk(self, original: Function) -> Function:
        @functools.wraps(original)
        def adopt_shrunk_group(info: Any, excluded: Any, *args: Any, **kwargs: Any) -> Any:
            staying: list[int] = []
            with self._contained():
                if self._tap.run and (old := self._tap.run.groups.find(info["process_group"])):
                    staying = old.without(excluded)
            group = original(info, excluded, *args, **kwargs)
            with self._contained():
                if staying and self._tap.run:
                    self._tap.run.groups.add(group, staying, watched_from_start=True)
                elif staying and self._watching:  # it is the default group, whose ranks are numbered anew
                    store = torch_internals.default_store(prefix=f"rankwatch/{group.group_name}")
                    self._join({group: list(range(len(staying)))}, store, watched_from_start=True)
            return group

        return adopt_shrunk_group

    def _forget_group(self, original: Function) -> Function:
        @functools.wraps(original)
        def forget_group(name: str) -> Any:
            with self._contained():
                if run := self._tap.run:
                    run.in_flight.release(run.groups.close_named(name))
                    run.groups.make_room()
            return original(name)

        return forget_group

    def _forget_all_groups(self, original: Function) -> Function:
        @functools.wraps(original)
        def forget_all_groups() -> Any:
            # In a `finally` or `except` block, this is the reason for the teardown.
            being_handled = sys.exc_info()[1]
            with self._contained():
                if run := self._tap.run:
                    self._tap.run = None
                    self._count_initialisation(run.rendezvous.rpartition("|")[0])
                    self._leave(run, "DESTROYED", being_handled)
                    run.release()
            return original()

        return forget_all_groups

    def _excepthook(self, original: Function) -> Function:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> Any:
            if not hasattr(sys, "ps1"):  # an interactive interpreter lives on
                self._raised(error)
            return original(kind, error, traceback)

        return excepthook

    # Beginnings.

    def _begin_run(self, rendezvous: str, rank: int, world_size: int, groups_made: int) -> TrainerRun:
        earlier_rendezvous = self._run.rendezvous if self._run else ""
        self._retire()
        if not self._tap.attached:
            self._tap = choose_tap(self._switch_off)
            self._tap.attach()
        nccl.prepare_environment()
        hello = identity.hello(rendezvous, rank, world_size, self._switched_on_by_environment)
        hello["earlier_rendezvous"] = earlier_rendezvous
        if not self._has_had_a_run:
            hello |= identity.start_times()
        self._has_had_a_run = True
        with fill_closed_streams() as stack:
            self._signals = self._signals or StopSignals()
            self._signals.listen()
            ring, ring_fd = make_ring()
            stack.callback(os.close, ring_fd)
            self._run = self._tap.new_run(ring, hello, groups_made, identity.device_timing_period())
            start_relay(ring_fd, self._signals.read_fd, self._signals.unforwarded_fd)
        self._tap.run = self._run
        self._expectations.tell(self._run.recorder)
        # Its exceptions reach no excepthook, and a fork runs no atexit.
        if multiprocessing.parent_process() and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=100)
        return self._run

    def _numbered(self, address: str, world_size: int) -> str:
        """Tells successive initialisations at one address apart, the same way on every rank."""
        name = identity.rendezvous_name(address, world_size)
        return f"{name}|{self._initialisations[name]}"

    def _count_initialisation(self, name: str) -> None:
        if len(self._initialisations) >= _MAX_RENDEZVOUS_REMEMBERED:
            self._initialisations.clear()
        self._initialisations[name] += 1

    def _announce(self, address: str, rank: int, world_size: int) -> None:
        rendezvous, run = self._numbered(address, world_size), self._run
        if not run or run.initialised or (run.rendezvous, run.rank) != (rendezvous, rank):
            run = self._begin_run(rendezvous, rank, world_size, groups_made=0)
        self._initialisation = run.creations.start_initialisation()

    def _join(self, groups: dict[Any, list[int]], store: Any, watched_from_start: bool) -> None:
        """Begin a run whose default group exists already."""
        address, world_size = identity.store_address(store), dist.get_world_size()
        rendezvous = self._numbered(address, world_size)
        run = self._begin_run(rendezvous, dist.get_rank(), world_size, max(torch_internals.groups_made(), 1))
        for group, members in groups.items():
            run.groups.add(group, members, watched_from_start)
        begin_discovery(run, store)
        end_discovery(run, succeeded=True)

    def _define_joint(self, call: dict[str, Any]) -> Group | None:
        """new_group always names the members. A caller that names none has met them somewhere else."""
        run = self._tap.run
        if not run or not dist.is_initialized() or call["global_ranks_in_group"]:
            return None
        timeout = call["timeout"].total_seconds() if call.get("timeout") else 0
        place, size = call["group_rank"], call["group_size"]
        if not 0 <= place < size <= MAX_WORLD_SIZE:
            return None
        return run.groups.define_joint(str(call["group_name"]), call["store"], place, size, timeout)

    def _start_creation(self, call: dict[str, Any], joint: Group | None) -> tuple[Creation | None, list[int]]:
        if dist.is_initialized() and not call["global_ranks_in_group"]:
            return self._run.creations.start_joint(joint) if self._run and joint else None, []
        if dist.is_initialized():
            members = list(call["global_ranks_in_group"])
            # A group made with use_local_synchronization has a hash for a name, and only members call.
            ordered = call["group_name"].isdigit() and len(call["group_name"]) < 10
            splits_world = torch_internals.splits_default_group(call)
            run = self._tap.run
            return run.creations.start_new_group(members, ordered, splits_world) if run else None, members
        if self._initialisation is None and call["group_size"] > 0:  # the user brought a store
            self._announce(identity.store_address(call["store"]), call["group_rank"], call["group_size"])
        if self._initialisation and self._run:
            begin_discovery(self._run, call["store"])
        return self._initialisation, list(range(call["group_size"]))

    def _end_creation(
        self, creation: Creation | None, error: BaseException | None, temporary: Group | None = None
    ) -> None:
        """`temporary` is a group that has no use after this."""
        initialised, self._initialisation = creation is self._initialisation, None
        with self._contained():
            if creation and self._run:
                self._run.end_creation(creation, error)
                if initialised:
                    end_discovery(self._run, succeeded=error is None)
            if temporary and self._run:
                self._run.groups.close(temporary)

    # Endings.

    def _leave(self, run: TrainerRun, kind: str, error: BaseException | None) -> None:
        # A relay that is starting or starved would date the signal after the leaving that it caused.
        words, now = run.recorder.ring.words, monotonic_ns()
        if self._signals and not words[SIGNAL_UNREAD_NS] and self._signals.has_unread():
            words[SIGNAL_UNREAD_NS] = now
        run.leave(kind, error)

    def _raised(self, error: BaseException) -> None:
        with self._contained():
            if self._run:
                self._leave(self._run, "RAISED", error)

    def _at_exit(self, being_handled: BaseException | None = None) -> None:
        # Set for any uncaught exception, also when the user has replaced our excepthook.
        if (uncaught := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            self._raised(uncaught)
        with self._contained():
            self._tap.run = None
            if self._run:
                self._leave(self._run, "EXITED", being_handled)
                self._run.release()
            if self._signals:
                self._signals.return_wakeup_fd()

    def _at_child_exit(self) -> None:
        self._at_exit(sys.exc_info()[1])

    def _retire(self) -> None:
        run, self._run, self._tap.run, self._initialisation = self._run, None, None, None
        if run:
            run.retire()

    def _close_signals(self) -> None:
        signals, self._signals = self._signals, None
        if signals:
            signals.close()

    def _forget_parent(self) -> None:
        """A forked child shares the parent's ring and signal pipe, and must write to neither."""
        if self._run:
            # Kept, because freeing a group would wait for threads that the fork did not copy.
            self._parents_runs.append(self._run)
        self._run = self._tap.run = self._initialisation = None
        self._expectations, self._has_had_a_run = Expectations(), False
        with contextlib.suppress(Exception):
            self._close_signals()

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._switch_off(error)

    def _switch_off(self, error: Exception) -> None:
        """The kernels stay and pass calls through, because other threads may be inside them."""
        if raised_by_signal_handler(error):
            raise error
        self._watching = False
        warn_once("off", f"switched off after an internal error; training goes on unwatched: {error!r}")
        with contextlib.suppress(Exception):
            self._retire()


HOOKS = Hooks()
