"""Wraps attributes in a way that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, Function]] = []

    def wrap(self, owner: object, name: str, wrapper_of: Callable[[Function], Function]) -> None:
        # On a pybind11 class, the entry itself binds `self`, and what getattr returns does not.
        original = vars(owner)[name]
        wrapper = wrapper_of(getattr(owner, name))
        setattr(owner, name, wrapper)
        self._made.append((owner, name, original, wrapper))

    def undo(self) -> None:
        """Leaves a wrapper in place if someone has wrapped it in turn, so it must pass calls through."""
        while self._made:
            owner, name, original, wrapper = self._made.pop()
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)
