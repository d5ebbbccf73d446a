"""The `rankwatch` command."""

from __future__ import annotations

__all__ = ["main"]


def main() -> None:
    from rankwatch.cli.commands import rankwatch

    rankwatch(prog_name="rankwatch")
