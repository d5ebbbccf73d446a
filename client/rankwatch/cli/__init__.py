"""The `rankwatch` command."""

from __future__ import annotations

__all__ = ["main"]


def main() -> None:
    from rankwatch.cli.commands.main import rankwatch
    from rankwatch.common.stderr import fill_closed_streams

    with fill_closed_streams():
        rankwatch(prog_name="rankwatch")
