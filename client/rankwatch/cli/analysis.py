"""`rankwatch analyze`."""

from __future__ import annotations

from pathlib import Path


def print_analysis(folder: Path, everything: bool, as_json: bool) -> str | None:
    raise NotImplementedError
