"""The fields of a finding that are written for people."""

from __future__ import annotations

from typing import TypedDict


class Words(TypedDict, total=False):
    summary: str
    advice: str
    advice_while_running: str
    points_at: str
    notes: tuple[str, ...]
