"""Recognises a loop around one native call that computes, such as a tokeniser's.

Another thread gets the GIL only during that call, so it always finds the main thread at the same place.
"""

from __future__ import annotations

import ctypes
import dis
import resource
from types import FrameType

# Polling for a file or a key spends 10% or more in the kernel. Computing spends its share on page faults.
_KERNEL_SHARE = 0.05
_PAGE_FAULT_SECONDS = 20e-6

# A sigset_t, not 0 while a pending call is queued. It is never freed, since that call may outlive the hooks.
_probe = (ctypes.c_uint64 * 16)()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_probe))
_ZERO_AND_RETURN_0 = ctypes.CDLL(None).sigemptyset


class NativeLoop:
    """Made when the threads are first seen where they are now."""

    def __init__(self) -> None:
        self._usage = resource.getrusage(resource.RUSAGE_SELF)

    def is_computing(self, main: FrameType) -> bool:
        is_in_a_call = "JUMP" not in dis.opname[main.f_code.co_code[main.f_lasti]]
        return is_in_a_call and not self._is_polling() and _main_thread_has_run_python()

    def _is_polling(self) -> bool:
        before, now = self._usage, resource.getrusage(resource.RUSAGE_SELF)
        kernel, user = now.ru_stime - before.ru_stime, now.ru_utime - before.ru_utime
        paging = _PAGE_FAULT_SECONDS * (now.ru_minflt - before.ru_minflt)
        return kernel - paging > _KERNEL_SHARE * (kernel + user)


def _main_thread_has_run_python() -> bool:
    """Since this last returned True. A thread that spins inside one call, as for a GPU, has not.

    The interpreter makes a pending call between two bytecodes. This one is C, so no tracer sees it.
    """
    if _probe[0]:
        return False
    _probe[0] = 1
    if ctypes.pythonapi.Py_AddPendingCall(_ZERO_AND_RETURN_0, _probe):  # the queue is full
        _probe[0] = 0
        return False
    return True
