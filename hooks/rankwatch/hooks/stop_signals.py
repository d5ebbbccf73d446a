"""Lets the relay hear that this process was told to stop, so that a cancelled job blames nobody.

The relay cannot tell afterwards which signal ended the trainer. A Python handler would not do either:
it runs only once the main thread leaves its collective, and so would delay the death. Both means used
here write to a pipe from C, inside the signal, and leave what the signal then does unchanged.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import select
import signal


class StopSignals:
    def __init__(self) -> None:
        # The read end stays open here too, so that a write can never meet a broken pipe.
        self.read_fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._has_wakeup = self._has_faulthandler = False

    def listen(self) -> None:
        # For signals with a Python handler, now or later. The slot is left to whoever has it.
        with contextlib.suppress(ValueError):  # not on the main thread
            previous = signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
            self._has_wakeup = previous in (-1, self._write_fd)
            if not self._has_wakeup:
                signal.set_wakeup_fd(previous)
        # For a SIGTERM with no handler: faulthandler writes a stack, and then lets the signal kill.
        if not self._has_faulthandler and not _is_handled(signal.SIGTERM):
            faulthandler.register(signal.SIGTERM, self._write_fd, all_threads=False, chain=True)
            self._has_faulthandler = True

    def has_unread(self) -> bool:
        pipe = select.poll()
        pipe.register(self.read_fd, select.POLLIN)
        return bool(pipe.poll(0))

    def close(self) -> None:
        # Unregistering restores the default action, which must not replace a handler set since.
        if self._has_faulthandler and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
            self._has_faulthandler = False
        if self._has_wakeup:
            with contextlib.suppress(ValueError):
                current = signal.set_wakeup_fd(-1)
                if current != self._write_fd:
                    signal.set_wakeup_fd(current)
                self._has_wakeup = False
        if not self._has_wakeup and not self._has_faulthandler:
            os.close(self.read_fd)
            os.close(self._write_fd)


def _is_handled(number: int) -> bool:
    """Asks the kernel, which also knows of handlers that C code has set."""
    with open("/proc/self/status") as status:
        masks = [int(line.split()[1], 16) for line in status if line.startswith(("SigCgt", "SigIgn"))]
    return signal.getsignal(number) != signal.SIG_DFL or any(mask >> (number - 1) & 1 for mask in masks)
