"""Gives each store one writer, since a second would overwrite its records with stale copies."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from pathlib import Path

from rankwatch.daemon.settings import Settings, StartupError
from rankwatch.history.sinks.store import Store, StoreError, side_stores

MAX_SIDE_STORES = 64
_LOCK_NAME = "sidecar.lock"

log = logging.getLogger(__name__)


def claim_store_folder(settings: Settings, stack: contextlib.AsyncExitStack) -> Path:
    """The state folder itself, if it is free. Raises StartupError.

    A job must not go unwatched because another has a socket of its own, so an unattended sidecar takes a side
    store. The next sidecar to get the state folder takes those in.
    """
    folder = settings.state_dir
    if _lock(folder, stack):
        for side in side_stores(folder):
            _take_in(Store(folder), side)
        return folder
    sides = (Store.side_folder(folder, number) for number in range(1, MAX_SIDE_STORES + 1))
    if settings.is_unattended and (free := next((each for each in sides if _lock(each, stack)), None)):
        log.info("another sidecar is using %s, so this one stores in %s", folder, free)
        return free
    raise StartupError(f"another sidecar is using the state folder {folder}; give each its own --state-dir")


def _take_in(store: Store, side: Store) -> None:
    with contextlib.ExitStack() as stack:
        try:
            if _lock(side.path.parent, stack):
                store.take_in(side)
        except StoreError as error:
            log.warning("%s is left as it is: %s", side.path, error)


def _lock(folder: Path, stack: contextlib.ExitStack | contextlib.AsyncExitStack) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = os.open(folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # for any other error, the store says what is wrong with the folder
        return not isinstance(error, BlockingIOError)
    return True
