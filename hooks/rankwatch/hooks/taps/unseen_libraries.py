"""Notices communication that never passes c10d's ops, so that it is a stated blind spot."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankwatch.common.libraries import Library
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.compat.after_import import AfterImport
from rankwatch.hooks.compat.patches import Function, Patches

if TYPE_CHECKING:
    from rankwatch.hooks.taps.run import TrainerRun

_SYMMETRIC_MEMORY = Library.SYMMETRIC_MEMORY.value
_TORCHCOMMS = "it calls torchcomms, whose operations are unobserved"
_BACKEND_OBJECTS = "it calls a backend object such as ProcessGroupGloo directly, which cannot be watched"

# Several are Python over the NCCL that torch has loaded, so nothing shows them from outside the process.
_MODULES = {
    "cupy.cuda.nccl": Library.CUPY,
    "deep_ep": Library.DEEP_EP,
    "flashinfer.comm": Library.FLASHINFER,
    "mscclpp": Library.MSCCLPP,
    "nccl.bindings": Library.NCCL4PY,
    "nccl.core": Library.NCCL4PY,
    "nvshmem.core": Library.NVSHMEM,
    "pplx_kernels": Library.PPLX,
    "sglang.srt.distributed.device_communicators.custom_all_reduce": Library.SGLANG,
    "sglang.srt.distributed.device_communicators.pynccl": Library.SGLANG,
    "tensorrt_llm": Library.TENSORRT_LLM,
    "vllm.distributed.device_communicators.custom_all_reduce": Library.VLLM,
    "vllm.distributed.device_communicators.pynccl": Library.VLLM,
}
# Most jobs that import it use only its kernels. `initialize_ub` sets this variable.
_USERBUFFERS = "transformer_engine.pytorch.module.base", "_ub_communicators"


def imported_libraries() -> Iterator[Library]:
    """Runs no code of theirs: asking a lazy module for an attribute would import it."""
    yield from (library for name, library in _MODULES.items() if sys.modules.get(name) is not None)
    module = sys.modules.get(_USERBUFFERS[0])
    if type(module) is ModuleType and vars(module).get(_USERBUFFERS[1]) is not None:
        yield Library.USERBUFFERS


class UnseenLibraries:
    def __init__(self, current_run: Callable[[], TrainerRun | None], contained: Callable[..., None]) -> None:
        self.in_use: list[str] = []  # as blind spots, which outlast a run
        self._current_run = current_run
        self._contained = contained
        self._patches = {reason: Patches() for reason in (_SYMMETRIC_MEMORY, _TORCHCOMMS, _BACKEND_OBJECTS)}
        self._watch(_SYMMETRIC_MEMORY, torch_internals.symmetric_memory_entries())
        self._watch(_BACKEND_OBJECTS, torch_internals.direct_backend_entries())
        # torch imports it wherever it is installed, so only a call shows that it is in use.
        self._import = AfterImport(torch_internals.TORCHCOMMS, lambda: contained(self._watch_torchcomms))

    def detach(self) -> None:
        self._import.cancel()
        for patches in self._patches.values():
            patches.undo()

    def _watch_torchcomms(self) -> None:
        self._watch(_TORCHCOMMS, torch_internals.torchcomms_entries(sys.modules[torch_internals.TORCHCOMMS]))

    def _watch(self, reason: str, entries: Iterable[tuple[type, str]]) -> None:
        for owner, name in entries:
            is_static = isinstance(vars(owner)[name], staticmethod)
            self._patches[reason].wrap(owner, name, functools.partial(self._noticing, reason, is_static))

    def _noticing(self, reason: str, is_static: bool, original: Function) -> Function:
        @torch_internals.never_inline
        @functools.wraps(original)
        def noticing(*args: Any, **kwargs: Any) -> Any:
            if reason not in self.in_use:
                self._contained(self._notice, reason)
            return original(*args, **kwargs)

        return staticmethod(noticing) if is_static else noticing

    def _notice(self, reason: str) -> None:
        self.in_use.append(reason)
        self._patches[reason].undo()
        if run := self._current_run():
            run.recorder.blind_spot(reason)
