"""Shares with the kernel which buffers are long-lived, and lets go of those that it holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from rankwatch.hooks.backends.device_timing import AsynchronousEnds


class NativeAsynchronousEnds(AsynchronousEnds):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self._session = session

    def are_long_lived(self, tensors: Iterable[torch.Tensor]) -> bool:
        return bool(self._session.are_long_lived(list(tensors)))

    def let_go(self, key: int) -> None:
        super().let_go(key)
        self._session.let_go(key)

    def let_go_of_all(self) -> None:
        super().let_go_of_all()
        self._session.let_go_of_all()
